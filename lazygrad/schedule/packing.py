"""Lets temporaries whose lifetimes do not overlap share memory."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lazygrad.graph.index import Expr, evaluate
from lazygrad.schedule.terms import Buffer

Lifetimes = Mapping[Buffer, tuple[int, int]]  # the first and the last loop that use each, in order of the first


class Packing(NamedTuple):
    blocks: list[int]  # the size of each allocation
    places: dict[Buffer, tuple[int, int]]  # a block, and an offset in it


def pack(lifetimes: Lifetimes, sizes: Mapping[Expr, int], alignment: int | None) -> Packing:
    """With no alignment, every offset is 0."""
    nbytes = {buffer: evaluate(buffer.nbytes, sizes) for buffer in lifetimes}
    if alignment is None:
        return _in_whole_blocks(lifetimes, nbytes)
    return _in_one_arena(lifetimes, {buffer: -(-n // alignment) * alignment for buffer, n in nbytes.items()})


def _in_one_arena(lifetimes: Lifetimes, nbytes: Mapping[Buffer, int]) -> Packing:
    places = {}
    live: list[tuple[int, int, int]] = []  # start, end and last use, by start
    total = 0
    for buffer, (first, last) in lifetimes.items():
        live = [span for span in live if span[2] >= first]
        start = _tightest_gap(live, nbytes[buffer])
        bisect.insort(live, (start, start + nbytes[buffer], last))
        places[buffer], total = (0, start), max(total, start + nbytes[buffer])
    return Packing([total] * bool(places), places)


def _tightest_gap(live: Sequence[tuple[int, int, int]], size: int) -> int:
    ends = [0, *(end for _, end, _ in live)]
    gaps = [(start - end, end) for end, (start, _, _) in zip(ends, live, strict=False) if start - end >= size]
    return min(gaps)[1] if gaps else ends[-1]


def _in_whole_blocks(lifetimes: Lifetimes, nbytes: Mapping[Buffer, int]) -> Packing:
    """A temporary takes the idle block that is nearest to its size, within a factor of 2. The block may grow."""
    blocks: list[int] = []
    last_uses: dict[int, int] = {}
    places = {}
    for buffer, (first, last) in lifetimes.items():
        size = nbytes[buffer]
        idle = (n for n, used in last_uses.items() if used < first and size // 2 <= blocks[n] <= size * 2)
        block = min(idle, key=lambda n: abs(blocks[n] - size), default=len(blocks))
        blocks[block : block + 1] = [max([size, *blocks[block : block + 1]])]
        places[buffer], last_uses[block] = (block, 0), last
    return Packing(blocks, places)
