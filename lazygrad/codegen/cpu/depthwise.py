"""Depthwise convolution on a CPU. Vectors run along the channels or along a row, whichever is contiguous."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from lazygrad.codegen.cpu.loops import tasks
from lazygrad.codegen.depthwise import Strips, named
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.index import Index, ceildiv, power_of_two, typical
from lazygrad.schedule.loop import Loop
from lazygrad.schedule.terms import Conditions

TASK_PRODUCTS = 1 << 20  # multiplications, which take some tens of microseconds


def _places(b: Writer, grid: Sequence[Index], lanes: int, products: int) -> Iterator[tuple[list[Index], Conditions]]:
    """The places of a grid, which each take so many multiplications, shared among tasks. The last axis has lanes."""
    variables = [index.loop(f"g{axis}", extent) for axis, extent in enumerate(grid)]
    for point in tasks(b, variables, lanes, max(TASK_PRODUCTS // products, lanes)):
        yield named(b, [point.index(x) for x in variables], grid), point.mask


def _lanes(strips: Strips, extent: Index, registers: int = 1) -> int:
    return min(registers * strips.b.target.vector_bytes // strips.dtype.itemsize, power_of_two(index.high(extent)))


def write_depthwise(b: Writer, loop: Loop) -> None:
    strips = Strips(b, loop)
    products = strips.length * math.prod(strips.routine.kernel)
    if not strips.routine.channels_last:
        return _write_planes(b, strips, products)
    strips.lanes = _lanes(strips, strips.channels)
    grid = strips.batch, *strips.grid, strips.channels
    for (batch, *strip, channel), mask in _places(b, grid, strips.lanes, products):
        strips.write(batch, channel, strip, strips.filtered(batch, channel, strip, mask), mask)


def _write_planes(b: Writer, strips: Strips, products: int) -> None:
    """Columns that are a spacing apart meet the same taps, so those share a vector."""
    spacing = strips.routine.sweeps[-1].spacing
    columns = ceildiv(strips.grid[-1], spacing)
    strips.lanes = lanes = _lanes(strips, columns, 4 if strips.length == 1 else 1)
    grid = strips.batch, strips.channels, *strips.grid[:-1], ceildiv(columns, lanes)
    for (batch, channel, *rows, vector), _ in _places(b, grid, 1, products * lanes):
        first = (vector * lanes + b.lane(lanes)) * spacing
        if spacing == 2 and lanes > 1:  # the commonest, whose two vectors are interleaved to spare a scatter
            even, odd = (strips.filtered(batch, channel, (*rows, first + phase)) for phase in range(2))
            picks = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
            sums = [b.shuffle(x, y, picks) for x, y in zip(even, odd, strict=True)]
            strips.write(batch, channel, (*rows, vector * 2 * lanes + b.lane(2 * lanes)), sums, ())
            continue
        with b.loop("phase", spacing) as phase:
            strip = (*rows, first + phase)
            strips.write(batch, channel, strip, strips.filtered(batch, channel, strip), ())


def write_weight_gradient(b: Writer, loop: Loop) -> None:
    """A share of the image stays in cache while all its taps are summed."""
    strips = Strips(b, loop)
    routine, taps = strips.routine, index.product(strips.tap_grid)
    strips.lanes = _lanes(strips, strips.channels) if routine.channels_last else routine.columns
    products = max(typical(strips.batch * index.product(strips.counts)) // routine.shares, 1) * strips.piece * taps
    grid = routine.shares, strips.channels
    for (share, channel), mask in _places(b, grid, strips.lanes if routine.channels_last else 1, typical(products)):
        with b.loop("taps", taps) as n:
            at = named(b, index.unflatten(n, strips.tap_grid), strips.tap_grid)
            strips.sum_share(share, b.lane(routine.columns), channel, at, mask)
