"""Reads images and volumes at given places, which run from -1 to 1 along each axis, the last axis first."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

from lazygrad.core import autocast
from lazygrad.core.arguments import integers
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build, heavy
from lazygrad.graph import math as m
from lazygrad.graph.value import Value, where
from lazygrad.ops.neural.common import check_same_dtype, floating

__all__ = ["affine_grid", "grid_sample"]


def _reflected(place: Value, low: float, span: float) -> Value:
    if not span:
        return build.zeros_like(place)
    distance = m.fmod(where(place < low, low - place, place - low), 2 * span)
    return low + where(distance < span, distance, 2 * span - distance)


def _in_pixels(place: Value, extent: int, padding: str, corners: bool) -> Value:
    low, span = (0.0, extent - 1) if corners else (-0.5, extent)
    place = (place + 1) * (span / 2) + low
    if padding == "reflection":
        place = _reflected(place, low, span)
    if padding == "zeros":
        return place
    return where(place > 0, where(place >= extent - 1, extent - 1, place), 0)  # a NaN stands for the first pixel


def _taps(place: Value, mode: str) -> list[tuple[Value, Value | int]]:
    """The pixels along one axis that a place reads, each with its weight."""
    if mode == "nearest":
        return [(m.rint(place), 1)]
    before = m.floor(place)
    return [(before, 1 - (place - before)), (before + 1, place - before)]


def _pixels(x: Value, places: Sequence[Value]) -> Value:
    """For each image and channel, its elements at whole places, and zero outside."""
    inside = functools.reduce(operator.and_, ((at >= 0) & (at < n) for at, n in zip(places, x.shape[2:], strict=True)))
    coordinates = [build.positions(x.shape, 0), build.positions(x.shape, 1), *(where(inside, at, 0) for at in places)]
    return where(inside, build.gather(x, coordinates), 0)


@composite
def _grid_sample(x: Value, grid: Value, *, mode: str, padding: str, corners: bool) -> Value:
    check_same_dtype(input=x, grid=grid)
    rank = x.ndim - 2
    if rank not in (2, 3) or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise RuntimeError(f"a grid of shape {grid.shape} does not fit a 4D or 5D input of shape {x.shape}")
    if 0 in x.shape[2:]:
        raise RuntimeError(f"there is nothing to read in an input of shape {x.shape}")
    taps = []
    for axis, extent in enumerate(x.shape[2:]):
        place = build.move_axis(build.narrow(floating(grid), rank + 1, rank - 1 - axis, 1), rank + 1, 1)
        if rank == 3 and padding == "zeros":  # PyTorch reads zero there in a volume, but NaN in an image
            place = where(abs(place) < math.inf, place, -4)
        taps.append(_taps(_in_pixels(place, extent, padding, corners), mode))
    terms = []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner, strict=True)
        terms.append(_pixels(x.wide(), places) * functools.reduce(operator.mul, weights))
    return functools.reduce(operator.add, terms).to(x.dtype)


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    if mode == "bicubic":
        raise NotImplementedError("grid_sample: mode='bicubic' is not supported")
    if mode not in ("bilinear", "nearest"):
        raise ValueError(f"grid_sample: mode must be 'bilinear' or 'nearest', not {mode!r}")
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
