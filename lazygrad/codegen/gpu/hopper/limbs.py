"""A float32 product on tensor cores, with all of float32's digits.

Each element is split exactly into three bfloat16 *limbs*, which have 8 of its 24 bits each. Of the nine products of
limbs, six are summed. The other three are together under 2**-24 of the elements' product, and are zero whenever
float32 could hold that product.

Two producer warpgroups load the tiles and split them. So any layout will do, and nothing is stored beforehand.
Tensor cores truncate their sums, so they get one stage at a time, and the consumers add those results up.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from lazygrad.codegen import ir
from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu import warps
from lazygrad.codegen.gpu.hopper import pipeline, tiles
from lazygrad.codegen.gpu.hopper.epilogue import Epilogue
from lazygrad.codegen.gpu.hopper.pipeline import GROUP, Ring
from lazygrad.codegen.gpu.tiles import zeros
from lazygrad.codegen.ir import Reg
from lazygrad.codegen.product import Product, Tile, fetch
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.dtypes import bfloat16, float32, int32
from lazygrad.graph.index import Index, ceildiv
from lazygrad.graph.ops import Op
from lazygrad.graph.target import MMA_WARP
from lazygrad.schedule import terms
from lazygrad.schedule.loop import count
from lazygrad.schedule.tuning.operands import Operand
from lazygrad.schedule.tuning.tiling import Tiling

LIMBS = 3
PRODUCTS = (2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)  # the limbs of each, smallest first. Limb 0 is the highest.
# Scaled by this, even a subnormal number has normal limbs. What overflows in return is summed again by `mend`.
SCALE = 2.0**23
STAGES = 2
BAND = 8  # rows of tiles that run together, and so share their operands in L2
CACHE_LINE = 128  # bytes
PRODUCERS = 2 * GROUP  # threads


def write_gemm(b: Writer, product: Product, tiling: Tiling) -> None:
    _Gemm(b, product, tiling).write()


class _Run(NamedTuple):
    """Neighbouring elements in a line of a tile."""

    line: Index
    along: Index


class _Side:
    """An operand's part of a stage: a tile for each limb, from `start` on."""

    def __init__(self, operand: Operand, extent: int, depth: int, start: int) -> None:
        self.operand, self.start = operand, start
        self.tile = tiles.Tile(replace(operand, term=terms.cast(operand.term, bfloat16)), extent, depth)
        self.lanes = 4 if operand.is_in_runs else 2  # loads of single elements should lie close together
        self.end = start + LIMBS * self.tile.nbytes

    def runs(self, b: Writer, thread: Index) -> Iterator[_Run]:
        """A thread's share of the tile."""
        tile, lines = self.tile, PRODUCERS * self.lanes // self.tile.line
        line, along = index.unflatten(thread * self.lanes, (lines, tile.line))
        for below, box in itertools.product(range(0, tile.lines, lines), range(tile.boxes)):
            yield _Run(line + below, box * tile.line + along + b.lane(self.lanes))

    def load(self, batch: ElementEmitter, free: Index, front: Index, run: _Run) -> Val:
        i, k = run if self.tile.along_sum else run[::-1]
        return fetch(self.operand, batch, free + i, front + k, float32)

    def prefetch(self, batch: ElementEmitter, free: Index, front: Index, thread: Index) -> None:
        """Bring a tile of an unaligned matrix into L2. Its many short loads would not hide the way from memory."""
        b, tile, x, each = batch.writer, self.tile, self.operand, CACHE_LINE // float32.itemsize
        if x.access and x.stop is None and not x.is_in_runs:
            run = index.unflatten(thread * each % (tile.extent * tile.depth), (tile.lines, tile.boxes * tile.line))
            i, k = run if tile.along_sum else run[::-1]
            point = batch.at(x.free, b.clamped(free + i, count(x.free)))
            point = point.at(x.summed, b.clamped(front + k, count(x.summed)))
            b.prefetch(x.access.buffer, point.index(x.access.offset))

    def store(self, b: Writer, stage: Index, run: _Run, value: Val) -> None:
        elements = value if isinstance(value, Lanes) else [value] * self.lanes
        address = stage + self.start + self.tile.place(b, run.line, b.at_lane(run.along, 0)) * bfloat16.itemsize
        pairs = [_split(b, x, y) for x, y in zip(elements[::2], elements[1::2], strict=True)]
        text = "st.shared.v2.b32 [%0], {%1, %2};" if len(pairs) == 2 else "st.shared.b32 [%0], %1;"
        for limb, words in enumerate(zip(*pairs, strict=True)):
            b.ptx("store_limbs", text, address + limb * self.tile.nbytes, *words)

    def hold(self, b: Writer, fragments: ir.Array, stage: Index, limb: int, top: Index, member: Index) -> None:
        """Load a warp's 16 rows of a limb into registers."""
        tile, square, line = self.tile, member // 8, member % 8
        for k in range(0, tile.depth, 16):
            free, summed = top + square % 2 * 8, k + square // 2 * 8
            place = tile.place(b, free + line, summed) if tile.along_sum else tile.place(b, summed + line, free)
            address = stage + self.start + limb * tile.nbytes + place * bfloat16.itemsize
            warps.load_matrices(b, fragments, k // 4, address, not tile.along_sum)

    def descriptor(self, b: Writer, stage: Index, limb: int, free: Index, k: int) -> Reg:
        tile = self.tile
        line, along = (free, k) if tile.along_sum else (k, free)
        line += (self.start + limb * tile.nbytes) // tiles.LINE_BYTES
        return tile.descriptor(b, stage, line, along, not tile.along_sum)


def _split(b: Writer, x: Reg, y: Reg) -> list[Reg]:
    """A word for each limb of two numbers. Limbs are rounded to nearest, so the products left out have no bias."""
    x, y, words = x * SCALE, y * SCALE, []
    for _ in range(LIMBS):
        words.append(word := b.let(ir.PAIR, (x, y), int32, attr=bfloat16))
        x, y = x - b.bitcast(word << 16, float32), y - b.bitcast(word & -(1 << 16), float32)
    return words


def _is_not_finite(b: Writer, x: Reg) -> Reg:
    return b.op(Op.NE, x - x, 0)


class _Gemm:
    def __init__(self, b: Writer, product: Product, t: Tiling) -> None:
        self.b, self.product, self.tiling = b, product, t
        first = _Side(product.a, t.rows, t.depth, 0)
        self.sides = first, _Side(product.b, t.columns, t.depth, first.end)
        self.grid = product.grid(t.rows, t.columns)
        self.block, self.thread = b.launch(index.minimum(index.product(self.grid), b.target.cores), t.threads)
        self.ring = Ring(b, "ring", STAGES, self.sides[1].end)

    def write(self) -> None:
        self.ring.open(PRODUCERS, 2)
        registers = 96 if self.tiling.own_columns > 64 else 128
        pipeline.specialize(self.b, self.thread, registers, self.produce, self.consume, producers=PRODUCERS // GROUP)

    def tiles(self) -> Iterator[Tile]:
        """Writes a warpgroup's loop over the block's tiles."""
        b, t, total, blocks = self.b, self.tiling, index.product(self.grid), self.b.target.cores
        batches, down, across = self.grid
        band = next(n for n in range(BAND, 0, -1) if index.divides(n, down))
        self.turns = b.variable("turns", b.const(0, int32))
        with b.loop("round", ceildiv(total, blocks), ceildiv(total - self.block, blocks)) as done:
            number = b.name(b.index(done * blocks + self.block), total)
            above, column, row = index.unflatten(number, (batches * (down // band), across, band))
            number = b.name(b.index((above * band + row) * across + column), total)
            yield self.product.tile(b, number, t.rows, t.columns)

    def steps(self, batch: ElementEmitter) -> Iterator[tuple[Index, Index]]:
        """Writes the loop over a tile's steps. Each has a turn in the ring, and a start along the summed axis."""
        b, product, depth = self.b, self.product, self.tiling.depth
        with b.loop("step", product.steps(depth), product.steps_taken(batch, depth)) as step:
            turn = b.read(self.turns)
            yield b.name(turn, 2 * STAGES), (product.first_step(batch, depth) + step) * depth
            b.assign(self.turns, b.op(ir.INDEX_REM, turn + 1, 2 * STAGES))  # which keeps the stage and the phase

    def produce(self, thread: Index) -> None:
        """A step's loads are under way while its stage is still in use."""
        b, ring = self.b, self.ring
        for batch, *corner in self.tiles():
            sides = list(zip(self.sides, corner, strict=True))
            for turn, front in self.steps(batch):
                runs = [(x, run, x.load(batch, free, front, run)) for x, free in sides for run in x.runs(b, thread)]
                for side, free in sides:
                    side.prefetch(batch, free, front + STAGES * self.tiling.depth, thread)
                ring.wait_until_free(turn)
                for side, run, value in runs:
                    side.store(b, ring.stage(turn), run, value)
                ring.arrive(turn)

    def consume(self, consumer: Index, thread: Index) -> None:
        b, t = self.b, self.tiling
        down, across = index.unflatten(consumer, t.owners)
        corner = down * t.own_rows, across * t.own_columns
        warp, member = thread // MMA_WARP, thread % MMA_WARP
        epilogue = Epilogue(b, self.product, consumer * 4 + warp, member, t.own_columns)
        sums = b.array("sums", float32, "private", t.own_columns // 2)
        for batch, top, left in self.tiles():
            totals = zeros(b, float32, t.own_columns // 2, "totals")
            for turn, _ in self.steps(batch):
                self.multiply(sums, turn, corner, thread)
                self.ring.release(turn, thread)
                with b.loop("i", sums.length, unrolled=True) as i:
                    b.store(totals, i, b.op(Op.FMA, b.load(sums, i), SCALE**-2, b.load(totals, i)))
            top, left = top + corner[0] + warp * 16, left + corner[1]
            self.mend(totals, batch, top + member // 4, left + member % 4 * 2)
            epilogue.load_early(batch, top, left, 0)
            epilogue.write(totals, batch, top, left)

    def multiply(self, sums: ir.Array, turn: Index, corner: tuple[Index, Index], thread: Index) -> None:
        """Replace the sums by a stage's product.

        Shared memory sets the pace. So the first operand's most used limbs go to registers, as far as those reach.
        """
        b, t, stage, (first, second) = self.b, self.tiling, self.ring.stage(turn), self.sides
        self.ring.wait_until_full(turn)
        b.ptx("show_to_async_units", "fence.proxy.async.shared::cta;")  # threads wrote what tensor cores will read
        held = [b.array("fragments", int32, "private", t.depth // 4) for _ in range(128 // t.own_columns)]
        for limb, fragments in enumerate(held):
            first.hold(b, fragments, stage, limb, corner[0] + thread // MMA_WARP * 16, thread % MMA_WARP)
        tiles.begin(b)
        transposed, total = [not x.tile.along_sum for x in self.sides], b.span(sums, 0, index.high(sums.length))
        for n, ((i, j), k) in enumerate(itertools.product(PRODUCTS, range(0, t.depth, 16))):
            is_held, right = i < len(held), second.descriptor(b, stage, j, corner[1], k)
            left = warps.registers(b, held[i], k // 4, 4) if is_held else [first.descriptor(b, stage, i, corner[0], k)]
            tiles.multiply(b, bfloat16, total, left, right, transposed[is_held:], min(n, 1))
        tiles.commit(b)
        tiles.wait(b, sums, *held)

    def mend(self, totals: ir.Array, batch: ElementEmitter, row: Index, column: Index) -> None:
        """Sum each total that is not finite again, in plain float32. An infinity has limbs that are NaN."""
        b, held = self.b, index.high(totals.length)
        b.comment("totals that are not finite")
        check = b.const(0, float32)
        for n in range(held):
            check = b.op(Op.FMA, b.load(totals, n), 0, check)  # NaN unless all are finite
        with b.when(b.op(Op.NE, check, 0)), b.loop("piece", held // 4) as piece:
            places = [(row + n // 2 * 8, column + piece * 8 + n % 2) for n in range(4)]
            is_at = [b.op(Op.EQ, b.index(piece), n) for n in range(held // 4)]
            olds = [b.load(totals, n) for n in range(4)]
            for n in range(4, held):  # registers cannot be indexed at run time
                olds[n % 4] = b.select(is_at[n // 4], b.load(totals, n), olds[n % 4])
            wanted = [_is_not_finite(b, x) for x in olds]
            news = self.plain_sums(batch, places, wanted)
            for n in range(held):
                b.store(totals, n, b.select(is_at[n // 4] & wanted[n % 4], news[n % 4], b.load(totals, n)))

    def plain_sums(self, batch: ElementEmitter, places: list[tuple[Index, Index]], wanted: list[Reg]) -> list[Reg]:
        """Some elements of the product. It stops early once all that are wanted are NaN."""
        b, product, depth = self.b, self.product, self.tiling.depth
        totals = [b.variable("total", b.const(0, float32)) for _ in places]
        with b.loop("step", product.steps(depth), product.steps_taken(batch, depth)) as step:
            olds = list(map(b.read, totals))
            with b.when(reduce(or_, (x & b.op(Op.EQ, old, old) for x, old in zip(wanted, olds, strict=True)))):
                sums = [b.variable("sum", b.const(0, float32)) for _ in places]
                with b.loop("run", depth // 4) as run:
                    k = (product.first_step(batch, depth) + step) * depth + run * 4 + b.lane(4)
                    for (row, column), total in zip(places, sums, strict=True):
                        xs, ys = fetch(product.a, batch, row, k, float32), fetch(product.b, batch, column, k, float32)
                        value = b.read(total)
                        for lane in range(4):
                            value = b.op(Op.FMA, *(x if isinstance(x, Reg) else x[lane] for x in (xs, ys)), value)
                        b.assign(total, value)
                for total, old, part in zip(totals, olds, sums, strict=True):
                    b.assign(total, old + b.read(part))
        return list(map(b.read, totals))
