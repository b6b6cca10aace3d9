"""Views that are given by strides or by a dtype, and changes of a tensor's storage."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sequence
from typing import Any

from lazygrad.core.aliasing import views
from lazygrad.core.aliasing.growth import over_storage, restride
from lazygrad.core.aliasing.twins import check_own, twins_of
from lazygrad.core.aliasing.views import flat_storage, replace_data, strided_view
from lazygrad.core.arguments import check_tensors, integers
from lazygrad.core.base import OwnVersion, Tensor, TensorBase, mode
from lazygrad.core.layout import layouts, strides
from lazygrad.core.layout.geometry import Geometry, row_major
from lazygrad.core.layout.strides import geometry_of, root_storage
from lazygrad.core.layout.unknown import check_known
from lazygrad.core.unknown_layouts import unknown_gradient_strides
from lazygrad.graph.dtypes import DType
from lazygrad.ops.shapes.in_place import inplace_view

__all__ = ["as_strided", "_StridedMethods"]


def _described(name: str, size: Sequence[int], stride: Sequence[int], offset: int) -> Geometry:
    shape, steps = integers(size), integers(stride)
    if len(shape) != len(steps):
        raise RuntimeError(f"{name}: size {shape} and stride {steps} must have one length")
    if min([*shape, *steps, offset]) < 0:
        raise RuntimeError(f"{name}: size {shape}, stride {steps} and storage offset {offset} must not be negative")
    return Geometry(shape, steps)


def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """A view of the storage of `input`. Gradients reach the elements of `input` alone."""
    check_tensors("as_strided", input)
    check_known(input, "as_strided")
    take = _as_strided if strides.is_contiguous(input) else unknown_gradient_strides(_as_strided)
    return take(input, size, stride, storage_offset)


def _as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None) -> Tensor:
    given = None if storage_offset is None else operator.index(storage_offset)
    part = _described("as_strided", size, stride, given or 0)
    start = 0 if given is None else given - strides.storage_offset(input)
    if geometry_of(input).is_dense and 0 <= start <= input.shape.numel() - part.reach:
        return strided_view(input, part, start)
    line, offset = flat_storage(input), strides.storage_offset(input) + start
    if part.reach and offset + part.reach > line.shape[0]:
        raise RuntimeError(
            f"as_strided: size {part.shape}, stride {part.strides} and storage offset {offset} are out of bounds for "
            f"a storage of {line.shape[0]} elements"
        )
    result = views.alias(strided_view(line, part, offset))
    result._counts_writes = input._counts_writes
    if mode.grad:
        result._history_base = input if input._history_base is None else input._history_base
        result._history_version = views.version_of(input)
        if input._edge() is not None:
            result._result_of, result._wants_gradient = views.through_storage(input, result)._result_of, True
    else:
        result._cut_from = input._cut_from or weakref.ref(input if input._history_base is None else input._history_base)
        result._wants_gradient = input._wants_gradient and not mode.levels
    return result


def view_dtype(x: Tensor, dtype: DType) -> Tensor:
    old, new, part = x.dtype.itemsize, dtype.itemsize, geometry_of(x)
    if old != new:
        part = _regrouped(x, part, dtype)
    is_on_host = (shared := x._storage.shared) is not None and shared.is_on_host
    if is_on_host and part.reach and (result := shared.as_dtype(x, dtype, part)) is not None:
        return result
    if x.dtype is x._storage.spec.dtype and not part.may_overlap:
        result = views.dtype_view(x, dtype)
    else:  # a view chain may change dtype only once, and before any step that repeats elements
        result = views.alias(strided_view(flat_storage(x, dtype), part, strides.storage_offset(x) * old // new))
    result._counts_writes = x._counts_writes
    return result


def _regrouped(x: Tensor, part: Geometry, dtype: DType) -> Geometry:
    """The shape and strides of `x` in a dtype of another width."""
    old, new = x.dtype.itemsize, dtype.itemsize
    what = f"view: {x.dtype.name} of shape {part.shape} and strides {part.strides} cannot be seen as {dtype.name}"
    if not x.ndim or part.strides[-1] != 1:
        raise RuntimeError(f"{what}: it needs a last dimension with a stride of 1")
    counts = (part.shape[-1], *part.strides[:-1], strides.storage_offset(x) if new > old else 0)
    if any(count * old % new for count in counts):
        raise RuntimeError(f"{what}: its last size, other strides and storage offset must be divisible by {new // old}")
    steps = (*(step * old // new for step in part.strides[:-1]), 1)
    return Geometry((*part.shape[:-1], part.shape[-1] * old // new), steps)


def resize_(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, memory_format: Any = None) -> Tensor:
    """Give the tensor a new shape over its storage, from its first element on. A short storage grows, with zeros."""
    shape = integers(*sizes) if size is None else integers(size)
    if shape == self.shape and memory_format is None:
        return self
    check_known(self, "resize_")
    if self._is_tracked and shape != self.shape:
        raise RuntimeError("cannot resize variables that require grad")
    if min(shape, default=0) < 0:
        raise RuntimeError(f"resize_: Trying to create tensor with negative dimension {min(shape)}")
    steps = layouts.strides_in(layouts.checked_format(memory_format, layouts.contiguous_format), shape)
    return restride(self, Geometry(shape, steps))


def resize_as_(self: Tensor, the_template: Tensor, *, memory_format: Any = None) -> Tensor:
    check_tensors("resize_as_", the_template)
    if memory_format == layouts.preserve_format:
        memory_format = layouts.nearest_format(geometry_of(the_template))
    return resize_(self, the_template.shape, memory_format=memory_format)


def set_(
    self: Tensor,
    source: Any = None,
    storage_offset: int | None = None,
    size: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> Tensor:
    """Point this tensor at the storage of `source`, or at an empty one. The offset counts from `source`'s start."""
    source = self.new_empty(0) if source is None else source
    is_tensor = isinstance(source, TensorBase)
    if not hasattr(source, "_storage") or (size is None) != (storage_offset is None) or (stride and size is None):
        raise TypeError("set_ takes a tensor or a storage, and then either nothing or a storage offset and a size")
    if mode.grad and (self._is_tracked or (is_tensor and source._is_tracked)):
        raise RuntimeError("set_ cannot be differentiated: call it under no_grad")
    dtype = getattr(source, "dtype", self.dtype)
    if (dtype, source.device) != (self.dtype, self.device):
        raise RuntimeError(f"set_: expected {self.dtype} on {self.device}, not {dtype} on {source.device}")
    if size is None:
        return _set(self, source if is_tensor else flat_storage(source, self.dtype))
    if is_tensor and not source.is_contiguous():
        raise RuntimeError("set_: a tensor that is to be used as storage must be contiguous")
    offset = operator.index(storage_offset or 0)
    part = _described("set_", size, stride or row_major(integers(size)), offset)
    offset += strides.storage_offset(source) if is_tensor else 0
    return _set(self, over_storage(source, self.dtype, part, offset))


def _set(x: Tensor, source: Tensor) -> Tensor:
    replace_data(x, source)
    if isinstance(x._counts_writes, OwnVersion):
        x._counts_writes.add_one()
    else:
        x._storage.version += x._counts_writes
    return x


def is_set_to(self: Tensor, tensor: Tensor) -> bool:
    """Whether both are the same elements of one storage, in the same order."""
    if tensor._storage in twins_of(self._storage):
        check_own(self, "is_set_to()")
    first, second = ((root_storage(x), strides.storage_offset(x), geometry_of(x)) for x in (self, tensor))
    return first == second


class _StridedMethods:
    as_strided, as_strided_ = as_strided, inplace_view(as_strided)
    resize_ = resize_
    resize_as_ = resize_as_
    set_ = set_
    is_set_to = is_set_to
