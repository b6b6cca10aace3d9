"""What a GPU's templates of attention share: everything between the product that scores and the one that sums.

Scores and sums lie in registers as `warps.py` describes, so a thread has parts of two rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from lazygrad.codegen import ir
from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.attention import LOG2_E, MODERATE, Attention, Weights
from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.teams import Team, across_team
from lazygrad.codegen.gpu.tiles import zeros
from lazygrad.codegen.gpu.warps import unpacked
from lazygrad.graph import index
from lazygrad.graph.dtypes import float32, int32
from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.graph.target import MMA_WARP
from lazygrad.schedule import terms
from lazygrad.schedule.terms import Term

AtHand = Callable[[Index], list[dict[Term, Val]]]  # the loads that a template has staged, at a column of both rows


def _nothing(column: Index) -> list[dict[Term, Val]]:
    return [{}, {}]


class Folded(NamedTuple):
    """A cheaper form of the weights, and the test that a tile may take it."""

    weights: Weights
    holds: ir.Reg


class Rows:
    """The two rows that a thread has a part of. `top` is the first of its warp's 16."""

    def __init__(self, attention: Attention, batch: ElementEmitter, top: Index, thread: Index, keys: int) -> None:
        self.attention, self.batch, self.thread, self.keys = attention, batch, thread, keys
        self.b = b = batch.writer
        self.top = top
        self.places = [top + thread % MMA_WARP // 4 + half * 8 for half in range(2)]
        start = attention.start(batch)
        self.points = [start.at([attention.row], b.clamped(x, attention.row.extent)) for x in self.places]
        self.scores = {term: b.array("scores", float32, "private", keys // 2) for term in attention.scores}
        self.sums = [zeros(b, float32, attention.width // 2) for _ in attention.mixes]
        # What is stored for each score in half precision waits in registers, to leave 16 bytes at a time.
        in_runs = attention.is_rough(b) and keys % 32 == 0 and index.divides(8, attention.key.extent)
        kept = [
            x for x in attention.per_score if in_runs and x.value.op is Op.CAST and x.value.dtype is attention.dtype
        ]
        self.kept = {x: b.array("kept", int32, "private", keys // 4) for x in kept}
        halves = range(2 if attention.softmax else 0)
        self.peaks = [b.variable("peak", b.const(-math.inf, float32)) for _ in halves]
        self.totals = [b.variable("total", b.const(0, float32)) for _ in halves]
        self.fades = [b.variable("fade", b.const(0, float32)) for _ in halves]

    def column(self, group: Index) -> Index:
        """Of the thread's pair in a group of 8."""
        return group * 8 + self.thread % 4 * 2 + self.b.lane(2)

    def slot(self, group: Index, half: int) -> Index:
        return group * 4 + half * 2 + self.b.lane(2)

    def across_row(self, op: Op, values: Sequence[Val]) -> list[Val]:
        return across_team(self.b, Team(4, self.b.launch_size[1]), self.thread, [(op, x) for x in values])

    def weigh(self, left: Index, is_plain: terms.Conditions, at_hand: AtHand = _nothing) -> list[ir.Array]:
        """The weights of the scores' tile. Where `is_plain` holds, no mask applies. A softmax's sums must `fade`."""
        b, attention = self.b, self.attention
        weights = [b.array("weights", float32, "private", self.keys // 2) for _ in attention.weights]
        for group, half, pairs in self.each_weight(left, is_plain, at_hand, None):
            for array, pair in zip(weights, pairs, strict=True):
                b.store(array, self.slot(group, half), pair)
        if attention.softmax:
            self.soften(weights[0])
        for factor in attention.factor:
            with b.loop("j", self.keys // 8, unrolled=True) as j:
                for half, loaded in enumerate(at_hand(self.column(j))):
                    point = self.element(left, j, half, False, loaded)
                    value = b.op(Op.MUL, b.load(weights[0], self.slot(j, half)), point.value(factor))
                    b.store(weights[0], self.slot(j, half), b.select(b.holds(point.mask), value, 0))
        return weights

    def weigh_and_round(
        self, left: Index, is_plain: terms.Conditions, at_hand: AtHand, folded: Folded | None
    ) -> list[ir.Array]:
        """A gradient's weights as operands for tensor cores. To round each at once halves their registers."""
        fragments = [self.b.array("fragments", int32, "private", self.keys // 4) for _ in self.attention.weights]
        for group, half, pairs in self.each_weight(left, is_plain, at_hand, folded):
            for array, pair in zip(fragments, pairs, strict=True):
                self.b.store(array, group * 2 + half, self.rounded(pair))
        return fragments

    def each_weight(
        self, left: Index, is_plain: terms.Conditions, at_hand: AtHand, folded: Folded | None
    ) -> Iterator[tuple[Index, int, list[Val]]]:
        """Write the work on each pair of scores, and yield its group, its row, and its pair of each weight."""
        b, attention = self.b, self.attention
        for is_usual in b.branches(folded.holds if folded else None):
            mixed, stored = folded.weights if folded and is_usual else attention.exact
            for plain in b.branches(b.holds(is_plain)) if is_usual else [False]:
                with b.loop("j", self.keys // 8, unrolled=True) as j:
                    for half, loaded in enumerate(at_hand(self.column(j))):
                        point = self.element(left, j, half, plain, loaded)
                        yield j, half, [b.select(b.holds(point.mask), point.value(x), attention.nothing) for x in mixed]
                        self.store_scores(point, stored, j, half)
        self.store_kept(left)

    def store_scores(self, point: ElementEmitter, stored: list[Term], group: Index, half: int) -> None:
        b = self.b
        for store, term in zip(self.attention.per_score, stored, strict=True):
            if store in self.kept:
                b.store(self.kept[store], group * 2 + half, self.rounded(point.value(term.args[0])))
                continue
            value = point.value(term)
            with b.when(b.holds((self.attention.row.extent - 1 - self.places[half],))):
                point.write(store, value)

    def store_kept(self, left: Index) -> None:
        b, row, key = self.b, self.attention.row, self.attention.key
        for (store, words), first, half in product(self.kept.items(), range(0, self.keys // 8, 4), range(2)):
            run = self.run([b.load(words, (first + n) * 2 + half) for n in range(4)])
            start = left + (first + self.thread % 4) * 8
            with b.when(b.holds((row.extent - 1 - self.places[half], key.extent - 1 - start))):
                self.points[half].at([key], b.guarded(start // 8, key.extent // 8) * 8 + b.lane(8)).write(store, run)

    def element(self, left: Index, group: Index, half: int, is_plain: bool, loaded: dict[Term, Val]) -> ElementEmitter:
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

    def soften(self, logits: ir.Array) -> None:
        """Turn logits into weights relative to the peak so far."""
        b, old = self.b, [self.b.read(x) for x in self.peaks]
        with b.loop("j", self.keys // 8, unrolled=True) as j:
            for half, peak in enumerate(self.peaks):
                pair = compute(b, Op.MAX, b.load(logits, self.slot(j, half)), float32)
                b.assign(peak, compute(b, Op.MAX, (b.read(peak), pair), float32))
        new = self.across_row(Op.MAX, [b.read(x) for x in self.peaks])
        shifts = [b.select(b.op(Op.EQ, x, -math.inf), 0, x) for x in new]  # a row may have seen nothing yet
        offsets = self.offsets(logits, shifts) if self.attention.is_rough(b) else None
        for half in range(2):
            fade = self.attention.exp(b, old[half] - shifts[half])
            b.assign(self.fades[half], fade)
            b.assign(self.peaks[half], new[half])
            b.assign(self.totals[half], b.read(self.totals[half]) * fade)
        with b.loop("j", self.keys // 8, unrolled=True) as j:
            for half, total in enumerate(self.totals):
                pair = b.load(logits, self.slot(j, half))
                if offsets:
                    pair = b.op(Op.FAST_EXP2, b.op(Op.FMA, pair, self.attention.scale.factor * LOG2_E, offsets[half]))
                else:
                    pair = self.attention.exp(b, b.op(Op.SUB, pair, shifts[half]))
                b.store(logits, self.slot(j, half), pair)
                b.assign(total, b.read(total) + (pair[0] + pair[1]))

    def offsets(self, logits: ir.Array, shifts: list[Val]) -> list[Val]:
        """What an FMA adds to each row's scaled logits. A large shift must cancel exactly, so it is subtracted here."""
        b = self.b
        scaled = [x * (-self.attention.scale.factor * LOG2_E) for x in shifts]
        is_large = (b.op(Op.ABS, scaled[0]) > MODERATE) | (b.op(Op.ABS, scaled[1]) > MODERATE)
        with b.when(is_large), b.loop("j", self.keys // 8, unrolled=True) as j:
            for half, shift in enumerate(shifts):
                b.store(logits, self.slot(j, half), b.op(Op.SUB, b.load(logits, self.slot(j, half)), shift))
        return [b.select(is_large, 0, x) for x in scaled]

    def fade(self) -> None:
        """Move what has been summed to the latest peak."""
        b, fades = self.b, [self.b.read(x) for x in self.fades]
        if not fades:
            return
        with b.loop("j", self.attention.width // 8, unrolled=True) as j:
            for half, fade in enumerate(fades):
                b.store(self.sums[0], self.slot(j, half), b.op(Op.MUL, b.load(self.sums[0], self.slot(j, half)), fade))

    def each_finished(self) -> Iterator[tuple[int, ElementEmitter, Val | None]]:
        """Yield each row, or the last if it is past the end, and the factor of its sums. Then store its statistics."""
        b, attention = self.b, self.attention
        totals = self.across_row(Op.ADD, [b.read(x) for x in self.totals])
        b.comment("epilogue")
        for half, place in enumerate(self.places):
            row = self.batch.at([attention.row], b.clamped(place, attention.row.extent))
            yield half, row, attention.give_statistics(row, b.read(self.peaks[half]), totals[half]) if totals else None
            with b.when(b.holds((attention.row.extent - 1 - place, -(self.thread % 4))) if attention.per_row else None):
                row.store(attention.per_row)

    def finish(self) -> None:
        b, attention, features = self.b, self.attention, self.attention.feature.extent
        in_runs = attention.is_rough(b) and attention.are_results_rounded and index.divides(8, features)
        for half, row, share in self.each_finished():
            is_inside = attention.row.extent - 1 - self.places[half]
            if in_runs:
                for first in range(0, attention.width // 8, 4):
                    groups = [min(first + n, attention.width // 8 - 1) for n in range(4)]
                    runs = [self.run([self.rounded(self.pair(x, j, half, share)) for j in groups]) for x in self.sums]
                    start = (first + self.thread % 4) * 8
                    with b.when(b.holds((is_inside, features - 1 - start))):
                        column = b.guarded(start // 8, features // 8) * 8 + b.lane(8)
                        attention.finish(row.at([attention.feature], column), runs, attention.dtype)
            else:
                with b.when(b.holds((is_inside,))), b.loop("j", index.ceildiv(features, 8), unrolled=True) as j:
                    point = row.at([attention.feature], self.column(j), (features - 1 - self.column(j),))
                    attention.finish(point, [self.pair(x, j, half, share) for x in self.sums])

    def pair(self, sums: ir.Array, group: Index, half: int, share: Val | None) -> Val:
        found = self.b.load(sums, self.slot(group, half))
        return found if share is None else self.b.op(Op.MUL, found, share)

    def rounded(self, pair: Val) -> ir.Reg:
        return self.b.let(ir.PAIR, pair if isinstance(pair, Lanes) else [pair, pair], int32, attr=self.attention.dtype)

    def run(self, pairs: list[ir.Reg]) -> Val:
        """A row's four threads trade their rounded pairs of four groups, so that each can store a whole group."""
        b, words = self.b, list(pairs)
        for bit in (1, 2):
            is_upper = b.index(self.thread // bit % 2) > 0
            for low in (n for n in range(4) if not n & bit):
                x, y = words[low], words[low + bit]
                got = b.here(ir.EXCHANGE, b.select(is_upper, x, y), bit)
                words[low], words[low + bit] = b.select(is_upper, got, x), b.select(is_upper, y, got)
        return unpacked(b, Lanes(words), self.attention.dtype)
