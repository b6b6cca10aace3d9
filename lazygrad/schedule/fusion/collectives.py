"""Collectives among the loops: when they start, and how long they may go on using their memory.

A collective is a loop with no variables, which reads one buffer and writes another. Collectives keep their order, and
fusion moves no work across one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from lazygrad.graph import index
from lazygrad.graph.collective import Collective
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Origin, Shape
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, Store
from lazygrad.schedule.terms import Buffer, Term, load


def collective_loop(what: Collective, sent: Buffer, received: Buffer, step: int | None) -> Loop:
    value = Term.of(Op.COLLECTIVE, [load(sent, 0)], what, what.dtype)
    return Loop(Kind.COLLECTIVE, (), (), (Store(received, 0, value),), (Origin(what.kind, step),))


def packed(parts: Sequence[tuple[Buffer, Shape]], name: str) -> tuple[Buffer, list[Loop]]:
    """A buffer with row-major matrices side by side, and the copies that fill it. Most fuse into their sources."""
    first, (rows, _) = parts[0]
    if len(parts) == 1:
        return first, []
    pitch = index.total(width for _, (_, width) in parts)
    message, copies = Buffer(name, first.dtype, rows * pitch, in_pieces=True), []
    start: index.Index = 0
    for buffer, (_, width) in parts:
        row, column = (0 if n == 1 else index.loop(f"i{axis}", n) for axis, n in enumerate((rows, width)))
        store = Store(message, row * pitch + start + column, load(buffer, row * width + column))
        outer = tuple(x for x in (row, column) if isinstance(x, index.Expr))
        copies.append(Loop(Kind.MAP, outer, (), (store,), (Origin("pack"),)))
        start += width
    return message, copies


def is_collective(loop: Loop) -> bool:
    return loop.kind is Kind.COLLECTIVE


def collective_of(loop: Loop) -> Collective:
    return loop.stores[0].value.attr


def start_reductions_early(loops: tuple[Loop, ...]) -> tuple[Loop, ...]:
    """Move each reduction, and the loops that fill its message, up to where their operands are ready.

    So a bucket of gradients travels while the backward pass goes on. A gather stays where the program has it, since
    its result takes memory from then on.
    """
    reductions = [loop for loop in loops if is_collective(loop) and collective_of(loop).combine]
    if not reductions:
        return loops
    writers: dict[Buffer, list[Loop]] = defaultdict(list)
    for loop in loops:
        for buffer in loop.writes:
            writers[buffer].append(loop)
    fillers = _maps_that_feed(reductions, writers)
    moving = {*reductions, *fillers, *_maps_that_feed(fillers, writers)}
    places: dict[Loop, int] = {}  # the position of the loop that each now follows, or its own
    latest = -1  # the place of the last collective so far
    for position, loop in enumerate(loops):
        sources = [places[x] for buffer in loop.reads for x in writers[buffer]]
        places[loop] = max(sources, default=latest) if loop in moving else position
        if is_collective(loop):
            latest = places[loop] = max(latest, places[loop])
    return tuple(sorted(loops, key=places.__getitem__))


def _maps_that_feed(loops: Sequence[Loop], writers: Mapping[Buffer, list[Loop]]) -> list[Loop]:
    return [x for loop in loops for buffer in loop.reads for x in writers[buffer] if x.kind is Kind.MAP]


def in_flight(loops: Sequence[Loop], home: Callable[[Buffer], Buffer]) -> Iterator[tuple[Buffer, int]]:
    """The memory of each collective, with the last loop that may run beside it: all wait once one needs a result."""
    sent: list[Buffer] = []
    received: set[Buffer] = set()
    for position, loop in enumerate(loops):
        if is_collective(loop):
            sent += map(home, loop.reads)
            received.update(map(home, loop.writes))
        elif received and not received.isdisjoint(map(home, loop.reads)):
            yield from ((buffer, position - 1) for buffer in (*sent, *received))
            sent, received = [], set()
    yield from ((buffer, len(loops) - 1) for buffer in (*sent, *received))
