"""Operations that keep the order of the elements and change the shape. They are views where the strides allow."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from lazygrad.core.aliasing import views
from lazygrad.core.aliasing.twins import twinned
from lazygrad.core.arguments import as_dtype, axes, axis, check_tensors, integers
from lazygrad.core.base import Tensor
from lazygrad.core.composite import Composite
from lazygrad.core.conversion import unchanged
from lazygrad.core.layout import strides
from lazygrad.core.layout.geometry import Geometry
from lazygrad.core.layout.unknown import alternatives, forget_strides, is_unknown
from lazygrad.graph import build
from lazygrad.graph.dtypes import DType
from lazygrad.graph.value import Shape, Value
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.shapes.in_place import inplace_view
from lazygrad.ops.shapes.strided import view_dtype

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "flatten", "ravel", "reshape", "squeeze", "unflatten", "unsqueeze",
    "_ReshapingMethods",
]  # fmt: skip


def _resolved(shape: Shape, count: int) -> Shape:
    """The shape of `count` elements, with its -1 worked out."""
    if any(extent < -1 for extent in shape) or shape.count(-1) > 1:
        raise RuntimeError(f"shape {shape} is invalid: one size may be -1, and no other may be negative")
    known = abs(math.prod(shape))
    if -1 in shape and known == count == 0:
        raise RuntimeError(f"the -1 in shape {shape} is ambiguous for a tensor of 0 elements")
    result = tuple(count // max(known, 1) if extent == -1 else extent for extent in shape)
    if math.prod(result) != count:
        raise RuntimeError(f"shape {shape} is invalid for input of size {count}")
    return result


@views.view
def _reshape(x: Value, *, shape: Shape) -> Value:
    return build.reshape(x, _resolved(shape, x.numel))


_reshaped_copy = Composite(_reshape.formula)


@functools.lru_cache(maxsize=4096)
def _can_view(old: Shape, steps: Shape, new: Shape) -> bool:
    return Geometry(old, steps).reshaped(_resolved(new, math.prod(old))) is not None


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    if not (x._chain or x._storage.strides):
        return _reshape(x, shape=shape)
    old, guess = x._spec.shape, strides.strides(x)
    if is_unknown(x) and not all(_can_view(old, steps, shape) for steps in (guess, *alternatives(tuple(old)))):
        return twinned(forget_strides(_reshaped_copy(x, shape=shape)), x)
    return (_reshape if _can_view(old, guess, shape) else _reshaped_copy)(x, shape=shape)


def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] | None = None) -> Tensor:
    check_tensors("reshape", input)
    return _reshaped(input, integers(*sizes) if shape is None else integers(shape))


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    return _reshaped(input, tuple(other.shape))


def view(input: Tensor, *sizes: Any, size: Sequence[int] | None = None, dtype: DType | None = None) -> Tensor:
    """A view of the same storage with another shape, or of the same bytes as another dtype."""
    if dtype is not None or (sizes and type(sizes[0]) in (DType, type)):
        return view_dtype(input, as_dtype(dtype or sizes[0]))
    shape = integers(*sizes) if size is None else integers(size)
    if (input._chain or input._storage.strides) and not _can_view(input._spec.shape, strides.strides(input), shape):
        if is_unknown(input):  # PyTorch's strides may allow it
            return _reshaped(input, shape)
        raise RuntimeError(
            "view size is not compatible with input tensor's size and stride: there is no view of shape "
            f"{shape} for shape {tuple(input.shape)} and strides {strides.strides(input)}. Use .reshape(...) instead."
        )
    return _reshape(input, shape=shape)


def view_as(input: Tensor, other: Tensor) -> Tensor:
    return view(input, other.shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    check_tensors("flatten", input)
    shape = tuple(input.shape)
    first, last = axis(start_dim, len(shape)), axis(end_dim, len(shape))
    if first > last:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    if shape and first == last:
        return unchanged(input)
    return _reshaped(input, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


def ravel(input: Tensor) -> Tensor:
    check_tensors("ravel", input)
    if is_unknown(input):
        return _reshape(input.contiguous(), shape=(-1,))
    return (_reshape if input.is_contiguous() else _reshaped_copy)(input, shape=(-1,))


@views.view
def _unflatten(x: Value, *, dim: int, sizes: Shape) -> Value:
    at = axis(dim, x.ndim)
    if not sizes or not x.ndim:
        raise RuntimeError(f"a dimension of shape {x.shape} cannot be split into sizes {sizes}")
    return build.reshape(x, build.replaced(x.shape, at, *_resolved(sizes, x.shape[at])))


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    return _unflatten(input, dim=dim, sizes=integers(sizes))


@views.view
def _squeeze(x: Value, *, dims: tuple[int, ...] | None) -> Value:
    over = () if dims == () else axes(dims, x.ndim)
    return build.reshape(x, [extent for at, extent in enumerate(x.shape) if extent != 1 or at not in over])


@common_keywords
def squeeze(input: Tensor, dim: int | Sequence[int] | None = None, *more: int) -> Tensor:
    return _squeeze(input, dims=None if dim is None else integers(dim, *more))


@views.view
def _unsqueeze(x: Value, *, dim: int) -> Value:
    return build.unsqueeze(x, axis(dim, x.ndim + 1))


@common_keywords
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    return _unsqueeze(input, dim=dim)


def _at_least(rank: int, given: tuple[Any, ...]) -> Any:
    def raised(x: Tensor) -> Tensor:
        check_tensors(f"atleast_{rank}d", x)
        while x.ndim < rank:
            x = _unsqueeze(x, dim=2 if x.ndim == 2 else 0)
        return unchanged(x)

    if len(given) == 1 and not isinstance(given[0], list | tuple):
        return raised(given[0])
    return tuple(map(raised, given[0] if len(given) == 1 else given))


def atleast_1d(*tensors: Any) -> Any:
    return _at_least(1, tensors)


def atleast_2d(*tensors: Any) -> Any:
    return _at_least(2, tensors)


def atleast_3d(*tensors: Any) -> Any:
    return _at_least(3, tensors)


class _ReshapingMethods:
    reshape = reshape
    reshape_as = reshape_as
    view = view
    view_as = view_as
    flatten = flatten
    ravel = ravel
    unflatten = unflatten
    squeeze, squeeze_ = squeeze, inplace_view(squeeze)
    unsqueeze, unsqueeze_ = unsqueeze, inplace_view(unsqueeze)
