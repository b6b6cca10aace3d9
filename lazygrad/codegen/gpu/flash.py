"""What the templates of attention share: everything between the product that scores and the one that sums.

A block has some rows, and goes through the keys a tile at a time. The forward pass keeps a running softmax. Each
gradient is the same loop with other weights, and for those of the keys and values the rows are the keys. Scores and
sums lie in registers as `warps.py` describes, so a thread has parts of two rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from lazygrad.codegen import ir
from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.builder import Val
from lazygrad.codegen.gpu.teams import Team, across_team
from lazygrad.codegen.gpu.tiles import zeros
from lazygrad.codegen.point import Point
from lazygrad.codegen.visibility import Visibility
from lazygrad.graph import index
from lazygrad.graph.dtypes import float32
from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Loop, count
from lazygrad.schedule.operands import score_operands, value_operand
from lazygrad.schedule.terms import Term

LOG2_E = math.log2(math.e)


def _unrounded(weight: Term) -> Term:
    """Templates round the weights themselves."""
    return weight.args[0] if weight.op is Op.CAST and weight.args[0].dtype is float32 else terms.cast(weight, float32)


def _unscaled(logits: Term) -> tuple[Term, float]:
    """Without a last positive factor, which the softmax applies for nothing."""
    if logits.op in (Op.MUL, Op.DIV) and logits.args[1].op is Op.CONST and 2**-20 < logits.args[1].attr < 2**20:
        return logits.args[0], logits.args[1].attr ** (1 if logits.op is Op.MUL else -1)
    if logits.op is Op.WHERE and (hidden := terms.constant(-math.inf, float32)) in logits.args[1:]:
        test, *branches = logits.args
        inner, scale = _unscaled(branches[branches[0] is hidden])
        return terms.select(test, *(x if x is hidden else inner for x in branches)), scale
    return logits, 1.0


class _RoughPoint(Point):
    """For weights that are about to be rounded to half precision."""

    def _evaluate(self, term: Term) -> Val:
        b = self.writer
        if term.dtype is float32 and term.op is Op.EXP:
            return b.op(Op.FAST_EXP2, b.op(Op.MUL, self.found[term.args[0]], LOG2_E))
        if term.dtype is float32 and term.op is Op.TANH:
            return b.op(ir.FAST_TANH, self.found[term.args[0]])
        if term.dtype is float32 and term.op is Op.DIV:  # the divisor seldom differs between scores
            return b.op(Op.MUL, self.found[term.args[0]], b.op(Op.DIV, 1, self.found[term.args[1]]))
        return super()._evaluate(term)


class Attention:
    """`own` are the operands that go with the rows, and `streamed` those that go with the keys."""

    def __init__(self, loop: Loop) -> None:
        (self.row,), (self.feature,), (self.key,) = loop.roles.rows, loop.roles.columns, loop.inner
        self.loop, self.batches, self.softmax = loop, count(loop.roles.batch), loop.find(Op.ATTENTION)
        self.mixes = self.softmax[:1] or loop.find(Op.CONTRACT)
        self.scores = {term: score_operands(loop, term) for term in loop.find(Op.SCORES)}
        self.values = [value_operand(loop, mix) for mix in self.mixes]
        self.own = list(dict.fromkeys(own for own, _ in self.scores.values()))
        self.streamed = list(dict.fromkeys([*(other for _, other in self.scores.values()), *self.values]))
        self.dtype, self.width = self.values[0].term.dtype, -(-index.high(self.feature.extent) // 16) * 16
        self.weights, self.scale = [_unrounded(mix.args[0]) for mix in self.mixes], 1.0
        self.factor = self.softmax[0].args[2:] if self.softmax else ()
        if self.softmax:
            self.weights[0], self.scale = _unscaled(self.weights[0])
        self.nothing = -math.inf if self.softmax else 0.0
        self.visibility = Visibility(self.weights, self.nothing, self.row, self.key)

    @property
    def key_loads(self) -> list[Term]:
        """What the weights read that is the same for all rows, such as the statistics in the keys' gradient."""
        reached = terms.walk([*self.weights, *self.factor], self.scores)
        loads = (x for x in reached if x.op == terms.LOAD)
        return [x for x in loads if terms.variables([x]) & {self.row, self.key} == {self.key}]

    def registers(self, keys: int) -> int:
        """That a thread needs for its sums and its scores."""
        return (len(self.mixes) * self.width + len(self.scores) * keys) // 2


class Rows:
    """The two rows that a thread has a part of. `top` is the first of its warp's 16."""

    def __init__(self, attention: Attention, batch: Point, top: Index, thread: Index, keys: int) -> None:
        self.attention, self.batch, self.thread, self.keys = attention, batch, thread, keys
        self.b = b = batch.writer
        self.is_rough = attention.dtype.is_half and b.target.has_mma
        self.places = [top + thread % 32 // 4 + half * 8 for half in range(2)]
        start = _RoughPoint(b, batch.values) if self.is_rough else batch
        self.points = [start.at([attention.row], b.clamped(x, attention.row.extent)) for x in self.places]
        self.scores = {term: b.array("scores", float32, "private", keys // 2) for term in attention.scores}
        self.sums = [zeros(b, float32, attention.width // 2) for _ in attention.mixes]
        halves = range(2 if attention.softmax else 0)
        self.peaks = [b.variable("peak", b.const(-math.inf, float32)) for _ in halves]
        self.totals = [b.variable("total", b.const(0, float32)) for _ in halves]

    def column(self, group: Index) -> Index:
        """Of the thread's pair in a group of 8."""
        return group * 8 + self.thread % 4 * 2 + self.b.lane(2)

    def slot(self, group: Index, half: int) -> Index:
        return group * 4 + half * 2 + self.b.lane(2)

    def across_row(self, op: Op, values: Sequence[Val]) -> list[Val]:
        return across_team(self.b, Team(4, self.b.launch_size[1]), self.thread, [(op, x) for x in values])

    def weigh(
        self, left: Index, is_plain: terms.Conditions, at_hand: Callable[[Index], dict[Term, Val]] | None = None
    ) -> list[ir.Array]:
        """The weights of the scores' tile. Where `is_plain` holds, no mask applies. `at_hand` gives loads by column."""
        b, attention = self.b, self.attention
        weights = [b.array("weights", float32, "private", self.keys // 2) for _ in attention.weights]
        for plain in b.branches(b.holds(is_plain)):
            with b.loop("j", self.keys // 8, unrolled=True) as j:
                loaded = at_hand(self.column(j)) if at_hand else {}
                for half in range(2):
                    point = self.element(left, j, half, plain, loaded)
                    for array, term in zip(weights, attention.weights, strict=True):
                        value = b.select(b.holds(point.mask), point.value(term), attention.nothing)
                        b.store(array, self.slot(j, half), value)
        if attention.softmax:
            self.soften(weights[0])
        for factor in attention.factor:
            with b.loop("j", self.keys // 8, unrolled=True) as j:
                for half in range(2):
                    point = self.element(left, j, half, False, at_hand(self.column(j)) if at_hand else {})
                    value = b.op(Op.MUL, b.load(weights[0], self.slot(j, half)), point.value(factor))
                    b.store(weights[0], self.slot(j, half), b.select(b.holds(point.mask), value, 0))
        return weights

    def element(self, left: Index, group: Index, half: int, is_plain: bool, loaded: dict[Term, Val]) -> Point:
        b, attention, key = self.b, self.attention, left + self.column(group)
        is_whole = is_plain or index.divides(self.keys, attention.key.extent)
        point = self.points[half].at([attention.key], key, () if is_whole else (attention.key.extent - 1 - key,))
        for term, value in loaded.items():
            point.give(term, value)
        for term, array in self.scores.items():
            point.give(term, b.load(array, self.slot(group, half)))
        for test, outcome in attention.visibility.outcomes.items() if is_plain else ():
            point.give(test, b.const(outcome, test.dtype))
        return point

    def exp(self, x: Val) -> Val:
        """Of a difference of logits."""
        b, scale = self.b, self.attention.scale
        return (
            b.op(Op.FAST_EXP2, b.op(Op.MUL, x, scale * LOG2_E))
            if self.is_rough
            else b.op(Op.EXP, b.op(Op.MUL, x, scale))
        )

    def soften(self, logits: ir.Array) -> None:
        """Turn logits into weights relative to the peak so far, and move what has been summed to that peak."""
        b, old = self.b, [self.b.read(x) for x in self.peaks]
        with b.loop("j", self.keys // 8, unrolled=True) as j:
            for half, peak in enumerate(self.peaks):
                pair = compute(b, Op.MAX, b.load(logits, self.slot(j, half)), float32)
                b.assign(peak, compute(b, Op.MAX, (b.read(peak), pair), float32))
        new = self.across_row(Op.MAX, [b.read(x) for x in self.peaks])
        shifts = [b.select(b.op(Op.EQ, x, -math.inf), 0, x) for x in new]  # a row may have seen nothing yet
        fades = [self.exp(x - shift) for x, shift in zip(old, shifts, strict=True)]
        for half in range(2):
            b.assign(self.peaks[half], new[half])
            b.assign(self.totals[half], b.read(self.totals[half]) * fades[half])
        with b.loop("j", self.keys // 8, unrolled=True) as j:
            for half, total in enumerate(self.totals):
                pair = self.exp(b.op(Op.SUB, b.load(logits, self.slot(j, half)), shifts[half]))
                b.store(logits, self.slot(j, half), pair)
                b.assign(total, b.read(total) + (pair[0] + pair[1]))
        with b.loop("j", self.attention.width // 8, unrolled=True) as j:
            for half, fade in enumerate(fades):
                b.store(self.sums[0], self.slot(j, half), b.op(Op.MUL, b.load(self.sums[0], self.slot(j, half)), fade))

    def finish(self) -> None:
        b, attention, stores = self.b, self.attention, self.attention.loop.stores
        per_row = [x for x in stores if attention.feature not in index.variables(x.offset)]
        totals = self.across_row(Op.ADD, [b.read(x) for x in self.totals])
        b.comment("epilogue")
        for half, place in enumerate(self.places):
            with b.when(b.holds((attention.row.extent - 1 - place,))):
                row = self.batch.at([attention.row], b.guarded(place, attention.row.extent))
                share = self.give_statistics(row, b.read(self.peaks[half]), totals[half]) if totals else None
                with b.loop("j", index.ceildiv(attention.feature.extent, 8), unrolled=True) as j:
                    point = row.at(
                        [attention.feature], self.column(j), (attention.feature.extent - 1 - self.column(j),)
                    )
                    for mix, sums in zip(attention.mixes, self.sums, strict=True):
                        value = b.load(sums, self.slot(j, half))
                        for term in [x for x in attention.softmax if x.attr[0] == 0] if totals else [mix]:
                            point.give(term, value if share is None else b.op(Op.MUL, value, share))
                    point.store([x for x in stores if x not in per_row])
                with b.when(b.holds((-(self.thread % 4),)) if per_row else None):
                    row.store(per_row)

    def give_statistics(self, row: Point, peak: Val, total: Val) -> Val:
        """It returns what normalizes the row's sums."""
        b, softmax = self.b, self.attention.softmax
        if softmax[0].attr[1]:
            is_blind = b.op(Op.EQ, peak, -math.inf)
            peak, total = b.select(is_blind, 0, peak), b.select(is_blind, 1, total)
        for term in (x for x in softmax if x.attr[0]):
            row.give(term, peak * self.attention.scale if term.attr[0] == 1 else b.op(Op.LOG, total))
        return b.op(Op.DIV, 1, total)
