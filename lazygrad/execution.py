"""What lazygrad adds to PyTorch's API: running pending work, and looking at what it compiles and costs."""

from __future__ import annotations

import dataclasses
from typing import Any

from lazygrad.core.base import TensorBase
from lazygrad.engine import inspect, recorder
from lazygrad.engine.record import effects
from lazygrad.runtime.backends import open_devices
from lazygrad.runtime.counters import counters
from lazygrad.tensors.tensor import Tensor


def values_of(name: str, tensors: tuple[Tensor, ...]) -> list[Any]:
    for x in tensors:
        if not isinstance(x, TensorBase):
            raise TypeError(f"{name} takes tensors, one by one, not {type(x).__name__}")
    return [x._value() for x in tensors]


def realize(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Compute the tensors now, together, and return them. It may return before the device has finished."""
    if pending := [x for x in values_of("realize", tensors) if x.buffer is None]:
        recorder.flush(pending)
    return tensors


def synchronize() -> None:
    """Wait for all launched work on every device."""
    effects.launch_pending()
    for device in open_devices():
        device.synchronize()


def kernels(*tensors: Tensor, backend: str | None = None) -> list[Any]:
    """The kernels that realizing would launch, in order, each with a `name` and a `source`. Nothing runs."""
    return inspect.kernels(values_of("kernels", tensors), backend)


@dataclasses.dataclass(frozen=True)
class Stats:
    kernels_compiled: int  # distinct kernels that this process has built, or loaded from disk
    kernels_loaded: int  # those of them that came from disk
    kernels_launched: int
    plans_built: int  # or loaded from disk
    bytes_in_use: int
    peak_bytes: int
    plans_loaded: int  # those of the plans that came from disk


def stats() -> Stats:
    """The counts for this process so far."""
    return Stats(*(getattr(counters, field.name) for field in dataclasses.fields(Stats)))
