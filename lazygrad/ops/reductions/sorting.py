"""Sorting, order statistics, searching in sorted rows, and counting values."""

from __future__ import annotations

import math
import operator
from typing import Any

from lazygrad.core import deferred_checks
from lazygrad.core.arguments import axes
from lazygrad.core.base import Tensor, mode
from lazygrad.core.composite import composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import Number
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.counting import histogram
from lazygrad.graph.value import Value, constant, result_type, where
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.reductions.extrema import (
    Kthvalue,
    Median,
    Selected,
    Sort,
    Topk,
    filled_axes,
    shared_among_ties,
)
from lazygrad.ops.reductions.ordering import as_taken, bisect, places_of_ranks, sorted_rows
from lazygrad.ops.reductions.rows import from_rows, take, to_rows

__all__ = [
    "argsort", "bincount", "bucketize", "kthvalue", "median", "msort", "searchsorted", "sort", "topk",
    "_SortingMethods",
]  # fmt: skip


def _in_order(x: Value, dim: int, descending: bool, count: int | None = None) -> tuple[Value, Value]:
    """Sorted values and their indices. A gradient goes by those very indices, so it needs no second sort."""
    values, index = (from_rows(y, dim, x.ndim) for y in sorted_rows(to_rows(x, dim), descending, count))
    if not x.dtype.is_floating_point:
        return values, index
    return as_taken(values, x, index, dim % x.ndim) if x.ndim else take(x, index, dim), index


@composite
def _argsort(x: Value, *, dim: int, descending: bool) -> Value:
    return from_rows(sorted_rows(to_rows(x, dim), descending)[1], dim, x.ndim)


@composite
def _sort(x: Value, *, dim: int, descending: bool) -> tuple[Value, ...]:
    return _in_order(x, dim, descending)


@composite
def _topk(x: Value, *, k: int, dim: int, largest: bool) -> tuple[Value, ...]:
    rows = to_rows(x, dim)
    if not 0 <= k <= rows.shape[-1]:
        raise RuntimeError(f"k={k} is out of range for a dimension of size {rows.shape[-1]}")
    return _in_order(x, dim, largest, k if x.ndim else 1)


def at_places(x: Value, places: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    """One element of each row, and its index. `places` has those along a last axis of length 1."""
    index, over = from_rows(places, dim, x.ndim), axes(dim, x.ndim)
    shape = index.shape if keepdim else [extent for axis, extent in enumerate(x.shape) if axis not in over]
    result = build.reshape(index, shape)
    return build.reshape(take(x, build.reshape(result, index.shape), dim), shape), result


def _of_rank(x: Value, rank: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    """In each row, the element with `rank` elements before it in sorted order, and its index."""
    rows = to_rows(x, dim)
    return at_places(x, places_of_ranks(rows, rank.broadcast_to([*rows.shape[:-1], 1])), dim, keepdim)


@composite
def _kthvalue(x: Value, *, k: int, dim: int, keepdim: bool) -> tuple[Value, Value]:
    filled_axes(x, dim)
    length = to_rows(x, dim).shape[-1]
    if not 1 <= k <= length:
        raise RuntimeError(f"k={k} is out of range for a dimension of size {length}")
    return _of_rank(x, constant(k - 1, dtypes.int64), dim, keepdim)


@composite
def _median(x: Value, *, dim: int, keepdim: bool) -> tuple[Value, Value]:
    """Each row's median and its index: the lower of two middle elements, or the first NaN if there is one."""
    filled_axes(x, dim)
    rows = to_rows(x, dim)
    length = rows.shape[-1]
    nans = build.reduce(m.isnan(rows).to(dtypes.int64), Op.ADD, [rows.ndim - 1], keepdim=True)
    return _of_rank(x, where(nans > 0, length - nans, (length - 1) // 2), dim, keepdim)


@composite
def _median_of_all(x: Value) -> Value:
    if not x.numel:
        return build.full([], math.nan if x.dtype.is_floating_point else x.dtype.lowest, x.dtype)
    return shared_among_ties(_median(build.reshape(x, [x.numel]), dim=0, keepdim=False)[0], x)


@common_keywords
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> Selected:
    """The sorted values and their indices. The sort is always stable, and NaN is the greatest value."""
    if mode.levels and not input.ndim:  # as a vector, whose gradient reads the indices and so has their batch
        return Sort(*(y[0].clone() for y in _sort(input[None], dim=dim, descending=descending)))
    return Sort(*_sort(input, dim=dim, descending=descending))


@common_keywords
def msort(input: Tensor) -> Tensor:
    return sort(input, 0).values


@common_keywords
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    order = _argsort(input, dim=dim, descending=descending)
    return deferred_checks.within(order, 0, order.shape[dim] if order.ndim else 1)


@common_keywords
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Selected:
    """The `k` largest or smallest values and their indices, always sorted. Of equal elements the first are taken."""
    return Topk(*_topk(input, k=operator.index(k), dim=dim, largest=largest))


@common_keywords
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Selected:
    return Kthvalue(*_kthvalue(input, k=operator.index(k), dim=dim, keepdim=keepdim))


@common_keywords
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _median_of_all(input) if dim is None else Median(*_median(input, dim=dim, keepdim=keepdim))


@composite
def _searchsorted(rows: Value, x: Value, sorter: Value | None, *, right: bool, out_int32: bool) -> Value:
    if not rows.ndim or (rows.ndim > 1 and (x.ndim != rows.ndim or x.shape[:-1] != rows.shape[:-1])):
        raise RuntimeError(f"a sequence of shape {rows.shape} must be 1-D, or have the batch of values {x.shape}")
    if sorter is not None:
        if sorter.shape != rows.shape or sorter.dtype is not dtypes.int64:
            raise RuntimeError(f"sorter must be int64 of shape {rows.shape}, not {sorter.dtype.name} of {sorter.shape}")
        rows = take(rows, sorter, -1)
    dtype = result_type(rows, x)
    return bisect(rows.to(dtype), x.to(dtype), right).to(dtypes.int32 if out_int32 else dtypes.int64)


@common_keywords
def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(f"searchsorted: side must be 'left' or 'right', and agree with right={right}, not {side!r}")
    result = _searchsorted(sorted_sequence, input, sorter, right=right or side == "right", out_int32=out_int32)
    if sorter is not None:
        doubt = deferred_checks.check_range(
            sorter, 0, sorter.shape[-1], "searchsorted: sorter index out of range", RuntimeError
        )
        return deferred_checks.depend(result, doubt)
    return result


@common_keywords
def bucketize(input: Tensor | Number, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    if boundaries.ndim != 1:
        raise RuntimeError(f"bucketize: boundaries must be 1-D, but have shape {tuple(boundaries.shape)}")
    return _searchsorted(boundaries, input, None, right=right, out_int32=out_int32)


@composite
def least_and_greatest(x: Value) -> Value:
    """Of a vector. They are one tensor, so that one copy reads both."""
    least, greatest = (build.reduce(x, op, [0], True) for op in (Op.MIN, Op.MAX))
    return where(build.iota(2).eq(0), least, greatest)


@composite
def _bincount(x: Value, weights: Value | None, *, bins: int) -> Value:
    if weights is None:
        return histogram(x, bins)
    if weights.shape != x.shape:
        raise RuntimeError(f"weights of shape {weights.shape} do not match the input's {x.shape}")
    if weights.dtype is not dtypes.float32:
        weights = weights.to(dtypes.float64)
    zeros = build.full([bins], 0, weights.dtype if x.numel else dtypes.int64)
    return build.scatter(zeros, [x], weights, Op.ADD)


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer occurs. It reads the greatest from the device, since that sizes the result."""
    if input.ndim != 1 or input.dtype.rank != 1:
        raise RuntimeError(f"bincount: expected 1-D integers, not {input.dtype.name} of shape {tuple(input.shape)}")
    low, high = deferred_checks.read(least_and_greatest(input)).tolist() if input.shape[0] else (0, -1)
    if low < 0 or minlength < 0:
        raise RuntimeError(f"bincount: elements and minlength must not be negative, but got {min(low, minlength)}")
    return _bincount(input, weights, bins=max(high + 1, minlength))


class _SortingMethods:
    argsort = argsort
    bincount = bincount
    kthvalue = kthvalue
    median = median
    sort = sort
    topk = topk
    msort = msort
