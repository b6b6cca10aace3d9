"""Sums squared deviations in the pass that finds their centre, by Welford's update of each thread's own mean."""

from __future__ import annotations

from functools import partial, reduce

from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.compensated_sum import CompensatedSum
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.teams import Team
from lazygrad.codegen.row_passes import RowPass
from lazygrad.codegen.writer import Writer
from lazygrad.graph.dtypes import float32
from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.schedule.fusion.variance import as_deviations
from lazygrad.schedule.loop import Loop
from lazygrad.schedule.terms import Term


def without_deviations(loop: Loop, passes: list[RowPass]) -> tuple[list[RowPass], list[Term]]:
    """The passes that are still needed, and the sums of a part's deviations, which need none of their own."""
    if loop.is_partial and len(passes) == 2 and not passes[1].stores and all(map(as_deviations, passes[1].reductions)):
        return passes[:1], passes[1].reductions
    return passes, []


class Spread:
    """A thread's count of samples, their mean, and the sum of their squared deviations from it."""

    def __init__(self, b: Writer, term: Term, team: Team, steps: Index) -> None:
        found, zero = as_deviations(term), b.const(0, term.dtype)
        assert found
        self.b, self.term, self.lanes, (self.sample, self.centre) = b, term, team.lanes, found
        self.count = b.variable("count", zero)
        self.mean, self.squares = (
            Lanes(b.variable(name, zero) for _ in range(team.rows)) if team.rows > 1 else b.variable(name, zero)
            for name in ("mean", "squares")
        )
        self.compensated = CompensatedSum(b, {term: self.squares}, steps)

    def add(self, point: ElementEmitter) -> None:
        """Take in a step's samples. Neighbours in a row join as one group, with one division for them all."""
        b, is_real, centre = self.b, self.b.holds(point.mask), point.value(self.sample)
        add, times = partial(b.op, Op.ADD), partial(b.op, Op.MUL)
        before, mean, squares = b.read(self.count), b.each(b.read, self.mean), b.each(b.read, self.squares)
        if self.lanes > 1 and isinstance(group := centre, Lanes):
            centre = times(reduce(add, group), 1 / self.lanes)
            deviations = b.op(Op.SUB, group, centre)
            assert isinstance(deviations, Lanes)
            squares = add(squares, b.select(is_real, reduce(add, (times(x, x) for x in deviations)), 0))
        after = before + self.lanes
        if self.term.dtype is float32:  # an error in the share is one in the distance's last bit, not the mean's
            share = times(compute(b, Op.FAST_RECIPROCAL, (after,), float32), self.lanes)
        else:
            share = b.op(Op.DIV, self.lanes, after)
        distance = b.select(is_real, b.op(Op.SUB, centre, mean), 0)
        b.each(b.assign, self.count, b.select(is_real, after, before))  # type: ignore[arg-type]
        b.each(b.assign, self.mean, add(mean, times(distance, share)))  # type: ignore[arg-type]
        b.each(b.assign, self.squares, add(squares, times(times(distance, times(before, share)), distance)))  # type: ignore[arg-type]
        self.compensated.count()

    def result(self, row: ElementEmitter) -> Val:
        """The squares around the centre, which the row now knows."""
        b = self.b
        distance = b.op(Op.SUB, b.each(b.read, self.mean), row.value(self.centre))
        moved = b.op(Op.MUL, b.op(Op.MUL, b.read(self.count), distance), distance)
        return b.op(Op.ADD, self.compensated.result(self.term), moved)
