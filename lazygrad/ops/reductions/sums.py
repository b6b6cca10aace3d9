"""Sums, products and means, and the reductions of truth values."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lazygrad.core import autocast
from lazygrad.core.arguments import Dims, as_dtype, axes, check_tensors, hashable
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import DType
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.ops.keywords import accumulating_keywords, common_keywords
from lazygrad.ops.pointwise.define import full_precision
from lazygrad.ops.pointwise.logic import isclose

__all__ = [
    "all", "allclose", "any", "count_nonzero", "equal", "mean", "nanmean", "nansum", "prod", "sum", "trace",
    "_SumsMethods",
]  # fmt: skip


def count(x: Value, over: Sequence[int]) -> int:
    """How many elements go into each result."""
    return math.prod(x.shape[axis] for axis in over)


def accumulated(x: Value, dtype: DType | None) -> Value:
    """`x` in the dtype of its sum."""
    return x.to(as_dtype(dtype or (x.dtype if x.dtype.is_inexact else dtypes.int64)))


def floats(x: Value, dtype: DType | None = None) -> Value:
    x = x.to(as_dtype(dtype or x.dtype))
    if not x.dtype.is_inexact:
        raise RuntimeError(f"the input must be floating point, not {x.dtype.name}")
    return x


def average(x: Value, over: Sequence[int], keepdim: bool = False) -> Value:
    """The mean. Over no elements it multiplies by NaN, since dividing by 0 would make the second gradient NaN too."""
    total = build.reduce(x, Op.ADD, over, keepdim)
    if count(x, over):
        return total / count(x, over)
    return build.with_gradient(total * math.nan, lambda g, *_: [g], total, tangent="formula")


@composite
def _sum(x: Value, *, dim: Dims, keepdim: bool, dtype: DType | None) -> Value:
    return build.reduce(accumulated(x, dtype), Op.ADD, axes(dim, x.ndim), keepdim)


@composite
def _nansum(x: Value, *, dim: Dims, keepdim: bool, dtype: DType | None) -> Value:
    return _sum(where(m.isnan(x), False, x), dim=dim, keepdim=keepdim, dtype=dtype)


@composite
def _prod(x: Value, *, dim: Dims, keepdim: bool, dtype: DType | None) -> Value:
    return build.reduce(accumulated(x, dtype), Op.MUL, axes(dim, x.ndim), keepdim)


@composite
def _mean(x: Value, *, dim: Dims, keepdim: bool, dtype: DType | None) -> Value:
    dtype = floats(x, dtype).dtype
    return average(x.to(dtypes.widened(dtype)), axes(dim, x.ndim), keepdim).to(dtype)


@composite
def _nanmean(x: Value, *, dim: Dims, keepdim: bool, dtype: DType | None) -> Value:
    x, over = floats(x, dtype), axes(dim, x.ndim)
    total = build.reduce(where(m.isnan(x), 0, x.wide()), Op.ADD, over, keepdim)
    return (total / build.reduce(x.eq(x).to(dtypes.int64), Op.ADD, over, keepdim)).to(x.dtype)


@accumulating_keywords
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    return _sum(full_precision(input), dim=hashable(dim), keepdim=keepdim, dtype=dtype)


@accumulating_keywords
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    return _nansum(input, dim=hashable(dim), keepdim=keepdim, dtype=dtype)


@accumulating_keywords
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    return _prod(*autocast.widened(input), dim=hashable(dim), keepdim=keepdim, dtype=dtype)


@accumulating_keywords
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    return _mean(input, dim=hashable(dim), keepdim=keepdim, dtype=dtype)


@accumulating_keywords
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    return _nanmean(input, dim=hashable(dim), keepdim=keepdim, dtype=dtype)


@composite
def _trace(x: Value) -> Value:
    if x.ndim != 2:
        raise RuntimeError(f"expected a matrix, but got shape {x.shape}")
    side = min(x.shape)
    square = build.narrow(build.narrow(x, 0, 0, side), 1, 0, side)
    return build.reduce(accumulated(build.diagonal(square), None), Op.ADD, [0])


def trace(input: Tensor) -> Tensor:
    return _trace(*autocast.widened(input, on="cpu"))


def _truth(x: Value, combine: Op, dim: Dims, keepdim: bool) -> Value:
    """`all` or `any`. Unlike in other reductions, an empty list of dimensions means none of them."""
    over = () if dim == () else axes(dim, x.ndim)
    result = build.reduce(x.to(dtypes.bool), combine, over, keepdim)
    return result.to(dtypes.uint8) if x.dtype is dtypes.uint8 else result


@composite
def _all(x: Value, *, dim: Dims, keepdim: bool) -> Value:
    return _truth(x, Op.MIN, dim, keepdim)


@composite
def _any(x: Value, *, dim: Dims, keepdim: bool) -> Value:
    return _truth(x, Op.MAX, dim, keepdim)


@composite
def _count_nonzero(x: Value, *, dim: Dims) -> Value:
    return build.reduce(x.to(dtypes.bool).to(dtypes.int64), Op.ADD, axes(dim, x.ndim))


@common_keywords
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _all(input, dim=hashable(dim), keepdim=keepdim)


@common_keywords
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _any(input, dim=hashable(dim), keepdim=keepdim)


@common_keywords
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    return _count_nonzero(input, dim=hashable(dim))


def equal(input: Tensor, other: Tensor) -> bool:
    check_tensors("equal", input, other)
    return input.shape == other.shape and bool(all(input.eq(other)))


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return bool(all(isclose(input, other, rtol, atol, equal_nan)))


class _SumsMethods:
    all = all
    allclose = allclose
    any = any
    count_nonzero = count_nonzero
    equal = equal
    mean = mean
    nanmean = nanmean
    nansum = nansum
    prod = prod
    sum = sum
    trace = trace
