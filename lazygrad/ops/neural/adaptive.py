"""Pooling to a given output size. Where the sizes do not divide, the windows differ in length and overlap."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from lazygrad.core import autocast
from lazygrad.core.base import Tensor
from lazygrad.core.composite import Composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Shape, Value, where
from lazygrad.ops.neural.common import check_spatial, floating, frozen, named, on_axis, per_axis, take
from lazygrad.ops.neural.windows import intermediate, over_taps, winner_of

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d",
]  # fmt: skip

OutputSize: TypeAlias = "int | Sequence[int | None]"  # None keeps an axis as it is


def _output_space(x: Value, rank: int, size: OutputSize) -> Shape:
    if rank > 1 and isinstance(size, Sequence) and x.ndim <= len(size):
        raise ValueError(f"an output_size of {size} leaves no channels in an input of shape {x.shape}")
    if x.ndim < rank or 0 in x.shape[-rank:]:
        raise RuntimeError(f"the last {rank} dimensions must not be empty, but the input has shape {x.shape}")
    sizes = size if isinstance(size, Sequence) else [size] * rank
    if len(sizes) != rank:
        raise RuntimeError(f"output_size must have {rank} entries, but is {size}")
    wanted = [extent if given is None else given for given, extent in zip(sizes, x.shape[-rank:], strict=True)]
    return per_axis("output_size", wanted, rank, least=0)


def _windows(extent: int, count: int) -> tuple[Value, Value]:
    """The places of each window, as (count, longest), and where each window ends."""
    longest = (extent + count - math.gcd(extent, count) + count - 1) // count if count else 1
    number = build.unsqueeze(build.iota(count), 1)
    start, end = m.quotient(number * extent, count), m.quotient((number + 1) * extent + (count - 1), count)
    return start + build.iota(longest), end


def averaged(x: Value, space: Shape) -> Value:
    """The means of the windows that bring the last axes to the given sizes."""
    lead = x.ndim - len(space)
    pairs = list(zip(x.shape[lead:], space, strict=True))
    if all(count and extent % count == 0 for extent, count in pairs):
        blocks = build.reshape(x, [*x.shape[:lead], *(n for extent, count in pairs for n in (count, extent // count))])
        return build.reduce(blocks, Op.ADD, range(lead + 1, blocks.ndim, 2)) / math.prod(blocks.shape[lead + 1 :: 2])
    for axis, (extent, count) in enumerate(pairs, lead):
        places, end = _windows(extent, count)
        inside = build.reshape(places < end, (*places.shape, *[1] * (x.ndim - axis - 1)))
        patches = take(intermediate(x) if axis > lead else x, axis, places)
        total = over_taps(where(inside, patches, 0), Op.ADD, [axis + 1])
        x = total / on_axis((end - build.narrow(places, 1, 0, 1)).to(x.dtype), axis, x.ndim)
    return x


def _places_of_maxima(x: Value, space: Shape) -> Value:
    """The row-major place of each window's maximum, an axis at a time. A short window repeats its last element."""
    lead, size = x.ndim - len(space), math.prod(x.shape[-len(space) :])
    dtype = dtypes.int32 if size <= dtypes.int32.highest else dtypes.int64
    if set(space) == {1}:
        rows = build.reshape(x, (*x.shape[:lead], *space, size))
        return winner_of(rows, build.reduce(rows, Op.MAX, [x.ndim]), build.iota(size).to(dtype), size, [x.ndim])
    place = None
    for axis, (extent, count) in enumerate(zip(x.shape[lead:], space, strict=True), lead):
        places, end = _windows(extent, count)
        places = m.minimum(places, end - 1)
        numbers = build.reshape(places, (*places.shape, *[1] * (x.ndim - axis - 1))).to(dtype)
        if place is not None:
            x, numbers = build.stored_anyhow(x), take(build.stored_anyhow(place), axis, places) * extent + numbers
        patches = take(x, axis, places)
        x = over_taps(patches, Op.MAX, [axis + 1])
        place = winner_of(patches, x, numbers, size, [axis + 1], over_taps)
    assert place is not None
    return place


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    def formula(x: Value, *, size: OutputSize) -> Value:
        space = _output_space(x, rank, size)
        if rank == 1 or set(space) != {1}:
            check_spatial(x, rank)
        return averaged(floating(x), space).to(x.dtype)

    operation = Composite(formula, f"adaptive_avg_pool{rank}d")

    def adaptive_avg_pool(input: Tensor, output_size: OutputSize) -> Tensor:
        if rank == 3:
            (input,) = autocast.widened(input, on="cpu")
        return operation(input, size=frozen(output_size))

    return named(adaptive_avg_pool, operation.name)


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    def formula(x: Value, *, size: OutputSize) -> tuple[Value, Value]:
        space = _output_space(x, rank, size)
        check_spatial(x, rank)
        place, lead = _places_of_maxima(floating(x), space).to(dtypes.int64), x.ndim - rank
        flat = build.reshape(x, (*x.shape[:lead], math.prod(x.shape[lead:])))
        return build.gather(flat, [*(build.positions(place.shape, axis) for axis in range(lead)), place]), place

    operation = Composite(formula, f"adaptive_max_pool{rank}d")

    def adaptive_max_pool(
        input: Tensor, output_size: OutputSize, return_indices: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        if rank == 3:
            (input,) = autocast.widened(input, on="cpu")
        results = operation(input, size=frozen(output_size))
        return results if return_indices else results[0]

    return named(adaptive_max_pool, operation.name)


adaptive_avg_pool1d = _adaptive_avg_pool(1)
adaptive_avg_pool2d = _adaptive_avg_pool(2)
adaptive_avg_pool3d = _adaptive_avg_pool(3)
adaptive_max_pool1d = _adaptive_max_pool(1)
adaptive_max_pool2d = _adaptive_max_pool(2)
adaptive_max_pool3d = _adaptive_max_pool(3)
