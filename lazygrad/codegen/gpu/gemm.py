"""A matrix product on plain arithmetic units, for any operands: tiles in shared memory, sums in registers.

A small tile has too few sums to keep a block busy. Then *slices* of the block share out the terms, and add up last.
"""

from __future__ import annotations

from functools import partial, reduce

from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.tiles import Tiles, sum_over_tiles, zeros
from lazygrad.codegen.ir import Array
from lazygrad.codegen.product import Product, fetch
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.dtypes import widened
from lazygrad.graph.index import Index, ceildiv
from lazygrad.graph.ops import Op
from lazygrad.schedule.loop import count
from lazygrad.schedule.tuning.operands import Operand
from lazygrad.schedule.tuning.tiling import PADDING, Tiling

STRETCH = 256  # terms that are summed apart from the total, since one long sum loses digits


class _Side(Tiles):
    def __init__(
        self, batch: ElementEmitter, operand: Operand, name: str, start: Index, size: tuple[int, int, int]
    ) -> None:
        (extent, self.own, depth), b = size, batch.writer
        super().__init__(batch, operand, widened(operand.term.dtype), start, extent, depth, 4)
        self.run = min(self.own, 4)
        self.strip = 16 * self.along_sum  # it is stored transposed, and more of a line would meet in the same banks
        self.shared = b.array(f"tile_{name}", self.dtype, "shared", 2 * depth * (extent + PADDING))
        self.held = b.array(name, self.dtype, "private", self.own)

    def slot(self, step: Index, free: Index, k: Index) -> Index:
        return (step % 2 * self.depth + k) * (self.extent + PADDING) + free

    def position(self, place: Index, own: Index) -> Index:
        """A thread's elements come in short runs, so that neighbouring threads read neighbouring banks."""
        return (own // self.run * (self.extent // self.own) + place) * self.run + own % self.run

    def hold(self, step: Index, k: Index, place: Index) -> None:
        b = self.batch.writer
        for first in range(0, self.own, self.run):
            own = first + b.lane(self.run)
            b.store(self.held, own, b.load(self.shared, self.slot(step, self.position(place, own), k)))


def _accumulate(b: Writer, sums: Array, left: Array, right: Array) -> None:
    """Add an outer product."""
    with b.loop("i", left.length, unrolled=True) as i, b.loop("j", right.length, unrolled=True) as j:
        place = i * right.length + j
        x, y, total = b.load(left, i), b.load(right, j), b.load(sums, place)
        # PoCL calls a function for each fma, which keeps the loop from vectorizing.
        is_fused = total.dtype.is_floating_point and not b.target.emulates_threads
        b.store(sums, place, b.op(Op.FMA, x, y, total) if is_fused else x * y + total)


def write_gemm_without_barriers(b: Writer, product: Product) -> None:
    """Each thread reads the operands of its tile straight from memory. Past an edge it repeats the last row."""
    own = 8
    (batch, top, left), _ = product.launch(b, own, own)
    length, totals = batch.index(product.length), zeros(b, product.dtype, own * own, "totals")
    held = [b.array(name, product.dtype, "private", own) for name in "ab"]
    with b.loop("stretch", ceildiv(product.k, STRETCH), ceildiv(length, STRETCH)) as stretch:
        start, sums = stretch * STRETCH, zeros(b, product.dtype, own * own)
        with b.loop("k", STRETCH, stop=index.minimum(length - start, STRETCH)) as k:
            for array, operand, first in ((held[0], product.a, top), (held[1], product.b, left)):
                with b.loop("i", own, unrolled=True) as i:
                    free = b.clamped(first + i, count(operand.free))
                    b.store(array, i, fetch(operand, batch, free, start + k, product.dtype))
            _accumulate(b, sums, *held)
        with b.loop("i", own * own, unrolled=True) as i:
            b.store(totals, i, b.load(totals, i) + b.load(sums, i))
    with b.loop("i", own) as i, b.loop("j", own) as j:
        product.finish(product.place(batch, top + i, left + j), b.load(totals, i * own + j))


def _place(thread: Index, t: Tiling) -> tuple[Index, Index, Index]:
    """A thread's slice, row and column. A warp covers 4 by 8, so its loads from shared memory are few and short."""
    (down, across), (high, wide) = t.owners, map(min, t.owners, (4, 8))
    number, high_y, high_x, y, x = index.unflatten(thread, (t.slices, down // high, across // wide, high, wide))
    return number, high_y * high + y, high_x * wide + x


def write_gemm(b: Writer, product: Product, t: Tiling) -> None:
    # With no such bound, NVIDIA's assembler saves registers by putting off the loads of the next tiles.
    b.resident = 2 if t.own_rows * t.own_columns * product.dtype.itemsize == 256 else 1
    (batch, top, left), thread = product.launch(b, t.rows, t.columns, t.threads)
    number, y, x = _place(thread, t)
    area = t.rows * t.columns
    first = _Side(batch, product.a, "a", top, (t.rows, t.own_rows, t.depth))
    second = _Side(batch, product.b, "b", left, (t.columns, t.own_columns, t.depth))
    sums = zeros(b, product.dtype, t.own_rows * t.own_columns)
    for step in sum_over_tiles(product, thread, (first, second)):
        with b.loop("k", t.depth // t.slices, unrolled=True) as k:
            first.hold(step, k * t.slices + number, y)
            second.hold(step, k * t.slices + number, x)
            _accumulate(b, sums, first.held, second.held)
    b.comment("epilogue")
    with b.loop("i", t.own_rows, unrolled=True) as i, b.loop("j", t.own_columns // second.run, unrolled=True) as j:
        own = j * second.run + b.lane(second.run)
        row, column, result = first.position(y, i), second.position(x, own), b.load(sums, i * t.own_columns + own)
        if t.slices == 1:
            product.finish(product.place(batch, top + row, left + column), result)
        else:  # the slices' sums meet where the tiles were
            assert t.slices * area <= index.high(first.shared.length)
            b.store(first.shared, number * area + row * t.columns + column, result)
    if t.slices > 1:
        b.barrier()
        lanes = min(area // t.threads, 4)
        with b.loop("i", area // (lanes * t.threads), unrolled=True) as i:
            place = (i * t.threads + thread) * lanes + b.lane(lanes)
            total = reduce(partial(b.op, Op.ADD), (b.load(first.shared, n * area + place) for n in range(t.slices)))
            product.finish(product.place(batch, top + place // t.columns, left + place % t.columns), total)
