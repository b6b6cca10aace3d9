"""Computes a mean and a variance that are split into parts from one read of their input.

A part stores its count, its *own* mean, and the squares of its deviations from that. So it need not wait for the
whole mean, and a large offset still costs no accuracy. Chan's formula joins the parts:

    sum((x - mean) ** 2) = sum(part's squares + part's count * (part's mean - mean) ** 2)
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from lazygrad.graph import index
from lazygrad.graph.index import Expr, Index
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Loop, Store, count, in_memory_order, spread
from lazygrad.schedule.lowering.lower import LoopProgram
from lazygrad.schedule.terms import Buffer, Conditions, Term


class Deviations(NamedTuple):
    """The sum of `(sample - centre) ** 2`."""

    sample: Term
    centre: Term


def as_deviations(term: Term) -> Deviations | None:
    if term.op is not Op.REDUCE or term.attr is not Op.ADD or not term.dtype.is_floating_point:
        return None
    square = term.args[0]
    is_square = square.op is Op.MUL and square.args[0] is square.args[1]
    return Deviations(*square.args[0].args) if is_square and square.args[0].op is Op.SUB else None


def sum_variances_with_means(program: LoopProgram, target: Target) -> LoopProgram:
    if not target.runs_threads:
        return program
    loops: list[Loop] = []
    writers: dict[Buffer, int] = {}  # positions in `loops`
    moved: dict[Buffer, _Parts] = {}
    for loop in program.loops:
        found = as_deviations(loop.stores[0].value) if loop.is_partial and len(loop.stores) == 1 else None
        if found and (position := _sum_behind(found, loop, loops, writers)) is not None:
            parts = moved[loop.stores[0].buffer] = _Parts(_sum(found.sample), loop.stores[0], found)
            origins = tuple(dict.fromkeys(loops[position].origins + loop.origins))
            loops[position] = loops[position].changed(stores=loops[position].stores + parts.stores, origins=origins)
            continue
        for buffer in loop.reads if moved else ():
            loop = loop.rewritten({}, moved[buffer].load) if buffer in moved else loop
        writers.update(dict.fromkeys(loop.writes, len(loops)))
        loops.append(loop)
    return replace(program, loops=tuple(loops))


def _sum_behind(found: Deviations, loop: Loop, loops: list[Loop], writers: dict[Buffer, int]) -> int | None:
    """The position of the loop of partial sums that the centre comes from, if that is the samples' mean.

    Around any other centre an infinite sample must give infinity, where its part's own mean would give NaN.
    """

    def stored(term: Term) -> Term | None:
        """What a load reads, in this loop's variables."""
        if term.op != terms.LOAD or term.attr.mask or term.attr.buffer not in writers:
            return None
        writer = loops[writers[term.attr.buffer]]
        if not writer.traits.is_plain_nest or writer.updated or term.attr.buffer.in_pieces:
            return None
        rewriter = terms.Rewriter(spread(in_memory_order(writer.outer, [writer.stores[0].offset]), term.attr.offset))
        _, offset, value = writer.stores[0]
        return rewriter.term(value) if (writer.stores[0].buffer, rewriter.index(offset)) == term.attr.place else None

    if not terms.variables([found.centre]).isdisjoint(loop.inner):
        return None
    mean = stored(found.centre) or found.centre
    if mean.op is not Op.DIV or mean.args[1] is not terms.cast(terms.of_index(count(loop.inner)), mean.dtype):
        return None
    whole = stored(mean.args[0])
    partial = next(iter(terms.accesses([whole] if whole else [])), None)
    if partial is None or partial.buffer not in writers:
        return None
    first, offset = loops[writers[partial.buffer]], loop.stores[0].offset
    alike = (first.outer, first.inner, first.part) == (loop.outer, loop.inner, loop.part)
    is_sum = first.stores[0] == (partial.buffer, offset, _sum(found.sample))
    rows = (index.substitute(x, dict.fromkeys(_loops_in(x) - set(loop.outer), 0)) for x in (offset, partial.offset))
    return writers[partial.buffer] if alike and is_sum and len(set(rows)) == 1 else None


def _loops_in(offset: Index) -> set[Expr]:
    return {x for x in index.variables(offset) if x.kind == "loop"}


def _sum(x: Term) -> Term:
    return Term.of(Op.REDUCE, [x], Op.ADD, x.dtype)


def _apply(op: Op, *args: Term) -> Term:
    return terms.operate(op, args, args[0].dtype)


class _Parts:
    """What the parts of one variance store, and how its total reads that."""

    def __init__(self, total: Term, squares: Store, found: Deviations) -> None:
        self.squares, self.centre, one = squares.buffer, found.centre, terms.constant(1, total.dtype)
        self.counts, self.means = (replace(self.squares, name=f"{self.squares.name}{x}") for x in "nm")
        mean = _apply(Op.DIV, total, _apply(Op.MAX, _sum(one), one))  # a part may have no samples
        deviation = _apply(Op.SUB, found.sample, mean)
        values = {self.counts: _sum(one), self.means: mean, self.squares: _sum(_apply(Op.MUL, deviation, deviation))}
        self.stores = tuple(Store(buffer, squares.offset, value) for buffer, value in values.items())

    def load(self, buffer: Buffer, offset: Index, mask: Conditions) -> Term:
        """A load, which gives a part's squares around the whole mean."""
        loaded = terms.load(buffer, offset, mask)
        if buffer is not self.squares:
            return loaded
        mean, samples = (terms.load(x, offset, mask) for x in (self.means, self.counts))
        distance = _apply(Op.SUB, mean, self.centre)
        return _apply(Op.ADD, loaded, _apply(Op.MUL, _apply(Op.MUL, samples, distance), distance))
