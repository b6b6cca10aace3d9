"""Quantiles, modes and histograms."""

from __future__ import annotations

import math
import operator

from lazygrad.core import autocast, deferred_checks
from lazygrad.core.arguments import axes
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.composite import allowing_writes, composite
from lazygrad.core.gradients.second_gradients import as_constant
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.counting import histogram
from lazygrad.graph.routines.scan import position_type, running_record
from lazygrad.graph.value import Value, constant, where
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.pointwise.arithmetic import interpolated
from lazygrad.ops.pointwise.logic import finite
from lazygrad.ops.reductions.extrema import Mode, Selected, filled_axes, first_place
from lazygrad.ops.reductions.ordering import places_of_ranks, sorted_rows
from lazygrad.ops.reductions.rows import take, to_rows
from lazygrad.ops.reductions.sorting import at_places
from lazygrad.ops.reductions.sums import floats

__all__ = ["histc", "mode", "quantile", "_StatisticsMethods"]

_ROUNDINGS = {"lower": m.floor, "higher": m.ceil, "nearest": m.rint}


@allowing_writes
@composite
def _quantile(x: Value, q: Value, *, dim: int | None, keepdim: bool, interpolation: str) -> Value:
    if interpolation not in ("linear", "midpoint", *_ROUNDINGS):
        raise RuntimeError(f"interpolation must be linear, midpoint, lower, higher or nearest, not {interpolation!r}")
    if not floats(x).numel or q.ndim > 1:
        raise RuntimeError(f"needs some elements and a q of at most one dimension, but got {x.shape} and {q.shape}")
    over, rows = axes(dim, x.ndim), build.reshape(x, [x.numel]) if dim is None else to_rows(x, dim)
    last, top = rows.ndim - 1, rows.shape[-1] - 1
    wide, has_nan = rows.wide(), build.reduce(m.isnan(rows), Op.MAX, [last], keepdim=True)
    rank = where(has_nan, top, build.reshape(q.to(wide.dtype), [q.numel]) * top)  # a NaN is sorted last
    if interpolation in _ROUNDINGS:
        result = take(wide, places_of_ranks(rows, _ROUNDINGS[interpolation](rank).to(dtypes.int64)), last)
    else:
        ends = build.concat([rounded(rank).to(dtypes.int64) for rounded in (m.floor, m.ceil)], last)
        both = take(wide, places_of_ranks(rows, ends), last)
        below, above = (build.narrow(both, last, start, q.numel) for start in (0, q.numel))
        result = interpolated(
            below, above, constant(0.5, rank.dtype) if interpolation == "midpoint" else rank - m.floor(rank)
        )
    shape = build.kept_shape(x.shape, over) if keepdim else rows.shape[:-1]
    return build.reshape(build.move_axis(result, last, 0), q.shape + shape).to(x.dtype)


@common_keywords
def quantile(
    input: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    valid, message = (q >= 0) & (q <= 1), "quantile: q must be between 0 and 1"
    if isinstance(valid, TensorBase):
        input = deferred_checks.depend(input, deferred_checks.check(valid, message))
    elif not valid:
        raise RuntimeError(f"{message}, but is {q}")
    q = q if interpolation == "linear" else as_constant(q)
    return _quantile(*autocast.widened(input, on="cpu"), q, dim=dim, keepdim=keepdim, interpolation=interpolation)


@composite
def _mode(x: Value, *, dim: int, keepdim: bool) -> tuple[Value, Value]:
    filled_axes(x, dim)
    ordered, order = sorted_rows(to_rows(x, dim))
    last, place = order.ndim - 1, build.iota(order.shape[-1])
    differs = ordered.ne(take(ordered, (place - 1).broadcast_to(order.shape), last))  # no NaN equals another
    equal_so_far = place - running_record(where(differs | place.eq(0), place, -1), is_greatest=True)[1]
    rank = first_place(equal_so_far, build.reduce(equal_so_far, Op.MAX, [last]), [last], keepdim=True)
    return at_places(x, take(order, rank, last), dim, keepdim)


@common_keywords
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Selected:
    """The least of the most frequent values, and the index of its last occurrence."""
    return Mode(*_mode(input, dim=dim, keepdim=keepdim))


def _counts(place: Value, inside: Value, bins: int) -> Value:
    return histogram(build.reshape(where(inside, place.to(position_type(bins)), -1), [place.numel]), bins)


@composite
def _histc(x: Value, low: Value, high: Value, *, bins: int) -> Value:
    wide = floats(x).wide()
    first, last = low.to(x.dtype).wide(), high.to(x.dtype).wide()  # rounded as the elements at the ends were
    inside = (wide >= first) & (wide <= last) & finite(wide)
    scaled = where(first.eq(last), bins // 2, (wide - low) * bins / (high - low))
    place = m.minimum(m.maximum(where(inside, scaled, 0), 0), bins - 1)
    return _counts(place, inside, bins).to(x.dtype)


@composite
def _histc_of_integers(x: Value, low: Value, high: Value, *, bins: int) -> Value:
    """A histogram in integer arithmetic, as on PyTorch's GPUs. Floats would round some elements into the next bin."""
    wide = x.to(dtypes.int64)
    inside = (wide >= low) & (wide <= high)
    place = m.minimum(m.quotient(where(inside, wide - low, 0) * bins, high - low), bins - 1)
    return _counts(place, inside, bins).to(x.dtype)


@common_keywords
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """A histogram with bins of equal width. If `min` equals `max`, it reads the elements' range from the device."""
    is_integer = not input.dtype.is_floating_point and input.dtype is not dtypes.bool
    number, count = (int, _histc_of_integers) if is_integer else (float, _histc)
    min, max = number(min), number(max)
    low, high = map(number, input.detach().aminmax() if min == max and input.numel() else (min, max))
    if bins < 1 or not 0 <= high - low < math.inf:
        raise RuntimeError(f"histc: the range [{low}, {high}] cannot be divided into {bins} bins")
    return count(input.detach(), low - (low == high), high + (low == high), bins=operator.index(bins))


class _StatisticsMethods:
    histc = histc
    mode = mode
    quantile = quantile
