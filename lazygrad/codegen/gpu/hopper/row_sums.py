"""Sums a product's first operand along the summed axis, with warps of the producer that would be idle.

The tiles that lie side by side see the same rows of it, so they take its steps in turn. Each warp has one box.
"""

from __future__ import annotations

from lazygrad.codegen import ir
from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.builder import Lanes
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.hopper.pipeline import Ring
from lazygrad.codegen.gpu.hopper.tiles import RUNS, Tile
from lazygrad.codegen.gpu.warps import unpacked
from lazygrad.codegen.product import Product
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.graph.target import MMA_WARP

GROUPS = MMA_WARP // RUNS  # of a warp's threads, each of which reads whole lines


class RowSums:
    """The sums of one tile. `across` is its number among the `tiles` that lie side by side."""

    def __init__(
        self, product: Product, tile: Tile, batch: ElementEmitter, thread: Index, across: Index, tiles: int
    ) -> None:
        self.b, self.product, self.tile, self.batch = batch.writer, product, tile, batch
        self.box, self.group, self.run = index.unflatten(thread, (tile.boxes, GROUPS, RUNS))
        self.across, self.tiles = across, tiles
        self.totals = Lanes(self.b.variable("row_sum", self.b.const(0, dtypes.float32)) for _ in range(tile.run))

    def add(self, ring: Ring, turn: Index, step: Index) -> None:
        b, tile, dtype = self.b, self.tile, self.tile.operand.term.dtype
        ring.wait_until_full(turn)
        is_own = step % self.tiles - self.across, self.across - step % self.tiles
        with b.when(b.holds(is_own)), b.loop("line", tile.lines // GROUPS) as i:
            line, words = i * GROUPS + self.group, b.array("words", dtypes.int32, "private", 4)
            run = b.name(b.index(self.run) ^ b.index(line % RUNS), RUNS)
            address = ring.stage(turn) + ((self.box * tile.lines + line) * RUNS + run) * 16
            b.ptx("read_run", "ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];", address, results=b.span(words, 0, 4))
            values = compute(b, Op.CAST, [unpacked(b, b.load(words, b.lane(4)), dtype)], dtypes.float32)
            for total, value in zip(self.totals, values, strict=True):
                b.assign(total, b.read(total) + value)
        b.barrier("warp")
        ring.release(turn, self.group * RUNS + self.run)

    def store(self, top: Index) -> None:
        """There are more parts than tiles, and those left over get zeros."""
        b, product, (store,) = self.b, self.product, self.product.row_sums
        values = Lanes(b.read(total) for total in self.totals)
        for distance in (RUNS, 2 * RUNS):
            values = Lanes(x + b.here(ir.EXCHANGE, x, distance) for x in values)
        share, tiles = store.value.attr, product.loop.parts * self.tiles
        first = self.batch.index(product.loop.part or 0) * self.tiles + self.across
        row = top + (self.box * RUNS + self.run) * self.tile.run + b.lane(self.tile.run)
        with b.loop("share", index.ceildiv(share.extent, tiles * GROUPS)) as i:
            turn = i * GROUPS + self.group
            inside = share.extent - 1 - first - turn * tiles, product.m - 1 - row
            point = self.batch.at([share], first + turn * tiles).at(product.a.free, row, inside)
            point.write(store, b.select(b.holds((-turn,)), values, 0))
