"""Lets temporaries whose lifetimes do not overlap share memory."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from lazygrad.graph.index import Expr, evaluate
from lazygrad.schedule.terms import Buffer

Lifetimes = Mapping[Buffer, tuple[int, int]]  # the first and the last loop that use each, in order of the first

MIN_LODGER = 4 << 20  # bytes. An output's address may change between runs, and then so do its lodgers' arguments.


class Packing(NamedTuple):
    blocks: list[int]  # the size of each allocation
    places: dict[Buffer, tuple[int, int]]  # a block, and an offset in it


def pack(lifetimes: Lifetimes, sizes: Mapping[Expr, int], alignment: int | None) -> Packing:
    """With no alignment, every offset is 0."""
    nbytes = {buffer: evaluate(buffer.nbytes, sizes) for buffer in lifetimes}
    if alignment is None:
        return _in_whole_blocks(lifetimes, nbytes)
    nbytes = {buffer: -(-n // alignment) * alignment for buffer, n in nbytes.items()}
    packings = [_in_one_arena(lifetimes, nbytes)]
    # A buffer such as the logits is often too large for any gap, and would go above all the gaps that others left.
    if (largest := max(nbytes, key=nbytes.__getitem__, default=None)) and 2 * nbytes[largest] > packings[0].blocks[0]:
        packings.append(_in_one_arena(lifetimes, nbytes, largest))
    return min(packings, key=lambda packing: packing.blocks)


def lodge(
    lifetimes: Lifetimes, first_uses: Mapping[Buffer, int], sizes: Mapping[Expr, int], alignment: int | None
) -> dict[Buffer, tuple[Buffer, int]]:
    """For large temporaries of the peak, an output that is first used after them, and an offset in it.

    A step's gradients have their memory from its start, but most are written long after its activations peak.
    """
    if alignment is None:
        return {}
    nbytes = {x: -(-n // alignment) * alignment for x in lifetimes if (n := evaluate(x.nbytes, sizes)) >= MIN_LODGER}
    if not nbytes:
        return {}
    peak = _fullest_loop(lifetimes, nbytes)
    room = {x: n for x in first_uses if (n := evaluate(x.nbytes, sizes)) >= MIN_LODGER}
    taken, lodgings = Counter[Buffer](), {}
    for x in (x for x in nbytes if lifetimes[x][0] <= peak <= lifetimes[x][1]):  # the oldest first, which live longest
        hosts = (y for y in room if first_uses[y] > lifetimes[x][1] and taken[y] + nbytes[x] <= room[y])
        if (host := next(hosts, None)) is not None:
            lodgings[x] = (host, taken[host])
            taken[host] += nbytes[x]
    return lodgings


def _fullest_loop(lifetimes: Lifetimes, nbytes: Mapping[Buffer, int]) -> int:
    changes = [0] * (max(lifetimes[x][1] for x in nbytes) + 2)
    for x, size in nbytes.items():
        changes[lifetimes[x][0]] += size
        changes[lifetimes[x][1] + 1] -= size
    live = list(accumulate(changes))
    return live.index(max(live))


def _in_one_arena(lifetimes: Lifetimes, nbytes: Mapping[Buffer, int], lowest: Buffer | None = None) -> Packing:
    """`lowest` gets the start of the arena, so those that are alive when it is first used lie above it."""
    places = {}
    live: list[tuple[int, int, int]] = []  # start, end and last use, by start
    total = 0
    for buffer, (first, last) in lifetimes.items():
        live = [span for span in live if span[2] >= first]
        floor = nbytes[lowest] if lowest and first <= lifetimes[lowest][0] <= last else 0
        start = 0 if buffer is lowest else _tightest_gap(live, nbytes[buffer], floor)
        bisect.insort(live, (start, start + nbytes[buffer], last))
        places[buffer], total = (0, start), max(total, start + nbytes[buffer])
    return Packing([total] * bool(places), places)


def _tightest_gap(live: Sequence[tuple[int, int, int]], size: int, floor: int) -> int:
    ends = [floor, *(max(end, floor) for _, end, _ in live)]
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
