"""An attention loop taken apart for its templates.

They give a task or a block some rows, and go through the keys a tile at a time: score, weigh, and add the weighted
values. The forward pass keeps a running softmax. Each gradient is the same loop with other weights, and for those
of the keys and values the rows are the keys.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from lazygrad.codegen import ir
from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.builder import Builder, Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.visibility import Visibility
from lazygrad.graph import index
from lazygrad.graph.dtypes import DType, float32
from lazygrad.graph.index import round_up
from lazygrad.graph.ops import Op
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Loop, Store, count
from lazygrad.schedule.terms import Term
from lazygrad.schedule.tuning.operands import score_operands, value_operand

LOG2_E = math.log2(math.e)
MODERATE = 256  # an exponent's offset below this may be rounded: the error is far below that of half precision


class Weights(NamedTuple):
    """What is computed from each score."""

    mixed: list[Term]  # for each product that sums
    stored: list[Term]


class Scale(NamedTuple):
    """A multiplication or a division by a positive number."""

    op: Op = Op.MUL
    number: float = 1.0

    @property
    def factor(self) -> float:
        return self.number if self.op is Op.MUL else 1 / self.number


def _unrounded(weight: Term) -> Term:
    """A weight in float32, before its cast to half precision. Templates round the weights themselves."""
    return weight.args[0] if weight.op is Op.CAST and weight.args[0].dtype is float32 else terms.cast(weight, float32)


def unscaled(logits: Term) -> tuple[Term, Scale]:
    """The logits without a last positive scale, and that scale, which the softmax applies at no cost."""
    if logits.op in (Op.MUL, Op.DIV) and logits.args[1].op is Op.CONST and 2**-20 < logits.args[1].attr < 2**20:
        return logits.args[0], Scale(Op(logits.op), logits.args[1].attr)
    if logits.op is Op.WHERE and (hidden := terms.constant(-math.inf, float32)) in logits.args[1:]:
        test, *branches = logits.args
        inner, scale = unscaled(branches[1] if branches[0] is hidden else branches[0])
        return terms.select(test, *(x if x is hidden else inner for x in branches)), scale
    return logits, Scale()


def _is_exact_scaling(x: Term) -> bool:
    """Whether it divides by a power of two, so that an FMA in its place rounds alike."""
    return x.op is Op.MUL and x.args[1].op is Op.CONST and x.args[1].attr < 1 and math.frexp(x.args[1].attr)[0] == 0.5


class _WeightEmitter(ElementEmitter):
    """Evaluates weights with the fast exponential. One that is tiny beside its row's largest may as well be zero."""

    def _evaluate(self, term: Term) -> Val:
        if term.dtype is float32 and term.op is Op.EXP:
            b = self.writer
            return compute(b, Op.FAST_EXP2, [b.op(Op.MUL, self.found[term.args[0]], LOG2_E)], float32)
        return super()._evaluate(term)


class _RoughWeightEmitter(_WeightEmitter):
    """Also approximates tanh and division, for weights that are about to be rounded to half precision."""

    def _evaluate(self, term: Term) -> Val:
        b = self.writer
        if term.dtype is float32 and term.op is Op.ADD and _is_exact_scaling(term.args[0]):
            return b.op(Op.FMA, *map(self.value, (*term.args[0].args, term.args[1])))
        if term.dtype is float32 and term.op is Op.TANH:
            return b.op(ir.FAST_TANH, self.found[term.args[0]])
        if term.dtype is float32 and term.op is Op.DIV:  # the divisor seldom differs between scores
            return b.op(Op.MUL, self.found[term.args[0]], b.op(Op.DIV, 1, self.found[term.args[1]]))
        return super()._evaluate(term)


class Attention:
    """The parts of an attention loop. `own` operands go with the rows, and `streamed` ones with the keys."""

    def __init__(self, loop: Loop) -> None:
        (self.row,), (self.feature,), (self.key,) = loop.roles.rows, loop.roles.columns, loop.inner
        self.loop, self.batches, self.softmax = loop, count(loop.roles.batch), loop.find(Op.ATTENTION)
        self.mixes = self.softmax[:1] or loop.find(Op.CONTRACT)
        self.scores = {term: score_operands(loop, term) for term in loop.find(Op.SCORES)}
        self.values = [value_operand(loop, mix) for mix in self.mixes]
        self.own = list(dict.fromkeys(own for own, _ in self.scores.values()))
        self.streamed = list(dict.fromkeys([*(other for _, other in self.scores.values()), *self.values]))
        self.dtype, self.width = self.values[0].term.dtype, round_up(index.high(self.feature.extent), 16)
        self.weights, self.scale = [_unrounded(mix.args[0]) for mix in self.mixes], Scale()
        self.factor = self.softmax[0].args[2:] if self.softmax else ()
        if self.softmax:
            self.weights[0], self.scale = unscaled(self.weights[0])
        self.per_score = loop.score_stores
        self.stores = [x for x in loop.stores if x.value.op != terms.CROSS_SUM and x not in self.per_score]
        self.exact = Weights(self.weights, [x.value for x in self.per_score])
        self.nothing = -math.inf if self.softmax else 0.0
        # No tile can be skipped if each score has something to store.
        self.visibility = Visibility([] if self.per_score else self.weights, self.nothing, self.row, self.key)

    @property
    def weight_loads(self) -> list[Term]:
        """What the weights read beside the scores' operands."""
        return [x for x in terms.walk([*self.weights, *self.factor], self.scores) if x.op == terms.LOAD]

    def registers(self, keys: int) -> int:
        """How many registers a thread needs for its sums and its scores."""
        return (len(self.mixes) * self.width + len(self.scores) * keys) // 2

    def start(self, batch: ElementEmitter) -> ElementEmitter:
        """The emitter that evaluates the weights of one batch item."""
        return (_RoughWeightEmitter if self.is_rough(batch.writer) else _WeightEmitter)(batch.writer, batch.values)

    def is_rough(self, b: Builder) -> bool:
        """Whether the weights are rounded to half precision."""
        return self.dtype.is_half and b.target.has_mma

    def exp(self, b: Builder, x: Val) -> Val:
        """The exponential of a difference of logits, with their scale applied."""
        return compute(b, Op.FAST_EXP2, [b.op(Op.MUL, x, self.scale.factor * LOG2_E)], float32)

    @property
    def per_row(self) -> list[Store]:
        return [x for x in self.stores if self.feature not in index.variables(x.offset)]

    def give_statistics(self, row: ElementEmitter, peak: Val, total: Val) -> Val:
        """Give the row its peak and the log of its total. It returns the factor that normalizes the row's sums."""
        b = row.writer
        if self.softmax[0].attr[1]:
            is_blind = b.op(Op.EQ, total, 0)
            peak, total = b.select(is_blind, 0, peak), b.select(is_blind, 1, total)
        for term in (x for x in self.softmax if x.attr[0]):
            row.give(term, self._scaled(b, peak) if term.attr[0] == 1 else compute(b, Op.LOG, [total], float32))
        return b.op(Op.DIV, 1, total)

    def _scaled(self, b: Builder, peak: Val) -> Val:
        """The peak with the very bits that the gradient's logits have.

        Where a large number masks a whole row, a difference in its last bit would make every weight 0 or infinite.
        """
        if self.scale.op is Op.MUL or self.is_rough(b):
            return peak * self.scale.factor
        return compute(b, Op.DIV, [peak, b.const(self.scale.number, float32)], float32)

    @property
    def results(self) -> list[Term]:
        return [x for x in self.softmax if x.attr[0] == 0] if self.softmax else self.mixes

    @property
    def are_results_rounded(self) -> bool:
        """Whether the fused work reads the results only after their cast to the operands' type."""
        rounded = {terms.cast(x, self.dtype) for x in self.results}
        return self.dtype.is_half and set(self.results).isdisjoint(terms.walk([x.value for x in self.stores], rounded))

    def finish(self, point: ElementEmitter, sums: list[Val], dtype: DType = float32) -> None:
        """Do the fused work on these elements of each result, which have been cast to `dtype`, and store."""
        for term, value in zip(self.results, sums, strict=False):
            point.give(terms.cast(term, dtype), value)
        point.store([x for x in self.stores if x not in self.per_row])
