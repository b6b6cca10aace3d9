"""Writes at the places that an index tensor names along one dimension."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.aliasing.overlap import COMBINING, REPLACING
from lazygrad.core.aliasing.writes import inplace
from lazygrad.core.arguments import axis, check_fill
from lazygrad.core.autocast import promoting
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.indexing.advanced import wrapped
from lazygrad.ops.indexing.gathering import (
    at_least_vector,
    check_index_dtype,
    element_coordinates,
    slice_coordinates,
    with_indices_checked,
)
from lazygrad.ops.indexing.masks import check_same_dtype
from lazygrad.ops.keywords import common_keywords

__all__ = ["index_add", "index_copy", "index_fill", "scatter", "scatter_add", "scatter_reduce", "_ScatteringMethods"]

_SCATTERS = {None: None, "add": Op.ADD, "multiply": Op.MUL}
_REDUCTIONS = {"sum": Op.ADD, "mean": Op.ADD, "prod": Op.MUL, "amax": Op.MAX, "amin": Op.MIN}


def _scattered(x: Value, coordinates: Sequence[Value], source: Value, combine: Op | None) -> Value:
    return build.reshape(build.scatter(at_least_vector(x), coordinates, source, combine), x.shape)


def _used_part(x: Value, index: Value, source: Value) -> Value:
    """The source cut to the shape of the index, since `scatter` ignores the rest."""
    if source.weak:
        return source.to(x.dtype)
    check_same_dtype(x, source)
    index, source = at_least_vector(index), at_least_vector(source)
    if not index.numel:
        return build.full((), 0, x.dtype)
    if index.ndim != source.ndim or any(want > have for want, have in zip(index.shape, source.shape, strict=True)):
        raise RuntimeError(f"an index of shape {index.shape} does not fit in a source of shape {source.shape}")
    for at, extent in enumerate(index.shape):
        source = build.narrow(source, at, 0, extent)
    return source


@composite
def _scatter(x: Value, index: Value, source: Value, *, dim: int, reduce: str | None) -> Value:
    if reduce not in _SCATTERS:
        raise RuntimeError(f'reduce must be "add" or "multiply", not {reduce!r}')
    return _scattered(x, element_coordinates(x, index, dim), _used_part(x, index, source), _SCATTERS[reduce])


@common_keywords
def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Tensor:
    if (src is None) == (value is None):
        raise TypeError("scatter: expected one of src and value")
    source = value if src is None else src
    check_fill("scatter", source, input)
    result = _scatter(input, index, source, dim=dim, reduce=reduce)
    return with_indices_checked(result, "scatter", input, dim, index)


@common_keywords
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    return scatter(input, dim, index, src, reduce="add")


def _floor_mean(total: Value, count: Value) -> Value:
    if total.dtype.is_floating_point:
        return total / count
    total = total.to(dtypes.int64)
    return m.quotient(where(total < 0, total - count + 1, total), count)


@composite
def _scatter_reduce(x: Value, index: Value, source: Value, *, dim: int, reduce: str, include_self: bool) -> Value:
    if reduce not in _REDUCTIONS:
        raise RuntimeError(f"reduce must be one of {list(_REDUCTIONS)}, not {reduce!r}")
    at, combine, start = element_coordinates(x, index, dim), _REDUCTIONS[reduce], x.wide()
    if not include_self:
        start = _scattered(start, at, build.full((), build.identity(combine, start.dtype), start.dtype), None)
    result = _scattered(start, at, _used_part(x, index, source), combine)
    if reduce in ("amax", "amin") and not include_self and x.dtype.is_floating_point:
        # In PyTorch an excluded element that ties with the result takes a share of the gradient, which is then dropped.
        tied = where(x.wide().eq(result) & start.ne(result), build.stop_gradient(x.wide()), start)
        result = build.with_gradient(
            result, lambda g, *_: [g], _scattered(tied, at, _used_part(x, index, source), combine), tangent="formula"
        )
    if reduce == "mean":
        count = _scattered(build.full(x.shape, include_self, dtypes.int32), at, build.full((), 1, dtypes.int32), Op.ADD)
        result = _floor_mean(result, m.maximum(count, 1))
    return result.to(x.dtype)


@common_keywords
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    result = _scatter_reduce(input, index, src, dim=dim, reduce=reduce, include_self=include_self)
    return with_indices_checked(result, "scatter_reduce", input, dim, index)


def _slices(x: Value, index: Value, source: Value, dim: int) -> Value:
    """The source, which must have one slice of `x` for each index."""
    check_same_dtype(x, source)
    wanted = build.replaced(at_least_vector(x).shape, axis(dim, x.ndim), index.numel)
    if at_least_vector(source).shape != wanted:
        raise RuntimeError(f"{index.numel} indices into shape {x.shape} need a source of {wanted}, not {source.shape}")
    return at_least_vector(source)


@composite
def _index_add(x: Value, index: Value, source: Value, alpha: Value, *, dim: int) -> Value:
    at, source = slice_coordinates(x, index, dim), _slices(x, index, source, dim).wide()
    return _scattered(x, at, source * alpha.to(source.dtype), Op.ADD)


@common_keywords
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    result = _index_add(input, index, source, alpha, dim=dim)
    return with_indices_checked(result, "index_add", input, dim, index)


@composite
def _index_copy(x: Value, index: Value, source: Value, *, dim: int) -> Value:
    return _scattered(x, slice_coordinates(x, index, dim), _slices(x, index, source, dim), None)


@common_keywords
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    result = _index_copy(input, index, source, dim=dim)
    return with_indices_checked(result, "index_copy", input, dim, index)


@composite
def _index_fill(x: Value, index: Value, value: Value, *, dim: int) -> Value:
    if value.ndim or index.ndim > 1:
        raise RuntimeError(f"expected a vector of indices and one value, not shapes {index.shape} and {value.shape}")
    check_index_dtype(index)
    at = axis(dim, x.ndim)
    extent = at_least_vector(x).shape[at]
    hit = build.scatter(build.full([extent], 0, dtypes.bool), [wrapped(index, extent)], build.full((), 1, dtypes.bool))
    return where(build.reshape(hit, [extent if i == at else 1 for i in range(x.ndim)]), value.to(x.dtype), x)


def index_fill(input: Tensor, dim: int, index: Tensor, value: Tensor | float) -> Tensor:
    check_fill("index_fill", value, input)
    result = _index_fill(input, index, value, dim=dim)
    return with_indices_checked(result, "index_fill", input, dim, index, wraps=True)


# Autocast promotes the operands of these two, but not those of their in-place forms.
scatter_add, scatter_add_ = promoting(scatter_add), inplace(scatter_add)
index_copy, index_copy_ = promoting(index_copy, on_cpu=True), inplace(index_copy, REPLACING)


class _ScatteringMethods:
    scatter, scatter_ = with_inplace(scatter, lambda *_, reduce=None, **__: COMBINING if reduce else REPLACING)
    scatter_add, scatter_add_ = scatter_add, scatter_add_
    scatter_reduce, scatter_reduce_ = with_inplace(scatter_reduce)
    index_add, index_add_ = with_inplace(index_add)
    index_copy, index_copy_ = index_copy, index_copy_
    index_fill, index_fill_ = with_inplace(index_fill, REPLACING)
