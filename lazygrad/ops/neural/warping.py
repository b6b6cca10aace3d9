"""Reads images and volumes at given places, which run from -1 to 1 along each axis, the last axis first."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from lazygrad.core import autocast
from lazygrad.core.arguments import integers
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build, dtypes, heavy
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.ops.neural.common import check_same_dtype, floating, on_axis
from lazygrad.ops.neural.resampling import cubic_weight

__all__ = ["affine_grid", "grid_sample"]

_MANY_CHANNELS = 8  # enough to turn the image for, so that a pixel is read and added to as one vector


def _reflected(place: Value, low: float, span: float) -> Value:
    if not span:
        return build.zeros_like(place)
    distance = m.fmod(where(place < low, low - place, place - low), 2 * span)
    return low + where(distance < span, distance, 2 * span - distance)


def _in_pixels(place: Value, extent: int, padding: str, corners: bool) -> Value:
    low, span = (0.0, extent - 1) if corners else (-0.5, extent)
    return _padded((place + 1) * (span / 2) + low, extent, padding, corners)


def _padded(place: Value, extent: int, padding: str, corners: bool) -> Value:
    low, span = (0.0, extent - 1) if corners else (-0.5, extent)
    if padding == "reflection":
        place = _reflected(place, low, span)
    if padding == "zeros":
        return place
    return where(place > 0, where(place >= extent - 1, extent - 1, place), 0)  # a NaN stands for the first pixel


def _taps(place: Value, mode: str, axis: int) -> tuple[Value, Value | int]:
    """The pixels that each place reads along one axis of the image, and their weights. They fill the given axis."""
    if mode == "nearest":
        return m.rint(place), 1
    before, side = m.floor(place), build.positions(build.replaced(place.shape, axis, 2), axis)
    return before + side.to(place.dtype), where(side.eq(0), 1 - (place - before), place - before)


def _cubic_taps(place: Value, extent: int, padding: str, corners: bool, axis: int) -> tuple[Value, Value]:
    """As `_taps`, for four pixels. The padding applies to each of them, and not to the place."""
    place = _in_pixels(place, extent, "zeros", corners)
    side = build.positions(build.replaced(place.shape, axis, 4), axis) - 1
    pixels = m.floor(place) + side.to(place.dtype)
    distance = where(side > 0, pixels - place, place - pixels)
    return _padded(pixels, extent, padding, corners), cubic_weight(distance, -0.75)


def _pixels(x: Value, places: Sequence[Value], channels_last: bool) -> Value:
    """For each image and channel, its elements at whole places, and zero outside."""
    (batch, channels, *space), ndim = x.shape, places[0].ndim
    inside = functools.reduce(operator.and_, ((at >= 0) & (at < n) for at, n in zip(places, space, strict=True)))
    pixel = build.full((), 0, dtypes.int32 if math.prod(space) <= dtypes.int32.highest else dtypes.int64)
    for at, extent in zip(places, space, strict=True):
        pixel = pixel * extent + where(inside, at, 0).to(pixel.dtype)
    x, image = build.reshape(x, (batch, channels, math.prod(space))), on_axis(build.iota(batch), 0, ndim)
    if channels_last:
        found = build.gather(_in_order(build.move_axis(x, 1, 2)).wide(), [image, pixel, build.iota(channels)])
    else:
        found = build.gather(x.wide(), [image, on_axis(build.iota(channels), len(space) + 1, ndim), pixel])
    return where(inside, found, 0)


@composite
def _grid_sample(x: Value, grid: Value, *, mode: str, padding: str, corners: bool) -> Value:
    check_same_dtype(input=x, grid=grid)
    rank = x.ndim - 2
    if rank not in (2, 3) or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise RuntimeError(f"a grid of shape {grid.shape} does not fit a 4D or 5D input of shape {x.shape}")
    if 0 in x.shape[2:]:
        raise RuntimeError(f"there is nothing to read in an input of shape {x.shape}")
    channels_last = x.shape[1] >= _MANY_CHANNELS
    # After the batch, a place has an axis for the taps along each axis of the image. It has one for the channels too.
    each = (*grid.shape[1:-1], 1) if channels_last else (1, *grid.shape[1:-1])
    shape = (x.shape[0], *[1] * rank, *each)
    taps: list[tuple[Value, Value | int]] = []
    for axis, extent in enumerate(x.shape[2:]):
        place = build.reshape(build.narrow(floating(grid), rank + 1, rank - 1 - axis, 1), shape)
        if rank == 3 and padding == "zeros":  # PyTorch reads zero there in a volume, but NaN in an image
            place = where(abs(place) < math.inf, place, -4)
        if mode == "bicubic":
            taps.append(_cubic_taps(place, extent, padding, corners, 1 + axis))
        else:
            taps.append(_taps(_in_pixels(place, extent, padding, corners), mode, 1 + axis))
    places, weights = zip(*taps, strict=True)
    terms = _pixels(x, places, channels_last) * functools.reduce(operator.mul, weights)
    y = build.reduce(terms, Op.ADD, range(1, 1 + rank))
    y = _in_order(y.to(x.dtype))
    return build.move_axis(y, rank + 1, 1) if channels_last else y


def _in_order(x: Value) -> Value:
    """`x` stored in row-major order, as its gradient is too."""
    return build.with_gradient(build.stored(x), lambda g, *_: [build.stored(g)], x, tangent="linear")


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    if mode not in ("bilinear", "nearest", "bicubic"):
        raise ValueError(f"grid_sample: mode must be 'bilinear', 'nearest' or 'bicubic', not {mode!r}")
    if mode == "bicubic" and input.ndim != 4:
        raise RuntimeError("grid_sample: mode='bicubic' needs a 4D input")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"grid_sample: padding_mode must be 'zeros', 'border' or 'reflection', not {padding_mode!r}")
    operands = autocast.promoted(*autocast.widened(input, grid, on="cpu"))
    return _grid_sample(*operands, mode=mode, padding=padding_mode, corners=bool(align_corners))


@composite
def _affine_grid(theta: Value, *, size: tuple[int, ...], corners: bool) -> Value:
    space, rank = size[2:], len(size) - 2
    if not theta.dtype.is_floating_point or rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1):
        raise ValueError(f"theta must be floats of shape (N, 2, 3) or (N, 3, 4) to suit size {size}, not {theta.shape}")
    if min(size) < 1:
        raise ValueError(f"size must be positive, but is {size}")
    shape, dtype = (*space, 1), theta.wide().dtype
    centres = [
        ((2 * build.positions(shape, axis) + 1 - extent).to(dtype) / max(extent - corners, 1)).broadcast_to(shape)
        for axis, extent in enumerate(space)
    ]
    points = build.concat([*reversed(centres), build.full(shape, 1, dtype)], rank)
    labels = range(rank)
    return heavy.contract(points, [*labels, "i"], theta.wide(), ["n", "o", "i"], ["n", *labels, "o"]).to(theta.dtype)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    return _affine_grid(theta, size=integers(size), corners=bool(align_corners))
