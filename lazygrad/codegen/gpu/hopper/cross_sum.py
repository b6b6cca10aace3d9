"""The queries' gradient, in the kernel for that of the keys: the transposed weights times the block's own rows.

Both consumers put their weights in shared memory. A product over all of them gives a piece of the result, and the copy
engine adds that to device memory.
"""

from __future__ import annotations

from lazygrad.codegen import ir
from lazygrad.codegen.gpu import warps
from lazygrad.codegen.gpu.flash import Rows
from lazygrad.codegen.gpu.hopper import tiles
from lazygrad.codegen.gpu.hopper.operand_ring import OperandRing
from lazygrad.codegen.gpu.hopper.pipeline import GROUP, Ring
from lazygrad.codegen.gpu.hopper.row_blocks import ROWS, Item, RowBlocks
from lazygrad.codegen.gpu.hopper.tiles import Tile
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Index
from lazygrad.graph.target import MMA_WARP
from lazygrad.schedule import terms
from lazygrad.schedule.terms import Term
from lazygrad.schedule.tuning.operands import Operand

KEYS = 64  # of a tile. They are the rows of this product.
PIECE = 64  # features
SHARED_BYTES = 2 * KEYS * (ROWS * 2 + PIECE * 4)  # for two tiles of weights and two pieces


class CrossSum:
    """Of each 8 keys, the product has the even ones first. Its results then reach shared memory in different banks."""

    def __init__(self, work: RowBlocks, own: OperandRing, term: Term) -> None:
        b, attention, (weights, values, start) = work.b, work.attention, term.args
        self.b, self.attention, self.work, self.own = b, attention, work, own
        self.mix = [x.args[0] for x in attention.mixes].index(weights)
        feature = terms.feature_variable(attention.feature.extent)
        self.values = Operand(terms.Rewriter({attention.feature: feature}).term(values), (attention.row,), (feature,))
        self.weights = Tile(self.values, KEYS, ROWS)  # only the operand's type and direction matter
        self.result = Tile(Operand(start, (attention.key,), (attention.feature,)), 16, PIECE, exact=True)  # of a warp
        self.traded = Ring(b, "traded", 2, self.weights.nbytes)
        self.staging = b.array("staging", dtypes.float32, "shared", 2 * KEYS * PIECE, alignment=1024)
        self.sums = b.array("cross_sums", dtypes.float32, "private", PIECE // 2)

    def publish(self, rows: Rows, fragments: list[ir.Array], turn: Index, consumer: Index) -> None:
        """Write a consumer's weights, with a line for each key."""
        b, thread, extent = self.b, rows.thread, self.attention.row.extent
        inside = [None if index.divides(ROWS, extent) else b.holds((extent - 1 - place,)) for place in rows.places]
        square, key = thread % MMA_WARP // 8, thread % 8
        line, along = square // 2 * 8 + key // 2 + key % 2 * 4, consumer * 64 + thread // MMA_WARP * 16 + square % 2 * 8
        first = self.traded.stage(turn) + self.weights.place(b, line, along) * 2
        text = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
        for k in range(KEYS // 16):
            words = warps.registers(b, fragments[self.mix], k * 4, 4)
            words = [b.select(inside[n % 2], x, 0) for n, x in enumerate(words)]
            b.ptx("store_matrices", text, first + k * 16 * tiles.LINE_BYTES, *words)

    def show(self) -> None:
        """Let the tensor cores and the copy engine see what this warp has written."""
        self.b.ptx("show_to_async_units", "fence.proxy.async.shared::cta;")
        self.b.barrier("warp")

    def multiply(self, item: Item, turn: Index, piece: Index) -> None:
        """Start the product of that turn's weights."""
        b, values = self.b, self.own.tiles[self.values]
        start = self.own.stage(item.number) + self.own.starts[self.values] + piece * ROWS * tiles.LINE_BYTES
        tiles.begin(b)
        for k in range(0, ROWS, 16):
            left = self.weights.descriptor(b, self.traded.stage(turn), 0, k, False)
            right, total = values.descriptor(b, start, k, 0, True), b.span(self.sums, 0, PIECE // 2)
            tiles.multiply(b, self.attention.dtype, total, [left], right, (False, True), keep=min(k, 1))
        tiles.commit(b)

    def add(self, item: Item, step: Index, piece: Index, slot: Index, thread: Index, pending: int = 0) -> None:
        """Add a finished product to the result. Each warp sees to its own 16 keys, so none waits for another.

        It goes through one of two slots in shared memory. So many of the warp's latest additions use the other.
        """
        b, member, warp = self.b, thread % MMA_WARP, thread // MMA_WARP
        b.ptx("wait_for_staging", f"cp.async.bulk.wait_group.read {pending};")
        b.barrier("warp")
        for j in range(PIECE // 8):
            place = self.result.place(b, member // 4 % 4 * 2 + member // 16, j * 8 + member % 4 * 2)
            for half in range(2):
                to = (slot * 4 + warp) * 16 * PIECE + place + half * 8 * self.result.line
                b.store(self.staging, to + b.lane(2), b.load(self.sums, j * 4 + half * 2 + b.lane(2)))
        warp = b.name(b.here(ir.UNIFORM, b.index(warp)), 4)
        self.show()
        with b.when(b.holds((-member,))):
            source = b.shared_address(self.staging) + (slot * 4 + warp) * 16 * PIECE * 4
            self.result.add(item.batch, source, self.work.left(item, step) + warp * 16, piece * PIECE)

    def finish(self) -> None:
        """Shared memory must outlast the copies from it."""
        self.b.ptx("wait_for_additions", "cp.async.bulk.wait_group 0;")


class SumApart(CrossSum):
    """A result of one piece, which a warpgroup of its own makes. The consumers can spare the registers for that."""

    REGISTERS = 72

    def announce(self, turn: Index, member: Index) -> None:
        """Say that a consumer's warp has published its weights."""
        self.show()
        with self.b.when(self.b.holds((-member,))):
            self.traded.arrive(turn)

    def run(self, thread: Index) -> None:
        b, member = self.b, thread % MMA_WARP
        for item in self.work.each_item():
            self.own.wait_until_full(item.number)
            for step in self.work.each_step(item):
                turn = item.turn + step
                self.traded.wait_until_full(turn)
                self.multiply(item, turn, 0)
                tiles.wait(b, self.sums)
                self.traded.release(turn, member)
                with b.when(b.holds((step + 1 - item.steps,))):
                    self.own.release(item.number, member)
                self.add(item, step, 0, turn % 2, thread, pending=1)
        self.finish()


class SumInTurns(CrossSum):
    """A result of two pieces, one for each consumer. Their turns at the tensor cores make their weights seen.

    The second consumer has the weights of both for this step. The first has those of the step before, so it is a step
    late, and drops its first product. The rows have one stage, so no item's weights overwrite those of the one before.
    """

    def wait_for_own_warps(self, consumer: Index) -> None:
        """Another warp of this consumer may still be reading the weights that are overwritten next."""
        self.b.ptx("sync_consumer", f"bar.sync %0, {GROUP};", 3 + consumer)

    def start(self, item: Item, step: Index, consumer: Index) -> None:
        self.multiply(item, item.turn + step + 1 - consumer, consumer)  # only the turn's parity counts

    def send(self, item: Item, step: Index, consumer: Index, thread: Index) -> None:
        with self.b.when(self.b.holds((step + consumer - 1,))):
            self.add(item, step + consumer - 1, consumer, consumer, thread)

    def end_item(self, item: Item, rows: Rows, consumer: Index) -> None:
        """The second consumer makes up for the piece that the first is late with."""
        b, last = self.b, item.steps - 1
        with b.when(b.holds((consumer - 1,))):
            self.multiply(item, item.turn + last, 0)
            tiles.wait(b, self.sums)
        self.own.release(item.number, rows.thread % MMA_WARP)
        rows.finish()
        with b.when(b.holds((consumer - 1,))):
            self.add(item, last, 0, consumer, rows.thread)
