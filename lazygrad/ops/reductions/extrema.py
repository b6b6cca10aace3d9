"""Maxima and minima, and where they are. A NaN wins, and of equal elements the first does."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from lazygrad.core.arguments import Dims, axes, hashable
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.composite import Composite, composite
from lazygrad.core.deferred_checks import within
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.pointwise.selection import maximum, minimum
from lazygrad.ops.reductions.sums import count

__all__ = ["amax", "amin", "aminmax", "argmax", "argmin", "max", "min", "_ExtremaMethods"]


class Selected(NamedTuple):
    values: Tensor
    indices: Tensor


class Max(Selected):
    __slots__ = ()


class Min(Selected):
    __slots__ = ()


class Sort(Selected):
    __slots__ = ()


class Topk(Selected):
    __slots__ = ()


class Median(Selected):
    __slots__ = ()


class Mode(Selected):
    __slots__ = ()


class Kthvalue(Selected):
    __slots__ = ()


class Cummax(Selected):
    __slots__ = ()


class Cummin(Selected):
    __slots__ = ()


class Extremes(NamedTuple):
    min: Tensor
    max: Tensor


def filled_axes(x: Value, dim: Dims) -> tuple[int, ...]:
    """The axes to reduce over. It raises if they are empty, since a maximum or a median of nothing is undefined."""
    over = axes(dim, x.ndim)
    if count(x, over) == 0:
        error = RuntimeError if dim is None or dim == () else IndexError
        raise error(f"the reduction has no identity, and there are no elements to reduce in shape {x.shape}")
    return over


def matches(x: Value, winner: Value) -> Value:
    """Where `x` equals the maximum or minimum `winner`. Every NaN matches, since it makes the winner NaN."""
    return x.eq(winner) | m.isnan(x) if x.dtype.is_floating_point else x.eq(winner)


def first_place(x: Value, winner: Value, over: Sequence[int], keepdim: bool) -> Value:
    """The first position of the winner, counted in row-major order over the reduced axes."""
    dtype = dtypes.int32 if count(x, over) < 1 << 31 else dtypes.int64
    shape = [extent if axis in over else 1 for axis, extent in enumerate(x.shape)]
    places = build.reshape(build.iota(count(x, over)), shape).to(dtype)
    found = where(matches(x, build.reshape(winner, build.kept_shape(x.shape, over))), places, dtype.highest)
    return build.reduce(found, Op.MIN, over, keepdim).to(dtypes.int64)


def shared_among_ties(winner: Value, x: Value) -> Value:
    """Give `winner`, one element of all of `x`, a gradient that is split evenly among the elements equal to it."""

    def gradient(g: Value, winner: Value, x: Value) -> list[Value]:
        tied = matches(x, winner)
        return [where(tied, g.wide() / build.reduce(tied.to(dtypes.int64), Op.ADD, range(x.ndim)), 0)]

    return build.with_gradient(winner, gradient, x)


def _extreme(x: Value, *, combine: Op, dim: Dims, keepdim: bool) -> Value:
    return build.reduce(x, combine, filled_axes(x, dim), keepdim)


def _overall(x: Value, *, combine: Op) -> Value:
    return shared_among_ties(_extreme(x, combine=combine, dim=None, keepdim=False), x)


def _with_place(x: Value, *, combine: Op, dim: int, keepdim: bool) -> tuple[Value, Value]:
    over = filled_axes(x, dim)

    def gradient(g: Value, _: Value, x: Value, place: Value) -> list[Value]:
        kept = build.kept_shape(x.shape, over)
        chosen = build.reshape(place, kept).eq(build.positions(x.shape, over[0]) if over else 0)
        return [where(chosen, build.reshape(g, kept), 0)]

    winner = build.reduce(x, combine, over, keepdim)
    place = first_place(x, winner, over, keepdim)
    return build.with_gradient(winner, gradient, x, place), place


def _place(x: Value, *, combine: Op, dim: int | None, keepdim: bool) -> Value:
    if x.dtype is dtypes.bool:
        raise RuntimeError("the input must not be bool")
    if dim is None and not x.numel:
        raise IndexError(f"there are no elements to reduce in shape {x.shape}")
    over = filled_axes(x, dim)
    return first_place(x, build.reduce(x, combine, over), over, keepdim)


_amax, _amin = Composite(_extreme, "amax"), Composite(_extreme, "amin")
_max, _min = Composite(_overall, "max"), Composite(_overall, "min")
_max_along, _min_along = Composite(_with_place, "max"), Composite(_with_place, "min")
_argmax, _argmin = Composite(_place, "argmax"), Composite(_place, "argmin")


@composite
def _aminmax(x: Value, *, dim: Dims, keepdim: bool) -> tuple[Value, ...]:
    return tuple(_extreme(x, combine=combine, dim=dim, keepdim=keepdim) for combine in (Op.MIN, Op.MAX))


@common_keywords
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _amax(input, combine=Op.MAX, dim=hashable(dim), keepdim=keepdim)


@common_keywords
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    return _amin(input, combine=Op.MIN, dim=hashable(dim), keepdim=keepdim)


@common_keywords
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Extremes:
    return Extremes(*_aminmax(input, dim=dim, keepdim=keepdim))


@common_keywords
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    result = _argmax(input, combine=Op.MAX, dim=one_dim(dim), keepdim=keepdim)
    return within(result, 0, input.shape.numel() // (result.shape.numel() or 1))


@common_keywords
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _argmin(input, combine=Op.MIN, dim=one_dim(dim), keepdim=keepdim)


def one_dim(dim: Any) -> int | None:
    return None if dim is None else operator.index(dim)


@common_keywords
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The greatest element; with a dimension, the values and indices along it; with a tensor, `maximum`."""
    if other is not None or isinstance(dim, TensorBase):
        return maximum(input, dim if other is None else other)
    if dim is None:
        return _max(input, combine=Op.MAX)
    return Max(*_max_along(input, combine=Op.MAX, dim=one_dim(dim), keepdim=keepdim))


@common_keywords
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The least element; with a dimension, the values and indices along it; with a tensor, `minimum`."""
    if other is not None or isinstance(dim, TensorBase):
        return minimum(input, dim if other is None else other)
    if dim is None:
        return _min(input, combine=Op.MIN)
    return Min(*_min_along(input, combine=Op.MIN, dim=one_dim(dim), keepdim=keepdim))


class _ExtremaMethods:
    amax = amax
    amin = amin
    aminmax = aminmax
    argmax = argmax
    argmin = argmin
    max = max
    min = min
