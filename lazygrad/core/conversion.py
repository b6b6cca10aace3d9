"""Copies of a tensor: as it is, with other strides, in another dtype, or on another device."""

# mypy: disable-error-code="misc"
from __future__ import annotations

import builtins
import warnings
from collections.abc import Sequence
from typing import Any

from lazygrad.core.aliasing.twins import twinned
from lazygrad.core.arguments import as_dtype
from lazygrad.core.base import Edge, Storage, Tensor, TensorBase, mode, note_history, wrap
from lazygrad.core.composite import composite
from lazygrad.core.deferred_checks import read
from lazygrad.core.device import DeviceLike, cuda_name, device_name
from lazygrad.core.gradients.history import Node, note_reads, read_listeners
from lazygrad.core.layout import layouts
from lazygrad.core.layout.geometry import dense
from lazygrad.core.layout.layouts import preserve_format
from lazygrad.core.layout.strides import geometry_of, is_contiguous, laid_out, preserved_strides
from lazygrad.core.layout.unknown import forget_strides, is_unknown
from lazygrad.core.physical import is_batched
from lazygrad.engine import recorder
from lazygrad.engine.record.spec import Spec
from lazygrad.graph import build, dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.settings import settings
from lazygrad.weak import WeakKeys

TYPE_NAMES = {
    dtypes.bool: "BoolTensor",
    dtypes.uint8: "ByteTensor",
    dtypes.int8: "CharTensor",
    dtypes.int16: "ShortTensor",
    dtypes.int32: "IntTensor",
    dtypes.int64: "LongTensor",
    dtypes.float16: "HalfTensor",
    dtypes.bfloat16: "BFloat16Tensor",
    dtypes.float32: "FloatTensor",
    dtypes.float64: "DoubleTensor",
}
COMPLEX_TYPE_NAMES = {dtypes.complex64: "ComplexFloatTensor", dtypes.complex128: "ComplexDoubleTensor"}  # with no class


@composite
def _to(x: Value, *, dtype: DType) -> Value:
    if x.dtype.is_complex and dtype.rank in (1, 2):
        warnings.warn("Casting complex values to real discards the imaginary part", stacklevel=1)
    return x.to(dtype)


@composite
def _clone(x: Value) -> Value:
    """A cast that changes nothing. Unlike a view it can be stored, so a clone of a slice lets the whole go."""
    return Value(Op.CAST, (x,), (), x.shape, x.dtype)


@composite
def _contiguous(x: Value) -> Value:
    """A view that changes nothing, so that a change of strides costs no kernel."""
    return build.reshape(x, x.shape)


def _formatted(copy: Tensor, wanted: Any) -> Tensor:
    """Give a new copy, which has its source's strides, those of the wanted memory format."""
    if wanted is None or layouts.checked_format(wanted, preserve_format) == preserve_format:
        return copy
    return laid_out(copy, layouts.strides_in(wanted, copy.shape))


_pinned: WeakKeys[Storage, None] = WeakKeys()


def pinned(x: Tensor) -> Tensor:
    """A new tensor, marked as one that PyTorch would pin. It is ordinary memory."""
    if x._entries is None and x._spec.device != recorder.META:
        _pinned[x._storage] = None
    return x


def clone(input: Tensor, *, memory_format: Any = None) -> Tensor:
    if input._chain or mode.levels or read_listeners or (mode.grad and input._wants_gradient):
        copy = _clone(input)
    else:
        copy = wrap(input._value())
        copy._storage.strides = input._storage.strides
    return copy if memory_format is None else _formatted(copy, memory_format)


def contiguous(input: Tensor, memory_format: Any = None) -> Tensor:
    if input._storage.strides is not None and is_unknown(input) and input._spec.shape.numel() > 1:
        copy = _formatted(_contiguous(input), memory_format)
        # A view would keep the stride of its batch, and those that decide the format of results.
        if is_batched(copy) or (copy._storage.strides and 1 in copy.shape):
            forget_strides(copy)
        return twinned(copy, input)
    if memory_format is None:
        return input if is_contiguous(input) else _contiguous(input)
    if input.is_contiguous(memory_format):
        return input
    return laid_out(_contiguous(input), layouts.strides_in(memory_format, input.shape))


def in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    """A copy that is dense with its axes in that order, from the outermost. It costs no kernel."""
    return laid_out(_contiguous(x), dense(x.shape, order))


def in_columns(x: Tensor) -> Tensor:
    """A copy in which each matrix lies column by column, as LAPACK's results do."""
    return in_order(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2] if x.ndim > 1 else range(x.ndim))


def unchanged(x: Tensor) -> Tensor:
    """The result of a call that has nothing to do: `x`, unless a running `func` derivative must hide its history."""
    return x if mode.scope is None else mode.scope.as_computed(x)


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x._spec.dtype is dtype else _to(x, dtype=dtype)


class MoveBack(Node):
    """The history of a move to another device."""

    def __init__(self, edge: Edge, source: Tensor, result: Tensor) -> None:
        super().__init__([edge], [result._spec])
        self.origin = source._spec.device

    def name(self) -> str:
        return "to_grad"

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        return [None if gradient is None else move(gradient, self.origin) for gradient in gradients]


def move(x: Tensor, device: str) -> Tensor:
    """`x` on the device of that name, by way of the host."""
    if (shared := x._storage.shared) is not None and (same := shared.moved(x, device)) is not None:
        return same
    if x._spec.device == device:
        return x
    if mode.levels:
        return laid_out(mode.levels[-1].move(x, device), preserved_strides(x))
    empty = device == recorder.META and recorder.zeros(Spec.of(x.shape, x.dtype, device))
    result = laid_out(wrap(empty or recorder.upload(read(x), x.dtype, device)), preserved_strides(x))
    if read_listeners:
        note_reads([x], [result._value()])
    if mode.grad and x._edge() is not None:
        result._result_of, result._wants_gradient = (MoveBack(x._edge(), x, result), 0), True
        note_history(result)
    return result


def convert(
    x: Tensor, device: str | None, dtype: DType | None, copy: bool = False, memory_format: Any = None
) -> Tensor:
    """What `to` does. None keeps the device, dtype or strides, and with no change and no `copy` it gives `x`."""
    moved = x if device is None else move(x, device)
    result = moved if dtype is None else cast(moved, dtype)
    if result is not x and result._storage.shared is not None:  # the same memory, for another device
        return convert(result, None, None, copy, memory_format)
    if result is not x:
        return _formatted(result, memory_format)
    if copy or (device is not None and device != "cpu" and _is_on_host(x)):
        return clone(x, memory_format=memory_format)
    if memory_format not in (None, preserve_format) and is_unknown(x):
        return twinned(forget_strides(_formatted(_contiguous(x), memory_format)), x)
    if memory_format is None or memory_format in (preserve_format, layouts.nearest_format(geometry_of(x))):
        return unchanged(x)
    return _formatted(_contiguous(x), memory_format)


def _is_on_host(x: Tensor) -> bool:
    """Whether it shares memory of the host, and so stands for a tensor on PyTorch's CPU."""
    shared = x._storage.shared
    return shared is not None and shared.is_on_host and not settings.as_torch


def _cast_to(x: Tensor, dtype: DType, memory_format: Any) -> Tensor:
    return unchanged(cast(x, dtype)) if memory_format is None else convert(x, None, dtype, False, memory_format)


def _destination(arguments: tuple[Any, ...], device: DeviceLike, dtype: DType | None) -> tuple[Any, ...]:
    """The device, the dtype and the flags that were given by position, from any of the three forms of `to`."""
    first, *rest = arguments or (device,)
    if isinstance(first, TensorBase):
        return first._spec.device, first.dtype, rest
    if isinstance(first, DType | type):
        return device, first, rest
    if rest and not isinstance(rest[0], bool):
        return first, rest[0], rest[1:]
    return first, dtype, rest


class Converting(TensorBase):
    clone = clone
    contiguous = contiguous

    def to(
        self: Tensor,
        *arguments: Any,
        device: DeviceLike = None,
        dtype: DType | None = None,
        non_blocking: builtins.bool = False,
        copy: builtins.bool = False,
        memory_format: Any = None,
    ) -> Tensor:
        """Takes a dtype, a device and perhaps a dtype, or a tensor that has both."""
        if len(arguments) == 1 and device is None is dtype and memory_format is None and not copy:
            (only,) = arguments
            if type(only) is DType:
                return unchanged(self) if self._spec.dtype is only else _to(self, dtype=only)
            if type(only) is str and not (non_blocking and self._spec.device != "cpu"):
                return convert(self, device_name(only), None)
        device, dtype, flags = _destination(arguments, device, dtype)
        dtype = None if dtype is None else as_dtype(dtype)
        place = None if device is None else device_name(device)
        result = convert(self, place, dtype, copy or any(flags[1:]), memory_format)
        is_download = place == "cpu" != self._spec.device
        return pinned(result) if is_download and (non_blocking or any(flags[:1])) else result

    def cpu(self: Tensor, memory_format: Any = None) -> Tensor:
        return convert(self, "cpu", None, False, memory_format)

    def cuda(
        self: Tensor, device: DeviceLike = None, non_blocking: builtins.bool = False, memory_format: Any = None
    ) -> Tensor:
        return convert(self, cuda_name(device), None, False, memory_format)

    def pin_memory(self: Tensor) -> Tensor:
        """A copy, as in PyTorch, unless it is pinned already."""
        return self if self._storage in _pinned else pinned(clone(self))

    def is_pinned(self) -> builtins.bool:
        return self._entries is None and self._storage in _pinned

    def type_as(self: Tensor, other: Tensor) -> Tensor:
        return convert(self, None if other._spec.device == self._spec.device else other._spec.device, other.dtype)

    def type(self: Tensor, dtype: Any = None, non_blocking: builtins.bool = False) -> Any:
        """The name of this tensor's type or, given a dtype, a type such as `FloatTensor` or its name, a cast."""
        if dtype is None:
            name = (TYPE_NAMES | COMPLEX_TYPE_NAMES).get(self.dtype, f"{self.dtype.name.capitalize()}Tensor")
            return f"{settings.package}.{'cuda.' * self.is_cuda}{name}"
        if isinstance(dtype, DType):
            return unchanged(cast(self, dtype))
        *packages, name = (dtype if isinstance(dtype, str) else dtype.full_name).split(".")
        for candidate, candidate_name in TYPE_NAMES.items():
            if name == candidate_name:
                plain = "cpu" if settings.as_torch else None
                return convert(self, device_name("cuda") if "cuda" in packages else plain, candidate)
        raise ValueError(f"invalid type: {dtype!r}")

    def bool(self: Tensor, *, memory_format: Any = None) -> Tensor:
        return _cast_to(self, dtypes.bool, memory_format)

    def byte(self: Tensor, *, memory_format: Any = None) -> Tensor:
        return _cast_to(self, dtypes.uint8, memory_format)

    def char(self: Tensor, *, memory_format: Any = None) -> Tensor:
        return _cast_to(self, dtypes.int8, memory_format)

    def short(self: Tensor, *, memory_format: Any = None) -> Tensor:
        return _cast_to(self, dtypes.int16, memory_format)

    def int(self: Tensor, *, memory_format: Any = None) -> Tensor:
        return _cast_to(self, dtypes.int32, memory_format)

    def long(self: Tensor, *, memory_format: Any = None) -> Tensor:
        return _cast_to(self, dtypes.int64, memory_format)

    def half(self: Tensor, *, memory_format: Any = None) -> Tensor:
        return _cast_to(self, dtypes.float16, memory_format)

    def bfloat16(self: Tensor, *, memory_format: Any = None) -> Tensor:
        return _cast_to(self, dtypes.bfloat16, memory_format)

    def float(self: Tensor, *, memory_format: Any = None) -> Tensor:
        return _cast_to(self, dtypes.float32, memory_format)

    def double(self: Tensor, *, memory_format: Any = None) -> Tensor:
        return _cast_to(self, dtypes.float64, memory_format)

    def cfloat(self: Tensor, *, memory_format: Any = None) -> Tensor:
        return _cast_to(self, dtypes.complex64, memory_format)

    def cdouble(self: Tensor, *, memory_format: Any = None) -> Tensor:
        return _cast_to(self, dtypes.complex128, memory_format)
