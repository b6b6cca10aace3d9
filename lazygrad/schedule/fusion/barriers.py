"""Barriers keep a recomputation apart from the first computation, and after the gradient that needs it.

Through fusion, a barrier is a loop that nothing can join. It claims to write a second buffer for its operand, so all
that reads this one comes after it. Then the loop goes, and its readers get the first buffer: it costs nothing to run.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Origin
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, Store
from lazygrad.schedule.terms import Buffer, Conditions, Term, load


def barrier_loop(original: Buffer, alias: Buffer, after: Term) -> Loop:
    """The loop that makes `alias` stand for `original`. It waits for whatever `after` reads."""
    value = Term.of(Op.BARRIER, (load(original, 0), after), original, original.dtype)
    return Loop(Kind.BARRIER, (), (), (Store(alias, 0, value),), (Origin("barrier"),))


def originals(loops: Iterable[Loop]) -> dict[Buffer, Buffer]:
    """The buffer that each alias stands for."""
    found: dict[Buffer, Buffer] = {}
    for alias, _, value in (loop.stores[0] for loop in loops if loop.kind is Kind.BARRIER):
        found[alias] = found.get(value.attr, value.attr)
    return found


def without_barriers(loops: Sequence[Loop], outputs: Iterable[Buffer]) -> tuple[list[Loop], tuple[Buffer, ...]]:
    aliases = originals(loops)

    def direct(buffer: Buffer, offset: Index, mask: Conditions) -> Term:
        return load(aliases.get(buffer, buffer), offset, mask)

    real = (loop for loop in loops if loop.kind is not Kind.BARRIER)
    kept = [loop if aliases.keys().isdisjoint(loop.reads) else loop.rewritten({}, direct) for loop in real]
    return kept, tuple(aliases.get(buffer, buffer) for buffer in outputs)
