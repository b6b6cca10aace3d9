"""Layers that move an image's elements between space and channels."""

from __future__ import annotations

from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build
from lazygrad.graph.value import Shape, Value
from lazygrad.ops.neural.common import Sizes, check_spatial, frozen, per_axis
from lazygrad.ops.neural.windows import folded, slides, windows

__all__ = ["fold", "pixel_shuffle", "pixel_unshuffle", "unfold"]


def _regrouped(x: Value, parts: Shape, order: tuple[int, ...], merged: Shape) -> Value:
    """Split the last three axes into parts, reorder those, and merge them."""
    batch = x.shape[:-3]
    moved = build.permute(build.reshape(x, batch + parts), [*range(len(batch)), *(len(batch) + i for i in order)])
    return build.reshape(moved, batch + merged)


@composite
def _pixel_shuffle(x: Value, *, factor: int) -> Value:
    if x.ndim < 3 or factor < 1 or x.shape[-3] % factor**2:
        raise RuntimeError(f"the channels of shape {x.shape} cannot be spread by a factor of {factor}")
    channels, (height, width) = x.shape[-3] // factor**2, x.shape[-2:]
    parts = (channels, factor, factor, height, width)
    return _regrouped(x, parts, (0, 3, 1, 4, 2), (channels, height * factor, width * factor))


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    return _pixel_shuffle(input, factor=upscale_factor)


@composite
def _pixel_unshuffle(x: Value, *, factor: int) -> Value:
    if x.ndim < 3 or factor < 1 or x.shape[-2] % factor or x.shape[-1] % factor:
        raise RuntimeError(f"the height and width of shape {x.shape} cannot be divided by a factor of {factor}")
    channels, height, width = x.shape[-3], x.shape[-2] // factor, x.shape[-1] // factor
    parts = (channels, height, factor, width, factor)
    return _regrouped(x, parts, (0, 2, 4, 1, 3), (channels * factor**2, height, width))


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    return _pixel_unshuffle(input, factor=downscale_factor)


@composite
def _unfold(x: Value, *, sizes: tuple[Sizes, Sizes, Sizes, Sizes]) -> Value:
    check_spatial(x, 2)
    if 0 in x.shape[-3:]:
        raise RuntimeError(f"only the batch may be empty, but the input has shape {x.shape}")
    patches = windows(x, slides(x, 2, *sizes), 0)
    *batch, channels, rows, columns, height, width = patches.shape
    taps_first = build.permute(patches, [*range(x.ndim - 2), x.ndim, x.ndim + 1, x.ndim - 2, x.ndim - 1])
    return build.reshape(taps_first, (*batch, channels * height * width, rows * columns))


def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    return _unfold(input, sizes=(frozen(kernel_size), frozen(stride), frozen(padding), frozen(dilation)))


@composite
def _fold(x: Value, *, space: Sizes, sizes: tuple[Sizes, Sizes, Sizes, Sizes]) -> Value:
    check_spatial(x, 1)
    down, across = slides(build.full(per_axis("output_size", space, 2), 0, x.dtype), 2, *sizes)
    (*batch, rows, columns), taps, count = x.shape, down.length * across.length, down.count * across.count
    if rows % taps or columns != count:
        raise RuntimeError(f"shape {x.shape} must end in a multiple of the {taps} taps, and in the {count} windows")
    patches = build.reshape(x, (*batch, rows // taps, down.length, across.length, down.count, across.count))
    taps_last = build.permute(patches, [*range(x.ndim - 1), x.ndim + 1, x.ndim + 2, x.ndim - 1, x.ndim])
    return folded(taps_last, [down, across])


def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    sizes = (frozen(kernel_size), frozen(stride), frozen(padding), frozen(dilation))
    return _fold(input, space=frozen(output_size), sizes=sizes)
