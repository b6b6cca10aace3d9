"""Summaries of sampled data: quantiles that skip NaNs, histograms with edges, and finite differences."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lazygrad.core import deferred_checks
from lazygrad.core.arguments import distinct_axes, integers
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.composite import allowing_writes, composite
from lazygrad.core.unknown_layouts import unknown_batch_strides, unknown_gradient_strides
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.ops.creation import linspace
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.reductions.extrema import filled_axes, shared_among_ties
from lazygrad.ops.reductions.rows import to_rows
from lazygrad.ops.reductions.sorting import _median_of_all, _of_rank, searchsorted
from lazygrad.ops.shapes import cat

__all__ = ["gradient", "histogram", "histogramdd", "nanmedian", "nanquantile", "_EmpiricalMethods"]

_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}


class Nanmedian(NamedTuple):
    values: Tensor
    indices: Tensor


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Any


@composite
def _nanmedian(x: Value, *, dim: int, keepdim: bool) -> tuple[Value, Value]:
    filled_axes(x, dim)
    rows = to_rows(x, dim)
    count = build.reduce(rows.eq(rows).to(dtypes.int64), Op.ADD, [rows.ndim - 1], keepdim=True)
    return _of_rank(x, m.maximum(count - 1, 0) >> 1, dim, keepdim)  # NaNs are sorted last


@allowing_writes
@composite
def _nanmedian_of_all(x: Value) -> Value:
    if not x.numel:
        return _median_of_all(x)
    return shared_among_ties(_nanmedian(build.reshape(x, [x.numel]), dim=0, keepdim=False)[0], x)


@common_keywords
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return _nanmedian_of_all(input) if dim is None else Nanmedian(*_nanmedian(input, dim=dim, keepdim=keepdim))


@common_keywords
@unknown_batch_strides
def nanquantile(
    input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    shape = input.detach().quantile(q, dim, keepdim, interpolation=interpolation).shape  # which checks the arguments
    rows = input.flatten() if dim is None or not input.ndim else input.movedim(dim, -1)
    if isinstance(q, TensorBase):
        valid: Any = (q >= 0) & (q <= 1)  # type: ignore[operator]
        rows = deferred_checks.depend(rows, deferred_checks.check(valid, "nanquantile: q must be between 0 and 1"))
    top = ((rows == rows).sum(-1, keepdim=True) - 1).clamp_min(0).to(rows.dtype)
    ordered, rank = rows.sort(-1).values, top * q
    if interpolation in _ROUNDINGS:
        result = ordered.gather(-1, getattr(rank, _ROUNDINGS[interpolation])().long())
    else:
        below, above = (ordered.gather(-1, x.long()) for x in (rank.floor(), rank.ceil()))
        result = below.lerp(above, 0.5 if interpolation == "midpoint" else rank - rank.detach().floor())
    return result.movedim(-1, 0).reshape(shape)


def _edges(x: Tensor, bins: Any, limits: Sequence[float] | None) -> Tensor:
    if hasattr(bins, "_spec"):
        if bins.ndim != 1 or len(bins) < 2 or bins.dtype is not x.dtype:
            raise RuntimeError(f"histogram: the edges must be a vector of at least 2 elements of {x.dtype.name}")
        return bins.detach().clone()
    low, high = map(float, limits or (x.aminmax() if len(x) else (0, 1)))
    if bins < 1 or not 0 <= high - low < math.inf:
        raise RuntimeError(f"histogram: the range [{low}, {high}] cannot be divided into {bins} bins")
    margin = (low == high) / 2
    return linspace(low - margin, high + margin, bins + 1, dtype=x.dtype, device=x.device)


def histogramdd(
    input: Tensor, bins: Any, *, range: Sequence[float] | None = None, weight: Any = None, density: bool = False
) -> Histogram:
    """A histogram of the points along the last dimension. With no edges or `range`, it reads the points' bounds."""
    if input.ndim < 2 or not input.is_floating_point():
        raise RuntimeError(f"histogramdd: expected floats in at least 2 dimensions, not shape {tuple(input.shape)}")
    count = input.shape[-1]
    bins = [bins] * count if isinstance(bins, int) else bins
    if len(bins) != count or (range is not None and len(range) != 2 * count):
        raise RuntimeError(f"histogramdd: bins and range must fit the points' {count} coordinates")
    if weight is not None and (weight.dtype is not input.dtype or weight.numel() * count != input.numel()):
        raise RuntimeError(f"histogramdd: there must be one weight of {input.dtype.name} for each point")
    points = input.detach().flatten(0, -2)
    weight = points.new_ones(len(points)) if weight is None else weight.detach().flatten()
    cell, volume, edges = points.new_zeros(len(points), dtype=dtypes.int64), points.new_ones(()), []
    for at, x in enumerate(points.unbind(1)):
        edges.append(ends := _edges(x, bins[at], range and range[2 * at : 2 * at + 2]))
        cell = cell * (len(ends) - 1) + (searchsorted(ends, x, right=True) - 1).clamp(0, len(ends) - 2)
        weight, volume = weight.where((x >= ends[0]) & (x <= ends[-1]), 0), volume[..., None] * ends.diff()
    counts = weight.new_zeros(volume.numel()).index_add(0, cell, weight).view(volume.shape)
    return Histogram(counts / counts.sum() / volume if density else counts, tuple(edges))


@common_keywords
@unknown_batch_strides
def histogram(
    input: Tensor, bins: Any = 100, *, range: Sequence[float] | None = None, weight: Any = None, density: bool = False
) -> Histogram:
    counts, (edges,) = histogramdd(input.reshape(input.numel(), 1), [bins], range=range, weight=weight, density=density)
    return Histogram(counts, edges)


def _slopes(y: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """Along the last dimension, the derivative of the parabola through each element and its neighbours."""
    if y.shape[-1] <= edge_order:
        raise RuntimeError(f"gradient: a dimension needs more than {edge_order} elements, but has {y.shape[-1]}")
    if not getattr(spacing, "ndim", 0):
        chords = y.diff() / spacing
        bends = before = after = chords.diff() / 2
    elif spacing.shape == y.shape[-1:]:
        steps = spacing.diff()
        chords = y.diff() / steps
        bends = chords.diff() / (steps[1:] + steps[:-1])
        before, after = bends * steps[:-1], bends * steps[1:]
    else:
        raise RuntimeError(f"gradient: {y.shape[-1]} elements cannot have coordinates of shape {tuple(spacing.shape)}")
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - before[..., :1], last + after[..., -1:]
    inner = chords[..., :-1] + before if before is not after else (y[..., 2:] - y[..., :-2]) / 2 / spacing
    return cat([first, inner, last], -1)


@unknown_gradient_strides
@unknown_batch_strides
def gradient(input: Tensor, *, spacing: Any = None, dim: Any = None, edge_order: int = 1) -> tuple[Tensor, ...]:
    over = distinct_axes(integers(dim), input.ndim) if dim is not None else list(range(input.ndim))
    spacings = spacing if isinstance(spacing, list | tuple) else [1 if spacing is None else spacing] * len(over)
    if edge_order not in (1, 2) or len(spacings) != len(over) or input.dtype is dtypes.uint8:
        raise RuntimeError("gradient: it takes an edge_order of 1 or 2, a spacing for each dimension, and no uint8")
    pairs = zip(over, spacings, strict=True)
    return tuple(_slopes(input.movedim(at, -1), step, edge_order).movedim(-1, at).contiguous() for at, step in pairs)


class _EmpiricalMethods:
    histogram = histogram
    nanmedian = nanmedian
    nanquantile = nanquantile
