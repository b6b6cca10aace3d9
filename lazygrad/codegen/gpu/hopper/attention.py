"""Attention and its gradients in half precision.

A block stays on its multiprocessor and takes 128 rows at a time, 64 for each consumer. The consumers take turns:
while one has the tensor cores, to sum a tile and score the next, the other turns its scores into weights.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from lazygrad.codegen import ir
from lazygrad.codegen.attention import Attention
from lazygrad.codegen.builder import Val
from lazygrad.codegen.gpu import warps
from lazygrad.codegen.gpu.flash import Folded, Rows
from lazygrad.codegen.gpu.hopper import cross_sum, pipeline, tiles
from lazygrad.codegen.gpu.hopper.biases import Bias, bias_tiles
from lazygrad.codegen.gpu.hopper.columns import Columns, ColumnTerms
from lazygrad.codegen.gpu.hopper.cross_sum import SumApart, SumInTurns
from lazygrad.codegen.gpu.hopper.operand_ring import OperandRing, stage_bytes
from lazygrad.codegen.gpu.hopper.outbox import Outbox, result_tiles
from lazygrad.codegen.gpu.hopper.row_blocks import ROWS, Item, RowBlocks
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Index
from lazygrad.graph.target import MMA_WARP, Target
from lazygrad.schedule.loop import Loop
from lazygrad.schedule.terms import CROSS_SUM, Term
from lazygrad.schedule.tuning.operands import has_half_matrices

KEYS = (128, 64, 32, 16)  # of a tile
MAX_REGISTERS = 192  # of a thread's sums and scores
PRODUCER_REGISTERS = 24
MAX_STAGES = 4
SPARE_BYTES = 512  # of shared memory, for barriers and alignment


def applies(loop: Loop, target: Target) -> bool:
    return target.has_wgmma and has_half_matrices(loop)


def write_attention(b: Writer, loop: Loop) -> None:
    _PipelinedAttention(b, Attention(loop)).write()


class _PipelinedAttention:
    def __init__(self, b: Writer, attention: Attention) -> None:
        self.b, self.attention, self.by_key, self.bias_bytes = b, attention, ColumnTerms(attention), 0
        self.cross_term = next(iter(attention.loop.find(CROSS_SUM)), None)
        # The tile's size decides the rounding, so it must not depend on whether a mask happens to be stored.
        self.keys = cross_sum.KEYS if self.cross_term else next(filter(self.fits, KEYS), KEYS[-1])
        biases = []
        for tile in bias_tiles(attention, ROWS, self.keys):
            if self.stages(self.keys, 1, tile.nbytes) >= 2:
                biases.append(tile)
                self.bias_bytes += tile.nbytes
        is_wide = attention.width > cross_sum.PIECE
        own_stages = 2 if self.stages(self.keys, 2) >= 3 and not (self.cross_term and is_wide) else 1
        stages = min(self.stages(self.keys, own_stages), MAX_STAGES)
        self.work = RowBlocks(b, attention, self.keys)
        self.own = OperandRing(b, "rows", own_stages, attention.own, ROWS)
        self.ring = OperandRing(b, "keys", stages, attention.streamed, self.keys)
        self.cross = self.cross_term and (SumInTurns if is_wide else SumApart)(self.work, self.own, self.cross_term)
        self.biases = [Bias(b, tile, self.ring) for tile in biases]
        room = b.target.shared_bytes - SPARE_BYTES - stages * self.by_key.nbytes(self.keys)
        room -= max(x.end for x in b.arrays if x.space == "shared")
        results = {} if isinstance(self.cross, SumInTurns) else result_tiles(attention, room)
        self.outbox = Outbox(b, attention, results) if results else None
        self.columns = Columns(b, self.by_key, self.ring, self.keys)
        # Whether a tile's sum and the next one's scores run together. That takes registers, and holds a stage longer.
        # In the gradients, ptxas may answer it by making every product wait.
        has_room = attention.registers(self.keys) + self.keys // 4 <= MAX_REGISTERS and (not biases or stages > 2)
        self.overlaps = has_room and bool(attention.softmax)

    def stages(self, keys: int, own_stages: int, more_bytes: int = 0) -> int:
        each = stage_bytes(self.attention.streamed, keys) + self.by_key.nbytes(keys)
        free = self.b.target.shared_bytes - SPARE_BYTES - own_stages * stage_bytes(self.attention.own, ROWS)
        free -= cross_sum.SHARED_BYTES if self.cross_term else 0
        return free // (each + self.bias_bytes + more_bytes)

    def fits(self, keys: int) -> bool:
        is_needed = keys < 2 * index.high(self.attention.key.extent)
        registers = self.attention.registers(keys) + 8 * len(self.by_key.staged) * (keys > 64)
        return is_needed and registers <= MAX_REGISTERS and self.stages(keys, 1) >= 2

    def write(self) -> None:
        b, others = self.b, []
        if isinstance(self.cross, SumApart):
            others.append(pipeline.Role(1, self.cross.REGISTERS, self.cross.run))
            self.cross.traded.open(fillers=8, readers=4)
        _, thread = b.launch(self.work.blocks, pipeline.THREADS + pipeline.GROUP * len(others))
        self.own.open(fillers=1, readers=8 + 4 * len(others))
        self.ring.open(fillers=1 + MMA_WARP * bool(self.by_key.staged), readers=8)
        pipeline.specialize(b, thread, PRODUCER_REGISTERS, self.produce, self.consume, others)

    def produce(self, thread: Index) -> None:
        b, work = self.b, self.work
        with b.when(b.holds((-thread,))):
            for item in work.each_item():
                for step in work.each_step(item):
                    left = work.left(item, step)
                    self.ring.fill(item.turn + step, item.batch, left, self.bias_bytes)
                    for bias in self.biases:
                        bias.fill(item.turn + step, item.batch, item.top, left)
                    with b.when(b.holds((-step,))):  # second, since its stage is the last to become free
                        self.own.fill(item.number, item.batch, item.top)
        if not self.by_key.staged:
            return
        # The other warps take tiles in turn. With more of them than stages, one could mistake a barrier's phase.
        crew, warp = min(self.ring.stages, 3), b.name(b.here(ir.UNIFORM, b.index(thread // MMA_WARP)), 4) - 1
        with b.when(b.holds((warp, crew - 1 - warp))):
            for item in work.each_item():
                for step in work.each_step(item):
                    turn = item.turn + step
                    with b.when(b.holds((turn % crew - warp, warp - turn % crew))):
                        self.columns.fill(item.batch, turn, work.left(item, step), thread % MMA_WARP)

    def consume(self, consumer: Index, thread: Index) -> None:
        b = self.b
        pipeline.pass_turn(b, consumer, [consumer - 1])
        for item in self.work.each_item():
            top = item.top + consumer * 64 + thread // MMA_WARP * 16
            rows = Rows(self.attention, item.batch, top, thread, self.keys)
            self.own.wait_until_full(item.number)
            if isinstance(self.cross, SumInTurns):
                self.sum_in_turns(self.cross, item, rows, consumer)
            elif self.overlaps:
                self.score_ahead(item, rows, consumer)
            else:
                self.sum_in_order(item, rows, consumer)
        pipeline.wait_for_turn(b, consumer, [-consumer])
        if isinstance(self.cross, SumInTurns):
            self.cross.finish()
        if self.outbox:
            self.outbox.finish()

    def score_ahead(self, item: Item, rows: Rows, consumer: Index) -> None:
        """A tile's scores go before the sum of the tile before, which then runs beside their softmax."""
        b, member, dtype = self.b, rows.thread % MMA_WARP, self.attention.dtype
        pipeline.wait_for_turn(b, consumer)
        self.ring.wait_until_full(item.turn)
        self.score(item, rows, 0, consumer)
        pipeline.pass_turn(b, consumer)
        tiles.wait(b, *rows.scores.values())
        self.release_own(item, 0, member)
        fragments = warps.as_operand(b, self.weigh(item, 0, consumer, rows, rows.weigh)[0], dtype, self.keys // 2)
        for step in self.work.each_step(item, skipped=1):
            turn = item.turn + step
            tiles.pin(b, fragments, *rows.sums)
            self.ring.wait_until_full(turn)
            pipeline.wait_for_turn(b, consumer)
            self.score(item, rows, step, consumer)
            self.mix(rows, [fragments], turn - 1)
            pipeline.pass_turn(b, consumer)
            tiles.wait(b, *rows.scores.values(), pending=1)
            self.release_own(item, step, member)
            (weights,) = self.weigh(item, step, consumer, rows, rows.weigh)
            tiles.pin(b, weights)
            tiles.wait(b, *rows.sums, fragments)
            self.ring.release(turn - 1, member)
            rows.fade()
            with b.loop("i", fragments.length, unrolled=True) as i:
                b.store(fragments, i, b.let(ir.PAIR, warps.registers(b, weights, i * 2, 2), dtypes.int32, attr=dtype))
        tiles.pin(b, fragments, *rows.sums)
        self.mix(rows, [fragments], item.turn + item.steps - 1)
        tiles.wait(b, *rows.sums)
        self.ring.release(item.turn + item.steps - 1, member)
        self.finish(rows, consumer)

    def sum_in_order(self, item: Item, rows: Rows, consumer: Index) -> None:
        """A turn at the tensor cores has a tile's sum and the next tile's scores."""
        b, member = self.b, rows.thread % MMA_WARP
        apart = self.cross if isinstance(self.cross, SumApart) else None
        pipeline.wait_for_turn(b, consumer)
        for step in self.work.each_step(item):
            turn = item.turn + step
            self.ring.wait_until_full(turn)
            self.score(item, rows, step, consumer)
            pipeline.pass_turn(b, consumer)
            if apart:
                apart.traded.wait_until_free(turn)
            folded = self.columns.folded(turn)
            tiles.wait(b, *rows.scores.values())
            self.release_own(item, step, member)
            fragments = self.fragments(item, rows, step, consumer, folded)
            if apart:
                apart.publish(rows, fragments, turn, consumer)
            else:  # This wait is over at once. It keeps ptxas from asking for the turn before the weights are made.
                self.ring.wait_until_full(turn)
            pipeline.wait_for_turn(b, consumer)
            self.mix(rows, fragments, turn)
            if apart:
                apart.announce(turn, member)
            tiles.wait(b, *rows.sums)
            self.ring.release(turn, member)
        pipeline.pass_turn(b, consumer)
        tiles.wait(b, *rows.sums)
        self.finish(rows, consumer)

    def sum_in_turns(self, cross: SumInTurns, item: Item, rows: Rows, consumer: Index) -> None:
        """A turn lasts only until its piece of the cross sum is made, so the other consumer can fill any gap."""
        b = self.b
        for step in self.work.each_step(item):
            turn = item.turn + step
            self.ring.wait_until_full(turn)
            self.score(item, rows, step, consumer)
            folded = self.columns.folded(turn)
            cross.wait_for_own_warps(consumer)
            tiles.wait(b, *rows.scores.values())
            fragments = self.fragments(item, rows, step, consumer, folded)
            cross.publish(rows, fragments, turn, consumer)
            cross.show()
            pipeline.wait_for_turn(b, consumer)
            cross.start(item, step, consumer)
            self.mix(rows, fragments, turn)
            tiles.wait(b, cross.sums, pending=1)
            pipeline.pass_turn(b, consumer)
            cross.send(item, step, consumer, rows.thread)
            tiles.wait(b, *rows.sums)
            self.ring.release(turn, rows.thread % MMA_WARP)
        tiles.wait(b, *rows.sums)
        cross.end_item(item, rows, consumer)

    def finish(self, rows: Rows, consumer: Index) -> None:
        if self.outbox:
            return self.outbox.send(rows, consumer * 4 + rows.thread // MMA_WARP)
        return rows.finish()

    def release_own(self, item: Item, step: Index, member: Index) -> None:
        with self.b.when(self.b.holds((step + 1 - item.steps,))):
            self.own.release(item.number, member)

    def score(self, item: Item, rows: Rows, step: Index, consumer: Index) -> None:
        b = self.b
        tiles.begin(b)
        for term, scores in rows.scores.items():
            own, other = self.attention.scores[term]
            for k in range(0, self.own.tiles[own].depth, 16):
                left = self.own.descriptor(item.number, own, consumer * 64, k, False)
                right = self.ring.descriptor(item.turn + step, other, 0, k, False)
                total = b.span(scores, 0, self.keys // 2)
                tiles.multiply(b, own.term.dtype, total, [left], right, (False, False), keep=min(k, 1))
        tiles.commit(b)

    def weigh(
        self, item: Item, step: Index, consumer: Index, rows: Rows, how: Callable[..., list[ir.Array]]
    ) -> list[ir.Array]:
        """Call one of the rows' methods for weights, with the masks and loads of that step."""
        turn, left = item.turn + step, self.work.left(item, step)

        def at_hand(column: Index) -> list[dict[Term, Val]]:
            by_key = self.columns.pair(turn, column)
            pairs = {x.term: x.pairs(turn, rows.top - item.top, column, rows.thread) for x in self.biases}
            return [by_key | {term: both[half] for term, both in pairs.items()} for half in range(2)]

        is_plain = self.attention.visibility.sees_all(item.batch, item.top + consumer * 64, 64, left, self.keys)
        weights = how(left, is_plain, at_hand)
        if self.by_key.staged or self.biases:  # one thread will release the stage for its whole warp
            self.b.barrier("warp")
        return weights

    def fragments(self, item: Item, rows: Rows, step: Index, consumer: Index, folded: Folded | None) -> list[ir.Array]:
        """The rounded weights, with the sums made ready for them."""
        b = self.b
        if not self.attention.softmax:
            found = self.weigh(item, step, consumer, rows, partial(rows.weigh_and_round, folded=folded))
            tiles.pin(b, *found)
            return found
        (weights,) = self.weigh(item, step, consumer, rows, rows.weigh)
        rows.fade()
        fragments = warps.as_operand(b, weights, self.attention.dtype, self.keys // 2)
        tiles.pin(b, fragments, *rows.sums)
        return [fragments]

    def mix(self, rows: Rows, fragments: list[ir.Array], turn: Index) -> None:
        b, attention = self.b, self.attention
        tiles.begin(b)
        for sums, weights, values in zip(rows.sums, fragments, attention.values, strict=True):
            for k in range(self.keys // 16):
                right = self.ring.descriptor(turn, values, k * 16, 0, True)
                total = b.span(sums, 0, attention.width // 2)
                tiles.multiply(b, attention.dtype, total, warps.registers(b, weights, k * 4, 4), right, (True,))
        tiles.commit(b)
