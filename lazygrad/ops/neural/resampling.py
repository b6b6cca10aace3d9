"""Resizes signals, images and volumes. Every mode but `area` is a weighted sum of taps, one axis at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lazygrad.core import autocast
from lazygrad.core.aliasing.hidden_bases import as_image
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import DType
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, constant, where
from lazygrad.ops.neural.adaptive import averaged
from lazygrad.ops.neural.common import floating, sum_over, take
from lazygrad.ops.neural.windows import intermediate, over_taps

__all__ = ["interpolate"]

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # of the modes that blend neighbours
_ANY_RANK = ("nearest", "nearest-exact", "area")
_MOST_BITS = 22  # of the fraction in a fixed-point weight
_SMALL_IMAGE = 128  # the height plus the width of the result
_SLACK = 0.05  # of an output's place, which is more than rounding moves it
_LONG_AXIS = 1 << 15  # elements, up to which that holds in float32


class _Axis(NamedTuple):
    """One axis to resize."""

    number: int
    old: int
    new: int
    factor: float | None  # as the caller gave it, which need not be new / old

    def pitch(self, dtype: DType, corners: bool = False) -> float:
        """How many input elements lie between two outputs, rounded as PyTorch rounds it."""
        if corners:
            return dtype.convert((self.old - 1) / (self.new - 1)) if self.new > 1 else 0.0
        return dtype.convert(1 / self.factor if self.factor else self.old / self.new)


def _nearest(x: Value, axis: _Axis, exact: bool) -> Value:
    repeats = axis.new // axis.old
    if axis.new == repeats * axis.old and axis.factor in (None, repeats):  # a view, whose gradient needs no scatter
        spread = build.unsqueeze(x, axis.number + 1)
        spread = spread.broadcast_to(build.replaced(x.shape, axis.number, axis.old, repeats))
        return build.reshape(spread, build.replaced(x.shape, axis.number, axis.new))
    place = build.iota(axis.new).to(dtypes.float32)
    source = m.floor((place + 0.5 if exact else place) * axis.pitch(dtypes.float32))
    return take(x, axis.number, source)


def _has_idle_factor(axis: _Axis) -> bool:
    """Whether the size stays the same or doubles, although the factor is neither 1 nor 2."""
    return axis.new in (axis.old, 2 * axis.old) and axis.factor not in (None, axis.new // axis.old)


def _without_idle_factors(axes: tuple[_Axis, ...]) -> tuple[_Axis, ...]:
    """The axes without their idle factors if the result is a small image, for which PyTorch's kernel ignores them."""
    if len(axes) != 2 or axes[0].new + axes[1].new > _SMALL_IMAGE:
        return axes
    return tuple(axis._replace(factor=None) if _has_idle_factor(axis) else axis for axis in axes)


def _triangle(distance: Value) -> Value:
    return m.maximum(1 - distance, 0)


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys' cubic convolution kernel, whose slope at a distance of 1 is `a`."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return where(distance < 1, near, where(distance < 2, far, 0))


def _sharp_taps(axis: _Axis, dtype: DType, cubic: bool, corners: bool) -> tuple[Value, Value]:
    """The places and weights of the two or four nearest inputs of each output. Edges repeat."""
    return _taps_at(build.iota(axis.new), axis, dtype, cubic, corners)


def _taps_at(outputs: Value, axis: _Axis, dtype: DType, cubic: bool, corners: bool) -> tuple[Value, Value]:
    place, pitch = build.unsqueeze(outputs.to(dtype), outputs.ndim), axis.pitch(dtype, corners)
    source = place * pitch if corners else (place + 0.5) * pitch - 0.5
    if not cubic:
        source = m.maximum(source, 0)
    taps = m.floor(source) + (build.iota(4) - 1 if cubic else build.iota(2))
    distance = abs(source - taps)
    return taps, cubic_weight(distance, -0.75) if cubic else _triangle(distance)


def _smooth_taps(axis: _Axis, dtype: DType, cubic: bool, corners: bool) -> tuple[Value, Value]:
    """As `_sharp_taps`, with a filter that widens when the axis shrinks, and that stops at the edges."""
    pitch = axis.pitch(dtype, corners)
    stretch = max(pitch, 1.0)
    support = stretch * (2 if cubic else 1)
    center = (build.unsqueeze(build.iota(axis.new).to(dtype), 1) + 0.5) * pitch
    taps = m.maximum(m.floor(center - support + 0.5), 0) + build.iota(math.ceil(2 * support) + 1)
    distance = abs(taps + 0.5 - center) / stretch
    weights = where(taps < axis.old, cubic_weight(distance, -0.5) if cubic else _triangle(distance), 0)
    return taps, weights / sum_over(weights, [1])


def _blended(x: Value, axis: int, taps: Value, weights: Value) -> Value:
    weights = build.reshape(weights, (*weights.shape, *[1] * (x.ndim - axis - 1)))
    return over_taps(take(x, axis, taps) * weights, Op.ADD, [axis + 1])


def _sharply_blended(x: Value, axis: _Axis, cubic: bool, corners: bool) -> Value:
    """One pass. In its gradient each input sums the outputs near it, so that no writes collide."""
    result, pitch = _blended(x, axis.number, *_sharp_taps(axis, x.dtype, cubic, corners)), axis.pitch(x.dtype, corners)
    if not pitch or max(axis.old, axis.new) > _LONG_AXIS:
        return result

    def gradient(g: Value, *_: Value) -> list[Value]:
        reach, middle, own = 2 if cubic else 1, 0 if corners else 0.5, build.unsqueeze(build.iota(axis.old), 1)
        first = m.maximum(m.floor((own.to(g.dtype) + (middle - reach)) / pitch - middle), 0).to(dtypes.int32)
        outputs = build.stored(first) + build.iota(math.ceil(2 * reach / pitch + _SLACK) + 1).to(dtypes.int32)
        taps, weights = _taps_at(outputs, axis, g.dtype, cubic, corners)
        hits = m.minimum(m.maximum(taps, 0), axis.old - 1).eq(build.unsqueeze(own, 2).to(g.dtype))
        weights = build.stored(where(outputs < axis.new, build.reduce(where(hits, weights, 0), Op.ADD, [2]), 0))
        weights = build.reshape(weights, (*weights.shape, *[1] * (g.ndim - axis.number - 1)))
        terms = where(weights.eq(0), 0, take(g, axis.number, outputs) * weights)
        return [over_taps(terms, Op.ADD, [axis.number + 1])]

    return build.with_gradient(result, gradient, x, tangent="formula")


def _merged_at_edges(taps: Value, weights: Value, extent: int) -> tuple[Value, Value]:
    """The weights with those of a repeated edge pixel added up in its last tap, and the running sums on the way."""
    count = taps.shape[1]
    pixel, following = (m.minimum(m.maximum(x, 0), extent - 1) for x in (taps, taps + 1))
    is_earlier = build.iota(count) <= build.unsqueeze(build.iota(count), 1)
    joins = is_earlier & build.unsqueeze(pixel, 1).eq(build.unsqueeze(pixel, 2))
    running = build.reduce(where(joins, build.unsqueeze(weights, 1), 0), Op.ADD, [2])
    return where(pixel.ne(following) | build.iota(count).eq(count - 1), running, 0), running


def _blended_bytes(x: Value, axis: _Axis, cubic: bool, corners: bool, antialias: bool) -> Value:
    """One pass over uint8 in fixed point, as in Pillow. The largest weight just fits in 16 bits."""
    taps, weights = (_smooth_taps if antialias else _sharp_taps)(axis, dtypes.float64, cubic, corners)
    weights, running = (weights, weights) if antialias else _merged_at_edges(taps, weights, axis.old)
    scaled = build.reduce(running, Op.MAX, [0, 1]) * (constant(2) << build.iota(_MOST_BITS))
    bits = build.reduce((scaled + 0.5 < 1 << 15).to(dtypes.int32), Op.ADD, [0])
    one = constant(1) << bits
    weights = build.stored(m.trunc(weights * one + where(weights < 0, -0.5, 0.5).to(weights.dtype)).to(dtypes.int32))
    total = _blended(x.to(dtypes.int32), axis.number, build.stored(taps.to(dtypes.int32)), weights)
    return m.minimum(m.maximum((total + (one >> 1)) >> bits, 0), 255).to(dtypes.uint8)


@composite
def _interpolate(x: Value, *, axes: tuple[_Axis, ...], mode: str, corners: bool, antialias: bool) -> Value:
    if any(min(axis.old, axis.new) < 1 for axis in axes):
        raise RuntimeError(f"shape {x.shape} cannot be resized to {[axis.new for axis in axes]}")
    if mode.startswith("nearest"):
        for axis in _without_idle_factors(axes) if mode == "nearest" else axes:
            resized = _nearest(x, axis, exact=mode == "nearest-exact")
            if mode == "nearest" and _has_idle_factor(axis):  # PyTorch's gradient disregards it at every size
                resized = build.with_gradient(
                    resized, lambda g, *_: [g], _nearest(x, axis._replace(factor=None), False), tangent="formula"
                )
            x = resized
        return x
    if x.dtype is dtypes.uint8 and mode in ("bilinear", "bicubic"):
        for count, axis in enumerate(axis for axis in reversed(axes) if axis.new != axis.old):
            x = _blended_bytes(intermediate(x) if count else x, axis, mode == "bicubic", corners, antialias)
        return x
    y = floating(x)
    if mode == "area":
        return averaged(y, tuple(axis.new for axis in axes)).to(x.dtype)
    cubic = mode == "bicubic"

    def along(chosen: Sequence[_Axis]) -> Value:
        result = y
        # Only the last axis needs gathers, so it is resized while the others are at their shortest.
        shrinking = [axis for axis in chosen if axis.new < axis.old]
        for axis in [*shrinking, *(axis for axis in reversed(chosen) if axis not in shrinking)]:
            result = result if result is y else intermediate(result)
            if antialias:
                result = _blended(result, axis.number, *_smooth_taps(axis, y.dtype, cubic, corners))
            else:
                result = _sharply_blended(result, axis, cubic, corners)
        return result

    changed = [axis for axis in axes if axis.new != axis.old]
    result = along(axes if mode == "bicubic" and not antialias else changed)
    if (antialias or mode == "bicubic") and any(axis.new == axis.old and _has_idle_factor(axis) for axis in axes):
        # PyTorch's gradient heeds every factor, except that the sharp filter's heeds none if no size changes.
        result = build.with_gradient(
            result, lambda g, *_: [g], along(axes if changed or antialias else ()), tangent="formula"
        )
    return result.to(x.dtype)


def _check_mode(mode: str, rank: int, align_corners: bool | None, antialias: bool) -> None:
    if mode in _ANY_RANK and align_corners is not None:
        raise ValueError(f"interpolate: align_corners does not apply to mode {mode!r}")
    if antialias and (mode not in ("bilinear", "bicubic") or rank != 2):
        raise ValueError("interpolate: antialias needs a 4D input, and mode 'bilinear' or 'bicubic'")
    if rank not in (1, 2, 3) or (mode not in _ANY_RANK and _RANKS.get(mode) != rank):
        raise NotImplementedError(f"interpolate: mode {mode!r} is not supported for a {rank + 2}D input")


def _each(name: str, given: Any, rank: int, convert: Callable[[Any], Any]) -> list[Any]:
    values = given if isinstance(given, Sequence) else [given] * rank
    if len(values) != rank:
        raise ValueError(f"interpolate: {name} {given} must have an entry for each of the {rank} spatial dimensions")
    return list(map(convert, values))


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    space = input.shape[2:]
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: exactly one of size and scale_factor must be given")
    if size is not None and recompute_scale_factor:
        raise ValueError("interpolate: recompute_scale_factor does not apply to a given size")
    _check_mode(mode, len(space), align_corners, antialias)
    factors: list[Any] = [None] * len(space)
    if size is None:
        given = _each("scale_factor", scale_factor, len(space), float)
        sizes = [math.floor(extent * factor) for extent, factor in zip(space, given, strict=True)]
        factors = factors if recompute_scale_factor else given
    else:
        sizes = _each("size", size, len(space), operator.index)
    axes = tuple(map(_Axis, range(2, input.ndim), space, sizes, factors))
    if mode != "area" or len(space) == 3:
        (input,) = autocast.widened(input, on="cpu" if mode == "area" else "gpu")
    y = _interpolate(input, axes=axes, mode=mode, corners=bool(align_corners), antialias=antialias)
    if mode == "area" and len(space) == 1:
        y._base_of = as_image
    return y
