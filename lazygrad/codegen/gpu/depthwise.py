"""Depthwise convolution for blocks of threads: a thread for each strip, with its sums in registers.

A warp's loads are neighbours in memory. The warps of a block take strips that overlap, and meet in the L1 cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lazygrad.codegen.depthwise import Strips, named
from lazygrad.codegen.gpu.loops import threads_over
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.index import Index
from lazygrad.schedule.loop import Loop


def _threads(b: Writer, grid: Sequence[Index]) -> Iterator[list[Index]]:
    """Launch a thread for each place of a grid."""
    variables = [index.loop(f"g{axis}", extent) for axis, extent in enumerate(grid)]
    for point in threads_over(b, variables, 1):
        yield named(b, [point.index(x) for x in variables], grid)


def _threads_along_channels(strips: Strips, major: Index, minor: Sequence[Index]) -> Iterator[list[Index]]:
    """Yields (major, *minor, channel). Up to a warp goes along the channels, before the minor axes move on."""
    b, channels = strips.b, strips.channels
    strips.lanes = next(n for n in (4, 2, 1) if index.divides(n, channels) and n * strips.dtype.itemsize <= 16)
    vectors = channels // strips.lanes
    run = next((n for n in range(b.target.lockstep, 7, -1) if index.divides(n, vectors)), vectors)
    for first, far, *rest, near in _threads(b, (major, vectors // run, *minor, run)):
        yield [first, *rest, (far * run + near) * strips.lanes + b.lane(strips.lanes)]


def write_depthwise(b: Writer, loop: Loop) -> None:
    strips = Strips(b, loop)
    if not strips.routine.channels_last:
        for batch, channel, *strip in _threads(b, (strips.batch, strips.channels, *strips.grid)):
            strips.write(batch, channel, strip, strips.filtered(batch, channel, strip), ())
        return
    # The strips of neighbouring rows have the most in common.
    for batch, along, *rows, channel in _threads_along_channels(
        strips, strips.batch, (strips.grid[-1], *strips.grid[:-1])
    ):
        strips.write(batch, channel, (*rows, along), strips.filtered(batch, channel, (*rows, along)), ())


def write_weight_gradient(b: Writer, loop: Loop) -> None:
    strips = Strips(b, loop)
    routine = strips.routine
    if routine.channels_last:
        for share, *taps, channel in _threads_along_channels(strips, routine.shares, strips.tap_grid):
            strips.sum_share(share, 0, channel, taps, ())
        return
    for channel, share, *taps, column in _threads(
        b, (strips.channels, routine.shares, *strips.tap_grid, routine.columns)
    ):
        strips.sum_share(share, column, channel, taps, ())
