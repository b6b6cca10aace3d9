"""Running sums, products and extrema, and differences."""

from __future__ import annotations

import math

from lazygrad.core.arguments import axis
from lazygrad.core.base import Tensor
from lazygrad.core.composite import Composite, composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import DType
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.scan import BLOCK, running_sum, scan
from lazygrad.graph.value import Value, result_type, where
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import accumulating_keywords, common_keywords
from lazygrad.ops.pointwise.define import full_precision
from lazygrad.ops.pointwise.logic import finite
from lazygrad.ops.reductions.extrema import Cummax, Cummin, Selected, matches
from lazygrad.ops.reductions.rows import from_rows, take, to_rows
from lazygrad.ops.reductions.sums import accumulated, floats

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "diff", "logcumsumexp", "_ScansMethods"]


def _running_product(rows: Value) -> Value:
    product = scan(rows, Op.MUL)
    if not rows.dtype.is_floating_point:
        return product
    # A block that comes after a zero can overflow by itself, and zero times infinity is NaN.
    worst = scan(where(finite(rows), rows.eq(0).to(dtypes.int32), 2), Op.MAX)
    return where(worst.eq(1) & m.isnan(product), 0, product)


@composite
def _cumsum(x: Value, *, dim: int, dtype: DType | None) -> Value:
    x = accumulated(x, dtype)
    return from_rows(running_sum(to_rows(x.wide(), dim)), dim, x.ndim).to(x.dtype)


@composite
def _cumprod(x: Value, *, dim: int, dtype: DType | None) -> Value:
    x = accumulated(x, dtype)
    return from_rows(_running_product(to_rows(x.wide(), dim)), dim, x.ndim).to(x.dtype)


def _log_total(terms: Value) -> Value:
    """`logsumexp` along the last axis. Where all terms are -inf, the gradient is zero and not NaN."""
    last = [terms.ndim - 1]
    top = build.stop_gradient(build.reduce(terms, Op.MAX, last, keepdim=True))
    total = build.reduce(m.exp(where(finite(top), terms - top, 0)), Op.ADD, last, keepdim=True)
    return build.reshape(m.log(total) + top, terms.shape[:-1])


def _running_log_total(rows: Value) -> Value:
    """`logcumsumexp` along the last axis, in blocks as in `scan`. Each sum subtracts its own maximum."""
    last, length = rows.ndim - 1, rows.shape[-1]
    if length <= BLOCK:
        earlier = build.iota(length) <= build.unsqueeze(build.iota(length), 1)
        return _log_total(where(earlier, build.unsqueeze(rows, last), -math.inf))
    blocks = build.in_blocks(rows, BLOCK, -math.inf)
    totals = _running_log_total(_log_total(blocks))
    before = build.narrow(build.pad(totals, [(1, 0)], -math.inf), last, 0, totals.shape[-1])
    within = build.unsqueeze(_running_log_total(blocks), last + 2)
    pairs = where(build.iota(2).eq(0), build.reshape(before, (*before.shape, 1, 1)), within)
    return build.joined_blocks(_log_total(pairs), length)


@composite
def _logcumsumexp(x: Value, *, dim: int) -> Value:
    def undefined_where_empty(g: Value, _: Value, rows: Value) -> list[Value]:
        return [g * where(scan(rows, Op.MAX).eq(-math.inf), math.nan, 1).to(g.dtype)]

    rows = to_rows(floats(x).wide(), dim)
    rows = build.with_gradient(rows, undefined_where_empty, rows, tangent="formula")  # as in PyTorch
    return from_rows(_running_log_total(rows), dim, x.ndim).to(x.dtype)


@common_keywords
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return _logcumsumexp(input, dim=dim)


def _running_extreme(x: Value, *, combine: Op, dim: int) -> tuple[Value, Value]:
    """The values and indices of `cummax` or `cummin`. Of equal elements the latest wins."""
    dim = dim if x.numel else 0  # as in PyTorch, the dimension of an empty tensor is not checked
    rows = to_rows(x.wide(), dim)
    records = where(matches(rows, scan(rows, combine)), build.iota(rows.shape[-1]), 0)
    index = from_rows(scan(records, Op.MAX), dim, x.ndim)
    return take(x, index, dim), index


_cummax, _cummin = Composite(_running_extreme, "cummax"), Composite(_running_extreme, "cummin")


@accumulating_keywords
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return _cumsum(full_precision(input), dim=dim, dtype=dtype)


@accumulating_keywords
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    return _cumprod(full_precision(input), dim=dim, dtype=dtype)


@common_keywords
def cummax(input: Tensor, dim: int) -> Selected:
    return Cummax(*_cummax(input, combine=Op.MAX, dim=dim))


@common_keywords
def cummin(input: Tensor, dim: int) -> Selected:
    return Cummin(*_cummin(input, combine=Op.MIN, dim=dim))


@composite
def _diff(x: Value, prepend: Value | None, append: Value | None, *, n: int, dim: int) -> Value:
    if n < 0 or not x.ndim:
        raise RuntimeError(f"needs n >= 0 and at least one dimension, but got n={n} and shape {x.shape}")
    along, parts = axis(dim, x.ndim), [part for part in (prepend, x, append) if part is not None]
    for part in parts:
        if part.ndim != x.ndim or build.replaced(part.shape, along) != build.replaced(x.shape, along):
            raise RuntimeError(f"shapes {part.shape} and {x.shape} must match but for dimension {along}")
    if n and len(parts) > 1:
        x = build.concat([part.to(result_type(*parts)) for part in parts], along)
    for _ in range(min(n, x.shape[along])):
        earlier, later = (build.narrow(x, along, start, x.shape[along] - 1) for start in (0, 1))
        x = later ^ earlier if x.dtype is dtypes.bool else (later.wide() - earlier.wide()).to(x.dtype)
    return x


@common_keywords
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    return _diff(input, prepend, append, n=n, dim=dim)


class _ScansMethods:
    cummax = cummax
    cummin = cummin
    cumprod, cumprod_ = with_inplace(cumprod)
    cumsum, cumsum_ = with_inplace(cumsum)
    diff = diff
    logcumsumexp = logcumsumexp
