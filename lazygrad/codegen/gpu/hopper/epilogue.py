"""The end of a product's tile. A thread holds pairs of columns, and its warp trades them for 16-byte runs.

They go through shared memory as floats, or already rounded if the fused work reads them only in that form.
"""

from __future__ import annotations

from collections.abc import Iterator

from lazygrad.codegen import ir
from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.warps import store_matrices, unpacked
from lazygrad.codegen.product import Product
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Index
from lazygrad.graph.target import MMA_WARP
from lazygrad.schedule import terms
from lazygrad.schedule.loop import bulk
from lazygrad.schedule.terms import Term
from lazygrad.schedule.tuning.operands import run_length
from lazygrad.schedule.tuning.results import result_runs, rounding

BOX = 64  # columns of a warp's 16 rows that are finished together, in two halves
WARP_BYTES = 2560  # for half a box of floats or a rounded box, padded so that its lines fall in different banks
ROUNDED_PITCH = BOX + 8
MAX_EARLY_LOADS = 2


def rounded_pair(product: Product, rounded: Term, point: ElementEmitter, sums: ir.Array, first: int) -> ir.Reg:
    """Two neighbouring sums, rounded into one word. `point` is given all else that goes into them."""
    b = point.writer
    point = ElementEmitter(b, given=point.given | {product.term: b.load(sums, first + b.lane(2))})
    return b.let(ir.PAIR, point.value(rounded.args[0]), dtypes.int32, attr=rounded.dtype)


class Epilogue:
    def __init__(self, b: Writer, product: Product, warp: Index, member: Index, columns: int, warps: int = 8) -> None:
        self.b, self.product, self.member = b, product, member
        self.columns = columns
        loop, places = product.loop, bulk(product.loop)
        self.down, self.lanes = result_runs(loop, product.a.free, product.b.free)
        outside = set(terms.walk((store.value for store in product.stores), {product.term}))
        self.loads = [x for x in loop.find(terms.LOAD) if x in outside and not x.sources and x.attr.place in places]
        wide = (x for x in self.loads if self.lanes == 8 and x.dtype.is_half and not x.attr.mask and not self.down)
        early = [x for x in wide if run_length(x.attr.offset, product.b.free, 8) == 8][:MAX_EARLY_LOADS]
        self.early = {x: b.array("early", dtypes.int32, "private", 16) for x in early}
        found = rounding(loop) if self.lanes == 8 and not (self.down or product.is_grouped) else None
        self.rounded = found.term if found and not found.column_terms else None
        dtype = self.rounded.dtype if self.rounded else dtypes.float32
        self.first = warp * (WARP_BYTES // dtype.itemsize)
        self.staging = b.array("staging", dtype, "shared", warps * WARP_BYTES // dtype.itemsize)

    def corner(self, top: Index, left: Index, box: Index) -> tuple[Index, Index]:
        across = index.ceildiv(self.columns, BOX)
        return top + box // across * 64, left + box % across * BOX

    def load_early(self, batch: ElementEmitter, top: Index, left: Index, box: Index) -> None:
        """Start a box's loads while the one before it is at work. So few warps could not hide the way from memory.

        The words stay packed, since to take them apart would be to wait for them.
        """
        b, product, (top, left) = self.b, self.product, self.corner(top, left, box)
        for load, words in self.early.items():
            for item in range(4):
                line, along = self.run(item % 2)
                point = batch.at(product.a.free, b.clamped(top + item // 2 * 8 + line, product.m))
                point = point.at(product.b.free, b.clamped((left + along) // 8, product.n // 8) * 8)
                address = ir.Element(b.buffer(load.attr.buffer), b.index(point.index(load.attr.offset)))
                text = "ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                b.ptx("load_words", text, address, results=b.span(words, item * 4, 4))

    def give_early(self, points: list[ElementEmitter]) -> None:
        b = self.b
        for load, array in self.early.items():
            for item, point in enumerate(points):
                point.give(load, unpacked(b, b.load(array, item * 4 + b.lane(4)), load.dtype))

    def write(self, sums: ir.Array, batch: ElementEmitter, top: Index, left: Index) -> None:
        """The warp has 16 rows from `top` on of each 64. The boxes take a loop, so the fused work stands once."""
        b, boxes = self.b, index.ceildiv(index.high(sums.length), 32)
        b.comment("epilogue")
        with b.loop("box", boxes) as box:
            corner = self.corner(top, left, box)
            room = self.columns - (corner[1] - left)  # the last box may reach into the next tile
            halves = [self.points(batch, *corner, room, half) for half in range(2)]
            self.give_early(halves[0] + halves[1])
            if self.early and boxes > 1:
                with b.when(b.holds((boxes - 2 - box,))):
                    self.load_early(batch, top, left, b.guarded(box + 1, boxes))
            if self.rounded:
                self.finish_rounded(self.rounded, sums, self.pick(box, range(boxes)), halves[0] + halves[1])
                return
            held = b.array("held", dtypes.float32, "private", 32)
            for picked in self.pick(box, range(boxes)):
                with b.loop("i", min(index.high(sums.length) - picked * 32, 32), unrolled=True) as i:
                    b.store(held, i, b.load(sums, picked * 32 + i))
            for half, points in enumerate(halves):
                self.request(points)
                self.stage(held, half)
                b.barrier("warp")
                for item, point in enumerate(points):
                    self.product.finish(point, self.unstage(*self.run(item)))
                if not points:
                    with b.loop("item", 16 // self.lanes) as turn:
                        point = self.point(batch, *corner, room, half, turn)
                        self.product.finish(point, self.unstage(*self.run(turn)))
                b.barrier("warp")

    def pick(self, box: Index, boxes: range) -> Iterator[int]:
        """Give each box in a branch of its own, since registers cannot be indexed at run time."""
        b, middle = self.b, len(boxes) // 2
        if not middle:
            yield boxes[0]
            return
        for is_early in b.branches(b.holds((boxes[middle] - 1 - box,))):
            yield from self.pick(box, boxes[:middle] if is_early else boxes[middle:])

    def finish_rounded(self, rounded: Term, sums: ir.Array, boxes: Iterator[int], points: list[ElementEmitter]) -> None:
        """Trade a whole box at once, in half precision. That takes fewer registers and instructions."""
        b, nothing = self.b, ElementEmitter(self.b)
        start = self.first + self.member % 16 * ROUNDED_PITCH + self.member // 16 * 8
        self.request(points)
        for box in boxes:
            for first in range(box * 32, min(box * 32 + 32, index.high(sums.length)), 8):
                words = [rounded_pair(self.product, rounded, nothing, sums, first + n * 2) for n in range(4)]
                store_matrices(b, b.shared_address(self.staging) + (start + first % 32 * 2) * 2, words, False)
        b.barrier("warp")
        for item, point in enumerate(points):
            line, along = self.run(item % 2)
            slot = self.first + (item // 2 * 8 + line) * ROUNDED_PITCH + along + b.lane(8)
            point.give(rounded, b.load(self.staging, slot))
            point.store(self.product.stores)
            b.barrier("warp")  # after each run, or the assembler leaves all four loads and stores for the end

    def run(self, item: Index) -> tuple[Index, Index]:
        """The line in half a box, and the place along it, at which one of this thread's runs starts."""
        line, along = index.unflatten((item * MMA_WARP + self.member) * self.lanes, (32, 16) if self.down else (8, BOX))
        return line, along

    def point(
        self, batch: ElementEmitter, top: Index, left: Index, room: Index, half: int, item: Index
    ) -> ElementEmitter:
        line, along = self.run(item)
        along += self.b.lane(self.lanes)
        row, column = (along, half * 32 + line) if self.down else (half * 8 + line, along)
        return self.product.place(batch.at((), 0, (room - 1 - column,)), top + row, left + column)

    def points(self, batch: ElementEmitter, top: Index, left: Index, room: Index, half: int) -> list[ElementEmitter]:
        """The emitters for half a box, or none if they are too many to write out."""
        if self.lanes < 4:
            return []
        return [self.point(batch, top, left, room, half, item) for item in range(16 // self.lanes)]

    def request(self, points: list[ElementEmitter]) -> None:
        """Start all loads before the first is needed."""
        for point in points:
            for load in self.loads:
                point.value(load)

    def slot(self, line: Index, along: Index) -> Index:
        if self.down:
            return self.first + line * 20 + along
        apart = along // 4 % 2 * 36 + along // 8 * 4 + along % 4  # a run of 8 is read as two of 4
        return self.first + line * 72 + (apart if self.lanes == 8 else along)

    def stage(self, held: ir.Array, half: int) -> None:
        b, row = self.b, self.member // 4
        with b.loop("i", 8, unrolled=True) as i:
            column = self.member % 4 * 2 + b.lane(2)
            if self.down:
                slot, value = self.slot(i // 2 * 8 + column, i % 2 * 8 + row), half * 16 + i * 2
            else:
                slot, value = self.slot(row, i * 8 + column), i * 4 + half * 2
            b.store(self.staging, slot, b.load(held, value + b.lane(2)))

    def unstage(self, line: Index, along: Index) -> Val:
        b, width = self.b, min(self.lanes, 4)
        parts = [b.load(self.staging, self.slot(line, along + n + b.lane(width))) for n in range(0, self.lanes, width)]
        return Lanes(x for part in parts for x in part) if width > 1 else parts[0]
