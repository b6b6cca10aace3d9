"""The state of mixed precision, and the casts that operations ask of it."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, ParamSpec, TypeVar

from lazygrad.core import kept_casts
from lazygrad.core.base import Storage, mode, wrap
from lazygrad.engine.record.lazy import Lazy
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType

P = ParamSpec("P")
R = TypeVar("R")
Place = Literal["cpu", "gpu"] | None  # where a cast applies, if PyTorch's lists for the two differ


_STALE = (
    "autocast: a parameter has changed inside the block, and as in PyTorch the block goes on using its old values. "
    "Step the optimizer outside the block, or pass cache_enabled=False."
)


class _State(threading.local):
    def __init__(self) -> None:
        self.dtypes: dict[str, DType] = {}  # for each type of device on which autocast is enabled
        self.chosen: dict[str, DType] = {}  # by the innermost block for each type, even one that disables it
        self.caches = True  # whether a parameter keeps the value of its first cast until the outermost block ends
        self.first_values: dict[int, tuple[Any, Lazy]] = {}  # by identity: the parameter, and that value
        self.block = kept_casts.Block()


state = _State()


def _as_first_cast(x: Any) -> Any:
    """A parameter as it was at its first cast. PyTorch reuses that cast, so a later write goes unseen."""
    if (
        not state.caches
        or x._result_of is not None
        or x._base is not None
        or x._cut_from
        or mode.inference
        or mode.levels
    ):
        return x
    value = x._value()
    first = state.first_values.setdefault(id(x), (x, value))[1]
    if first is value:
        return x
    warnings.warn(_STALE, stacklevel=2)
    return wrap(first, x._edge())


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    """Disables autocast, as a context manager or a decorator."""
    before, state.dtypes = state.dtypes, {}
    try:
        yield
    finally:
        state.dtypes = before


def end_block() -> None:
    """Drop the casts that were kept for the outermost autocast block, which has ended."""
    state.first_values.clear()
    state.block.end()
    state.block = kept_casts.Block()


def _cast_all(operands: tuple[Any, ...], to: DType | None, on: Place) -> tuple[Any, ...]:
    def cast(x: Any) -> Any:
        half = state.dtypes.get(x._spec.device.partition(":")[0]) if hasattr(x, "_spec") else None
        if half is None or not x.dtype.is_floating_point or x.dtype in (dtypes.float64, to or half):
            return x
        if on is not None and (on == "cpu") != (x._spec.device == "cpu"):
            return x
        x = _as_first_cast(x) if x._requires_grad and x.dtype is dtypes.float32 else x
        if to is None and (x._storage.is_state or (x._requires_grad and x._result_of is None and not x._cut_from)):
            if not mode.grad and state.caches:
                return kept_casts.kept_cast(x, half, state.block)
            if mode.grad and kept_casts.copies and type(x._storage) is Storage:
                kept_casts.forget(x._storage.value)
        return kept_casts.cast(x, dtype=to or half)

    return tuple(map(cast, operands))


def narrowed(*operands: Any, on: Place = None) -> tuple[Any, ...]:
    """The operands of an operation that autocast runs in half precision."""
    return _cast_all(operands, None, on) if state.dtypes else operands


def widened(*operands: Any, on: Place = None) -> tuple[Any, ...]:
    """The operands of an operation that autocast runs in float32."""
    return _cast_all(operands, dtypes.float32, on) if state.dtypes else operands


def promoted(*operands: Any, on_cpu: bool = False) -> tuple[Any, ...]:
    """The operands of an operation that autocast runs in the widest of their dtypes. On a CPU, only if `on_cpu`."""
    if not state.dtypes:
        return operands
    specs = [x._spec for x in operands if hasattr(x, "_spec") and (on_cpu or x._spec.device != "cpu")]
    mixed = len({spec.dtype for spec in specs if spec.dtype.is_floating_point}) > 1
    return widened(*operands) if mixed else operands


def promoting(function: Callable[P, R], on_cpu: bool = False) -> Callable[P, R]:
    """The function with `promoted` operands, for one whose in-place form autocast leaves alone."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> R:
        if state.dtypes and kwargs.get("out") is None:
            cast = promoted(*args, *kwargs.values(), on_cpu=on_cpu)
            args, kwargs = cast[: len(args)], dict(zip(kwargs, cast[len(args) :], strict=True))
        return function(*args, **kwargs)

    return call
