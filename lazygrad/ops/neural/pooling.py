"""Max pooling and average pooling with a window of a given size."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lazygrad.core import autocast
from lazygrad.core.base import Tensor
from lazygrad.core.composite import Composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Operand, Shape, Value, where
from lazygrad.ops.neural.common import Sizes, check_spatial, frozen, named
from lazygrad.ops.neural.windows import (
    Slide,
    first_tap_inside,
    folded,
    in_passes,
    intermediate,
    place_of_tap,
    reduction_for,
    slides,
    windows,
    winner_of,
)

__all__ = ["avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d"]


def _pool_slides(x: Value, rank: int, sizes: tuple[Any, ...], ceil_mode: bool) -> list[Slide]:
    kernel, stride, padding, dilation = sizes
    check_spatial(x, rank)
    if x.dtype is dtypes.bool:
        raise NotImplementedError("boolean inputs are not supported")
    if 0 in x.shape[-rank - 1 :]:
        raise RuntimeError(f"only the batch may be empty, but the input has shape {x.shape}")
    found = slides(x, rank, kernel, kernel if stride in (None, ()) else stride, padding, dilation, ceil_mode)
    if any(slide.before > slide.length // 2 for slide in found):
        raise RuntimeError(f"padding {padding} must be at most half of kernel_size {kernel}")
    return found


def _tap_numbers(kernel: Shape) -> Value:
    return build.reshape(build.iota(math.prod(kernel)).to(dtypes.int32), kernel)


def _max_and_winner(x: Value, slides: list[Slide]) -> tuple[Value, Value]:
    """Each window's maximum, and the number of the tap that has it."""
    kernel = tuple(slide.length for slide in slides)
    size, taps = math.prod(kernel), range(x.ndim, x.ndim + len(kernel))
    patches = windows(x, slides, x.dtype.lowest)
    peak = reduction_for(slides)(patches, Op.MAX, taps)
    winner = winner_of(patches, peak, _tap_numbers(kernel), size, taps, reduction_for(slides))
    if any(slide.before for slide in slides):
        winner = m.maximum(winner, first_tap_inside(slides))  # padding ties with a window that is all -inf
    return peak, winner.to(next(t for t in (dtypes.uint8, dtypes.int16, dtypes.int32) if size <= t.highest))


def _to_winners(g: Value, winner: Value, slides: list[Slide]) -> Value:
    """Each window's gradient, added to the element that won it."""
    each = (*g.shape, *[1] * len(slides))
    chosen = _tap_numbers(tuple(slide.length for slide in slides)).eq(build.reshape(winner, each))
    return folded(where(chosen, build.reshape(g.wide(), each), 0), slides)


def _maxima(x: Value, passes: list[list[Slide]]) -> tuple[Value, list[Value]]:
    """Each window's maximum, and the winners of each pass. The first axis goes last, so it settles ties first."""
    peak, winners = x, list[Value]()
    for found in passes:
        peak, winner = _max_and_winner(build.stored_anyhow(peak) if winners else peak, found)
        winners.append(winner)

    def gradient(g: Value, _: Value, x: Value, *winners: Value) -> list[Value]:
        for winner, found in zip(winners[:0:-1], passes[:0:-1], strict=True):
            g = build.stored_anyhow(_to_winners(g, winner, found))
        return [_to_winners(g, winners[0], passes[0])]

    return build.with_gradient(peak, gradient, x, *winners), winners


def _places(winners: list[Value], passes: list[list[Slide]]) -> Value:
    """The row-major place of each maximum. A later pass gives a place among the results of the one before."""
    place, *later = map(place_of_tap, winners, passes)
    lead = place.ndim - len(passes[0])
    for among in later:
        flat = build.reshape(place, (*place.shape[:lead], math.prod(place.shape[lead:])))
        place = build.gather(flat, [*(build.positions(among.shape, axis) for axis in range(lead)), among])
    return place


def _max_pool(rank: int) -> Callable[..., Any]:
    def formula(x: Value, *, sizes: tuple[Any, ...], ceil_mode: bool, indices: bool) -> tuple[Value, ...]:
        passes = in_passes(_pool_slides(x, rank, sizes, ceil_mode))
        peak, winners = _maxima(x, passes)
        return (peak, _places(winners, passes), *winners) if indices else (peak, *winners)

    operation = Composite(formula, f"max_pool{rank}d")

    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        sizes = (frozen(kernel_size), frozen(stride), frozen(padding), frozen(dilation))
        if rank == 3 and not return_indices:
            (input,) = autocast.widened(input, on="cpu")
        results = operation(input, sizes=sizes, ceil_mode=ceil_mode, indices=return_indices)
        return results[:2] if return_indices else results[0]

    return named(max_pool, operation.name)


def _window_sizes(slides: list[Slide], with_padding: bool) -> Operand:
    """How many elements each window averages. What overhangs the padding never counts."""
    size: Operand = 1
    for trailing, slide in enumerate(reversed(slides)):
        if slide.overhangs or (slide.before and not with_padding):
            margin, start = slide.before * with_padding, slide.starts(trailing)
            size = size * (m.minimum(start + slide.length, slide.extent + margin) - m.maximum(start, -margin))
        else:
            size = size * slide.length
    return size


def _window_sums(x: Value, slides: list[Slide]) -> Value:
    kernel = [slide.length for slide in slides]
    total = reduction_for(slides)(windows(x, slides, 0), Op.ADD, range(x.ndim, x.ndim + len(slides)))

    def gradient(g: Value, *_: Value) -> list[Value]:
        return [folded(build.reshape(g, (*g.shape, *[1] * len(kernel))).broadcast_to((*g.shape, *kernel)), slides)]

    return build.with_gradient(total, gradient, x, tangent="formula")


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    def formula(x: Value, divisor: Value | None, *, sizes: tuple[Any, ...], ceil_mode: bool, padded: bool) -> Value:
        found = _pool_slides(x, rank, sizes, ceil_mode)
        total = x.wide()
        for number, each in enumerate(in_passes(found)):
            total = _window_sums(intermediate(total) if number else total, each)
        return m.quotient(total, _window_sizes(found, padded) if divisor is None else divisor).to(x.dtype)

    operation = Composite(formula, f"avg_pool{rank}d")

    def avg_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        if divisor_override == 0:
            raise RuntimeError(f"{operation.name}: divisor_override must not be zero")
        if not input.dtype.is_floating_point and input.dtype is not dtypes.int64:
            raise NotImplementedError(f"{operation.name}: {input.dtype.name} inputs are not supported")
        sizes = (frozen(kernel_size), frozen(stride), frozen(padding), 1)
        if rank == 3:
            (input,) = autocast.widened(input, on="cpu")
        return operation(input, divisor_override, sizes=sizes, ceil_mode=ceil_mode, padded=count_include_pad)

    return named(avg_pool, operation.name)


max_pool1d = _max_pool(1)
max_pool2d = _max_pool(2)
max_pool3d = _max_pool(3)
avg_pool1d = _avg_pool(1)
avg_pool2d = _avg_pool(2)
avg_pool3d = _avg_pool(3)
