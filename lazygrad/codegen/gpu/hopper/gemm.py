"""A matrix product or a convolution, in half precision or TF32.

A block stays on its multiprocessor and takes tile after tile. The producer feeds a ring of stages, through the copy
engine where an operand is a plain matrix. The consumers share each tile's rows, or take whole tiles in turn. They do
the epilogue themselves, or hand the tile over to other warps.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from lazygrad.codegen import ir
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.hopper import pipeline, tiles
from lazygrad.codegen.gpu.hopper.epilogue import WARP_BYTES, Epilogue
from lazygrad.codegen.gpu.hopper.handover import Handover
from lazygrad.codegen.gpu.hopper.pipeline import GROUP, Ring, Role
from lazygrad.codegen.gpu.hopper.row_sums import RowSums
from lazygrad.codegen.gpu.hopper.tiles import Tile
from lazygrad.codegen.product import Product
from lazygrad.codegen.product import Tile as ResultTile
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Index, ceildiv
from lazygrad.graph.target import MMA_WARP
from lazygrad.schedule.tuning.tiling import Tiling

MAX_STAGES = 8
BAND = 16  # rows of tiles that run together, and so share their operands in L2
RESIDENT_BYTES = 10 << 20  # of an operand that stays in L2 while the other and the result pass through
EPILOGUE_REGISTERS = 168


def write_gemm(b: Writer, product: Product, tiling: Tiling) -> None:
    (_GroupedGemm if product.is_grouped else _Gemm)(b, product, tiling).write()


class _Turns(NamedTuple):
    """A tile's turns in the ring."""

    before: Index  # that earlier tiles took
    steps: Index
    first_step: Index  # along the summed axis


class _Gemm:
    def __init__(self, b: Writer, product: Product, t: Tiling) -> None:
        self.b, self.product, self.tiling, self.steps = b, product, t, product.steps(t.depth)
        self.tiles = Tile(product.a, t.rows, t.depth), Tile(product.b, t.columns, t.depth)
        self.gathers = not (product.a.matrix and product.b.matrix)
        self.copied_bytes = sum(tile.nbytes for tile in self.tiles if tile.operand.matrix)
        b.cluster = 1 + t.paired
        batches, down, across = product.grid(t.rows, t.columns)
        down = ceildiv(down, b.cluster) * b.cluster  # a pair's second tile may lie below the result
        band = next(n for n in range(self.widest_band(), 0, -b.cluster) if index.divides(n, down))
        self.grid = batches, down // band, across, band
        self.blocks = b.target.cores // b.cluster * b.cluster
        self.block, self.thread = b.launch(index.minimum(index.product(self.grid), self.blocks), t.threads)
        self.most_rounds = ceildiv(index.product(self.grid), self.blocks)
        self.rounds = ceildiv(index.product(self.grid) - self.block, self.blocks)
        stage_bytes = sum(tile.nbytes for tile in self.tiles)
        self.handover = Handover(b, product, t) if t.hands_over else None
        for_results = self.handover.nbytes if self.handover else 4 * t.consumers * WARP_BYTES
        stages = min((b.target.shared_bytes - index.round_up(for_results, 1024) - 1024) // stage_bytes, MAX_STAGES)
        self.ring = Ring(b, "ring", stages, stage_bytes)

    def widest_band(self) -> int:
        """If the second operand stays in L2, pairs go along whole rows, which suits the first and the result.

        Single blocks would lose more, since neighbours should load the same tile of the second operand.
        """
        _, _, n, k = self.product.sizes
        nbytes = n * k // self.product.loop.parts * self.product.b.term.dtype.itemsize
        return 2 if self.tiling.paired and nbytes <= RESIDENT_BYTES else BAND

    def write(self) -> None:
        fillers = GROUP * self.gathers + (self.copied_bytes > 0)
        readers = self.tiling.owners[0] + self.tiles[0].boxes * len(self.product.row_sums)
        self.ring.open(fillers, readers * self.b.cluster)
        registers = 88 if self.gathers or self.product.is_grouped else 40
        others = [Role(1, EPILOGUE_REGISTERS, self.finish)] * self.tiling.has_epilogue_group
        if self.handover:
            self.handover.open()
            registers = registers if others else EPILOGUE_REGISTERS
        pipeline.specialize(self.b, self.thread, registers, self.produce, self.consume, others)

    def place(self, done: Index) -> ResultTile:
        """The batch, the top and the left of the tile that follows so many of this block's."""
        b = self.b
        tile = b.name(b.index(done * self.blocks + self.block), index.product(self.grid))
        batch, band, across, row = (
            b.name(b.index(x), extent) for x, extent in zip(index.unflatten(tile, self.grid), self.grid, strict=True)
        )
        top = b.name(b.index(band * self.grid[3] + row), self.grid[1] * self.grid[3]) * self.tiling.rows
        return ResultTile(ElementEmitter(b).at(self.product.batch, batch), top, across * self.tiling.columns)

    def start_counting(self) -> None:
        """It comes before a warpgroup's loop over its tiles."""

    def turns(self, batch: ElementEmitter, done: Index) -> _Turns:
        return _Turns(done * self.steps, self.steps, self.product.first_step(batch, self.tiling.depth))

    def produce(self, thread: Index) -> None:
        b, ring, depth = self.b, self.ring, self.tiling.depth
        with b.when(None if self.gathers else b.holds((-thread,))):
            self.start_counting()
            with b.loop("round", self.most_rounds, self.rounds) as done:
                batch, top, left = self.place(done)
                turns = self.turns(batch, done)
                with b.loop("step", self.steps, turns.steps, rolled=True) as step:
                    self.fill(batch, turns.before + step, (top, left), (turns.first_step + step) * depth, thread)
            if b.cluster > 1:  # the other block still has to reach this one's barriers
                with b.loop("stage", ring.stages) as stage:
                    ring.wait_until_free(self.rounds * self.steps + stage)
            if self.gathers:
                b.ptx("wait_for_copies", "cp.async.wait_all;")
        if self.product.row_sums:
            threads = MMA_WARP * self.tiles[0].boxes
            with b.when(b.holds((thread - MMA_WARP, threads + MMA_WARP - 1 - thread))):
                self.sum_rows(b.guarded(thread - MMA_WARP, threads))
        if self.handover and not self.tiling.has_epilogue_group:
            with b.when(b.holds((thread - MMA_WARP,))):
                self.finish(b.guarded(thread - MMA_WARP, GROUP - MMA_WARP))

    def finish(self, thread: Index) -> None:
        assert self.handover
        self.handover.take(self.place, self.most_rounds, self.rounds, thread)

    def sum_rows(self, thread: Index) -> None:
        b = self.b
        with b.loop("round", self.most_rounds, self.rounds) as done:
            batch, top, left = self.place(done)
            across, tiles = left // self.tiling.columns, index.high(self.grid[2])
            sums = RowSums(self.product, self.tiles[0], batch, thread, across, tiles)
            with b.loop("step", self.steps) as step:
                sums.add(self.ring, done * self.steps + step, step)
            sums.store(top)

    def fill(
        self, batch: ElementEmitter, turn: Index, corner: tuple[Index, Index], front: Index, thread: Index
    ) -> None:
        b, ring = self.b, self.ring
        starts = ring.stage(turn), ring.stage(turn) + self.tiles[0].nbytes
        sides = list(zip(self.tiles, starts, corner, (None, self.block % 2 if b.cluster > 1 else None), strict=True))
        ring.wait_until_free(turn)
        if self.copied_bytes:
            with b.when(b.holds((-thread,)) if self.gathers else None):
                ring.expect(turn, self.copied_bytes)
                for tile, start, free, share in sides:
                    if tile.operand.matrix:
                        tile.copy(batch, start, ring.full(turn), free, front, share)
        if self.gathers:
            for tile, start, free, _ in sides:
                if not tile.operand.matrix:
                    tile.gather(batch, start, free, front, thread)
            b.ptx("arrive_after_copies", "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];", ring.full(turn))

    def consume(self, consumer: Index, thread: Index) -> None:
        b, t = self.b, self.tiling
        sums = b.array("sums", dtypes.float32, "private", t.own_rows * t.columns // GROUP)
        if self.handover:
            with b.loop("round", self.most_rounds, self.rounds) as done:
                self.multiply(sums, _Turns(done * self.steps, self.steps, 0), consumer * t.own_rows, thread, pending=0)
                tiles.wait(b, sums)
                self.handover.give(sums, done, consumer, thread)
            return
        warp = consumer * 4 + thread // MMA_WARP
        epilogue = Epilogue(b, self.product, warp, thread % MMA_WARP, t.columns, 4 * t.consumers)
        stride, first, above = (2, consumer, 0) if t.alternates else (1, 0, consumer * t.own_rows)
        self.start_counting()
        with b.loop("round", ceildiv(self.most_rounds, stride), ceildiv(self.rounds - first, stride)) as own:
            done = own * stride + first
            batch, top, left = self.place(done)
            top += above + thread // MMA_WARP * 16
            epilogue.load_early(batch, top, left, 0)
            if t.alternates:
                pipeline.wait_for_turn(b, consumer, [done - 1])
            turns = self.turns(batch, done)
            self.multiply(sums, turns, above, thread, pending=1)
            if t.alternates:
                pipeline.pass_turn(b, consumer, [self.rounds - 2 - done])
            tiles.wait(b, sums)
            self.ring.release(turns.before + turns.steps - 1, thread)
            epilogue.write(sums, batch, top, left)

    def multiply(self, sums: ir.Array, turns: _Turns, above: Index, thread: Index, pending: int) -> None:
        """Start all products of a tile. The last `pending` steps are still running then, and hold their stages.

        With none pending a stage is free a step sooner, but only another consumer can keep the tensor cores busy.
        """
        b, t, ring, (first, second) = self.b, self.tiling, self.ring, self.tiles

        def descriptor(tile: Tile, start: Index, free: Index, k: Index) -> ir.Reg:
            return tile.descriptor(b, start, *((free, k) if tile.along_sum else (k, free)), not tile.along_sum)

        with b.loop("step", self.steps, turns.steps, rolled=True) as step:
            turn, held = turns.before + step, t.columns // 2
            ring.wait_until_full(turn)
            if self.gathers:  # threads have written what the tensor cores will read
                b.ptx("show_to_async_units", "fence.proxy.async.shared::cta;")
            tiles.begin(b)
            for k, i in itertools.product(range(0, t.depth, t.depth // 4), range(t.own_rows // 64)):
                left = descriptor(first, ring.stage(turn), above + i * 64, k)
                right = descriptor(second, ring.stage(turn) + first.nbytes, 0, k)
                transposed = not first.along_sum, not second.along_sum
                total = b.span(sums, i * held, held)
                tiles.multiply(b, first.operand.term.dtype, total, [left], right, transposed, 1 if k else step)
            tiles.commit(b)
            tiles.wait(b, pending=pending)
            with b.when(b.holds((step - pending,))):
                ring.release(turn - pending, thread)


class _GroupedGemm(_Gemm):
    """Each tile looks up its group, and has its own number of steps. So every warpgroup counts the ring's turns."""

    def place(self, done: Index) -> ResultTile:
        tile = self.b.name(self.b.index(done * self.blocks + self.block), index.product(self.grid))
        return self.product.tile(self.b, tile, self.tiling.rows, self.tiling.columns)

    def start_counting(self) -> None:
        self.counted = self.b.variable("turns", self.b.const(0, dtypes.int32))

    def turns(self, batch: ElementEmitter, done: Index) -> _Turns:
        """A sum without terms takes one step past the end of the summed axis, whose zeros replace the last sums."""
        b, needed = self.b, self.product.steps_taken(batch, self.tiling.depth)
        before, steps = b.read(self.counted), b.index(index.maximum(needed, 1), dtypes.int32)
        b.assign(
            self.counted, b.op(ir.INDEX_REM, before + steps, 2 * self.ring.stages)
        )  # which keeps the stage and the phase
        first = b.select(b.holds((needed - 1,)), b.const(0, dtypes.int32), b.index(self.steps, dtypes.int32))
        turn = b.name(before, 2 * self.ring.stages)
        return _Turns(turn, b.name(steps - 1, self.steps) + 1, b.name(first, self.steps + 1))
