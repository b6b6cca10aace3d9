"""Running sums, products and extrema, and differences."""

from __future__ import annotations

import math

from lazygrad.core.arguments import axis
from lazygrad.core.base import Tensor
from lazygrad.core.composite import Composite, composite
from lazygrad.graph import build, dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.scan import running_log_total, running_product, running_record, running_sum
from lazygrad.graph.value import Value, result_type, where
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import accumulating_keywords, common_keywords
from lazygrad.ops.pointwise.define import full_precision
from lazygrad.ops.reductions.extrema import Cummax, Cummin, Selected
from lazygrad.ops.reductions.rows import from_rows, to_rows
from lazygrad.ops.reductions.sums import accumulated, floats

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "diff", "logcumsumexp", "_ScansMethods"]


@composite
def _cumsum(x: Value, *, dim: int, dtype: DType | None) -> Value:
    x = accumulated(x, dtype)
    return from_rows(running_sum(to_rows(x.wide(), dim)), dim, x.ndim).to(x.dtype)


@composite
def _cumprod(x: Value, *, dim: int, dtype: DType | None) -> Value:
    x = accumulated(x, dtype)
    return from_rows(running_product(to_rows(x.wide(), dim)), dim, x.ndim).to(x.dtype)


@composite
def _logcumsumexp(x: Value, *, dim: int) -> Value:
    def undefined_where_empty(g: Value, _: Value, rows: Value) -> list[Value]:
        return [g * where(running_sum(rows.ne(-math.inf).to(dtypes.int64)).eq(0), math.nan, 1).to(g.dtype)]

    rows = to_rows(floats(x).wide(), dim)
    rows = build.with_gradient(rows, undefined_where_empty, rows, tangent="formula")  # as in PyTorch
    return from_rows(running_log_total(rows), dim, x.ndim).to(x.dtype)


@common_keywords
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return _logcumsumexp(input, dim=dim)


def _running_extreme(x: Value, *, combine: Op, dim: int) -> tuple[Value, Value]:
    """The values and indices of `cummax` or `cummin`. Of equal elements the latest wins."""
    dim = dim if x.numel else 0  # as in PyTorch, the dimension of an empty tensor is not checked
    values, index = (from_rows(y, dim, x.ndim) for y in running_record(to_rows(x.wide(), dim), combine is Op.MAX))
    return values.to(x.dtype), index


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
