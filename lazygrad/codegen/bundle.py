"""One kernel for several independent loops. Each gets a range of the blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lazygrad.codegen import ir
from lazygrad.codegen.writer import Writer
from lazygrad.graph.index import Index
from lazygrad.schedule.loop import Loop

MAX_TESTED = 8  # ranges that a block tries in turn. It finds its own among more by bisection.


class _Range(NamedTuple):
    first: Index
    end: Index
    body: list[ir.Statement]


def write_bundle(b: Writer, loop: Loop, write_member: Callable[[Writer, Loop], None]) -> None:
    whole, block = b.block, b.name(b.block, 1 << 31)
    first: Index = 0
    ranges, threads = [], set()
    for member in loop.members:
        body: list[ir.Statement] = []
        with b.inside(body):
            b.floor, b.launch_size = 1, (1, 1)
            b.block = b.here(ir.READ, b.index(block - first, whole.dtype))
            write_member(b, member)
        ranges.append(_Range(first, first := first + b.launch_size[0], body))
        threads.add(b.launch_size[1])
    _dispatch(b, block, ranges)
    (size,) = threads
    b.floor, b.block, b.launch_size = 0, whole, (first, size)


def _dispatch(b: Writer, block: Index, ranges: Sequence[_Range]) -> None:
    b.floor = len(b.blocks) - 1
    if len(ranges) > MAX_TESTED:
        middle = len(ranges) // 2
        beyond = block - ranges[middle].first
        for condition, half in ((-1 - beyond, ranges[:middle]), (beyond, ranges[middle:])):
            with b.when(b.holds((condition,))):
                _dispatch(b, block, half)
            b.floor = len(b.blocks) - 1
        return
    for first, end, body in ranges:
        with b.when(b.holds((block - first, end - 1 - block))):
            b.blocks[-1] += body
