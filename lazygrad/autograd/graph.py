"""Hooks on the tensors that history saves for the backward pass."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

from lazygrad.core.aliasing.views import as_real
from lazygrad.core.base import mode, wrap
from lazygrad.core.composite import composite
from lazygrad.core.deferred_checks import check, depend
from lazygrad.core.gradients.packing import packing_with
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.tensors.tensor import Tensor

__all__ = ["disable_saved_tensors_hooks", "save_on_cpu", "saved_tensors_hooks"]


class _Thread(threading.local):
    refusal: str | None = None  # the message of the innermost `disable_saved_tensors_hooks`

    def __init__(self) -> None:
        self.blocks: list[contextlib.AbstractContextManager[None]] = []  # the open ones


_thread = _Thread()


_CHANGED = (
    "hooks for saved tensors have changed the values of one by more than rounding, which is not supported for an "
    "operation that may save other tensors than PyTorch's. The unpack hook must give back what the pack hook got, "
    "or that rounded to a narrower floating-point dtype."
)
_ROUNDINGS = (dtypes.float32, dtypes.float16, dtypes.bfloat16)
_ODD = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9)  # multipliers with well-spread bits


def _hash(x: Value) -> Value:
    """64 bits that depend on each element and its position. All NaNs count as one, and so do both zeros."""
    if x.dtype.is_floating_point:
        x = x if x.dtype is dtypes.float64 else x.to(dtypes.float32)
        bits = m.bitcast(x, dtypes.int64 if x.dtype is dtypes.float64 else dtypes.int32)
        x = where(m.isnan(x), -1, where(x.eq(0), 0, bits))
    words = build.reshape(x.to(dtypes.int64), [math.prod(x.shape)])
    words = words + build.iota(words.shape[0]).to(dtypes.int64) * _ODD[0]
    for odd in _ODD:
        words = (words ^ (words >> 31)) * odd
    return build.reduce(words ^ (words >> 31), Op.ADD, [0])


@composite
def _hashes(x: Value) -> tuple[Value, ...]:
    """That of the tensor, and of each way to round it."""
    narrower = [y for y in _ROUNDINGS if x.dtype.is_floating_point and y.itemsize <= x.dtype.itemsize]
    return _hash(x), *(_hash(x.to(dtype).to(x.dtype)) for dtype in narrower if dtype is not x.dtype)


@composite
def _is_among(x: Value, *hashes: Value) -> Value:
    return functools.reduce(operator.or_, map(_hash(x).eq, hashes))


class _Guard:
    """Hashes stand for the tensor, which the hooks are there to let go of."""

    def __init__(self, x: Tensor) -> None:
        self._hashes = _hashes(_real(x))
        self._flag: Tensor | None = None

    def check(self, unpacked: Tensor) -> None:
        self._flag = check(_is_among(_real(unpacked), *self._hashes), _CHANGED, NotImplementedError)

    def passed(self, x: Tensor) -> Tensor:
        return depend(x, self._flag)


def _real(x: Tensor) -> Tensor:
    return as_real(wrap(x._value())) if x.dtype.is_complex else x


class saved_tensors_hooks:
    """A context in which history keeps `pack_hook(x)` in place of each tensor, until `unpack_hook` turns it back."""

    def __init__(self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]) -> None:
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook

    def __enter__(self) -> None:
        if _thread.refusal is not None:
            raise RuntimeError(_thread.refusal)
        _thread.blocks.append(
            packing_with(self.pack_hook, self.unpack_hook, None if type(self) is save_on_cpu else _Guard)
        )
        _thread.blocks[-1].__enter__()

    def __exit__(self, *exception: object) -> None:
        _thread.blocks.pop().__exit__(None, None, None)


class save_on_cpu(saved_tensors_hooks):
    """A context in which saved tensors wait on the CPU. Each move from another device waits for its value."""

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        super().__init__(lambda x: (x.device, x.detach().to("cpu", copy=True)), lambda kept: kept[1].to(kept[0]))


@contextlib.contextmanager
def disable_saved_tensors_hooks(error_message: str) -> Iterator[None]:
    """A context that raises this message if it meets hooks for saved tensors."""
    if mode.saved_hooks is not None:
        raise RuntimeError(error_message)
    before, _thread.refusal = _thread.refusal, error_message
    try:
        yield
    finally:
        _thread.refusal = before
