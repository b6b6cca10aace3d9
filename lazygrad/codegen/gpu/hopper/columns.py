"""What attention's weights need of each key and is the same for all rows. Spare warps put it in shared memory.

In the keys' gradient that includes the softmax's statistics, which those warps also combine. A weight
`exp(score * scale - peak - log_total)` is then one FMA and one `exp2`.
"""

from __future__ import annotations

from lazygrad.codegen import ir
from lazygrad.codegen.attention import LOG2_E, MODERATE, Attention, Weights, unscaled
from lazygrad.codegen.builder import Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.flash import Folded
from lazygrad.codegen.gpu.hopper.pipeline import Ring
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import float32
from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.graph.target import MMA_WARP
from lazygrad.schedule import terms
from lazygrad.schedule.terms import Term

MAX_STAGED = 4


def _times(x: Term, factor: float) -> Term:
    return terms.operate(Op.MUL, (x, terms.constant(factor, float32)), float32)


def _fma(x: Term, factor: float, offset: Term) -> Term:
    return terms.operate(Op.FMA, (x, terms.constant(factor, float32), offset), float32)


class ColumnTerms:
    """The terms to stage. `folded` has the weights in a cheaper form, which holds where all `offsets` are moderate."""

    def __init__(self, attention: Attention) -> None:
        self.attention, self.offsets = attention, list[Term]()
        self.folded = self._fold()
        weights = self.folded or attention.exact
        roots = [*weights.mixed, *weights.stored, *attention.factor]
        by_key = [x for x in terms.walk(roots, attention.scores) if self._is_by_key(x)]
        outermost = [x for x in terms.walk(roots, {*attention.scores, *by_key}) if x in by_key]
        self.staged = list(dict.fromkeys([*self.offsets, *outermost]))[:MAX_STAGED]

    def nbytes(self, keys: int) -> int:
        return keys * sum(x.dtype.itemsize for x in self.staged)

    def _is_by_key(self, x: Term) -> bool:
        row, key = self.attention.row, self.attention.key
        return terms.variables([x]) & {row, key} == {key} and bool(terms.accesses([x]))

    def _fold(self) -> Weights | None:
        attention, rewriter = self.attention, terms.Rewriter({})
        mixed, stored = attention.exact
        order = terms.walk([*mixed, *stored], attention.scores)
        if attention.softmax or any(x.op is Op.RANDOM for x in order):  # beside dropout, the gain is not worth the code
            return None
        for term in (x for x in order if x.op is Op.EXP and x.dtype is float32):
            logits, shifts = term.args[0], list[Term]()
            while logits.op is Op.SUB and self._is_by_key(logits.args[1]):
                logits, shifts = logits.args[0], [*shifts, logits.args[1]]
            if shifts and not self.offsets:
                total = shifts[0]
                for shift in shifts[1:]:
                    total = terms.operate(Op.ADD, (total, shift), float32)
                self.offsets.append(_times(total, -LOG2_E))
                logits, scale = unscaled(logits)
                rewriter.copies[term] = Term.of(
                    Op.FAST_EXP2, [_fma(logits, scale.factor * LOG2_E, *self.offsets)], None, float32
                )
        if not self.offsets:
            return None
        mixed, stored = ([*map(rewriter.term, x)] for x in (mixed, stored))
        return Weights(mixed if stored else [*map(self._with_scale_inside, mixed)], stored)

    def _with_scale_inside(self, weight: Term) -> Term:
        if weight.op is Op.MUL and weight.args[1].op is Op.CONST and 2**-20 < weight.args[1].attr <= 1:
            return self._scaled(weight.args[0], weight.args[1].attr) or weight
        return weight

    def _scaled(self, x: Term, scale: float) -> Term | None:
        """`x * scale`, if a subtraction in it can become an FMA that does both."""
        zero = terms.constant(0, float32)
        if x.op is Op.SUB and self._is_by_key(x.args[1]):
            return _fma(x.args[0], scale, _times(x.args[1], -scale))
        if x.op is Op.MUL or (x.op is Op.WHERE and zero in x.args[1:]):
            for n in (-1, -2):
                if found := self._scaled(x.args[n], scale):
                    args = list(x.args)
                    args[n] = found
                    return terms.operate(x.op, args, float32)
        return None


class Columns:
    """The staged terms for each stage of the ring, whose barriers they share."""

    def __init__(self, b: Writer, wanted: ColumnTerms, ring: Ring, keys: int) -> None:
        self.b, self.wanted, self.ring, self.keys = b, wanted, ring, keys
        self.arrays = {
            x: b.array("by_key", dtypes.uint8 if x.dtype is dtypes.bool else x.dtype, "shared", ring.stages * keys)
            for x in wanted.staged
        }
        self.flags = b.array("moderate", dtypes.int32, "shared", ring.stages) if wanted.folded else None

    def fill(self, batch: ElementEmitter, turn: Index, left: Index, member: Index) -> None:
        """By one warp, so that no consumer waits for global memory."""
        b, attention, stage = self.b, self.wanted.attention, turn % self.ring.stages
        columns = [member % self.keys + n for n in range(0, self.keys, MMA_WARP)]
        start, key = attention.start(batch), attention.key
        points = [start.at([key], b.clamped(left + column, key.extent)) for column in columns]
        values = [{x: point.value(x) for x in self.arrays} for point in points]
        self.ring.wait_until_free(turn)
        for column, found in zip(columns, values, strict=True):
            for x, array in self.arrays.items():
                b.store(array, stage * self.keys + column, b.cast(found[x], array.dtype), (self.keys - 1 - member,))
        if self.flags:
            own, everyone = b.const(True, dtypes.bool), b.array("everyone", dtypes.int32, "private", 1)
            for offset in (found[x] for found in values for x in self.wanted.offsets):
                own = own & (b.op(Op.ABS, offset) < MODERATE)
            text = "{.reg .pred p; setp.ne.b32 p, %1, 0; vote.sync.all.pred p, p, -1; selp.b32 %0, 1, 0, p;}"
            b.ptx("vote", text, b.cast(own, dtypes.int32), results=b.span(everyone, 0, 1))
            b.store(self.flags, stage, b.load(everyone, 0), (-member,))
        self.ring.arrive(turn)

    def pair(self, turn: Index, columns: Index) -> dict[Term, Val]:
        """The terms' values at two neighbouring keys of the tile."""
        b, slot = self.b, turn % self.ring.stages * self.keys + columns
        return {x: b.cast(b.load(array, slot), x.dtype) for x, array in self.arrays.items()}

    def folded(self, turn: Index) -> Folded | None:
        b = self.b
        if not (self.flags and self.wanted.folded):
            return None
        return Folded(self.wanted.folded, b.here(ir.UNIFORM, b.load(self.flags, turn % self.ring.stages)) > 0)
