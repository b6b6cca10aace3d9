"""The end of a product's tile. A thread holds pairs of columns, and its warp trades them for 16-byte runs."""

from __future__ import annotations

from lazygrad.codegen import ir
from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.warps import unpacked
from lazygrad.codegen.product import Product
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Index
from lazygrad.graph.target import MMA_WARP
from lazygrad.schedule import terms
from lazygrad.schedule.loop import bulk
from lazygrad.schedule.tuning.operands import run_length
from lazygrad.schedule.tuning.results import result_runs

BOX = 64  # columns of a warp's 16 rows that are finished together, in two halves
STAGING = 640  # floats of a warp: half a box, padded so that its lines fall in different banks
MAX_EARLY_LOADS = 2
WARP_BYTES = STAGING * 4  # of shared memory


class Epilogue:
    def __init__(self, b: Writer, product: Product, warp: Index, member: Index, columns: int, warps: int = 8) -> None:
        self.b, self.product, self.member, self.first = b, product, member, warp * STAGING
        self.columns = columns
        self.staging = b.array("staging", dtypes.float32, "shared", warps * STAGING)
        loop, places = product.loop, bulk(product.loop)
        self.down, self.lanes = result_runs(loop, product.a.free, product.b.free)
        outside = set(terms.walk((store.value for store in product.stores), {product.term}))
        self.loads = [x for x in loop.find(terms.LOAD) if x in outside and not x.sources and x.attr.place in places]
        wide = (x for x in self.loads if self.lanes == 8 and x.dtype.is_half and not x.attr.mask and not self.down)
        early = [x for x in wide if run_length(x.attr.offset, product.b.free, 8) == 8][:MAX_EARLY_LOADS]
        self.early = {x: b.array("early", dtypes.int32, "private", 16) for x in early}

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
        held = b.array("held", dtypes.float32, "private", 32)
        b.comment("epilogue")
        with b.loop("box", boxes) as box:
            corner = self.corner(top, left, box)
            room = self.columns - (corner[1] - left)  # the last box may reach into the next tile
            halves = [self.points(batch, *corner, room, half) for half in range(2)]
            self.give_early(halves[0] + halves[1])
            if self.early and boxes > 1:
                with b.when(b.holds((boxes - 2 - box,))):
                    self.load_early(batch, top, left, b.guarded(box + 1, boxes))
            self.pick(held, sums, box, range(boxes))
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

    def pick(self, held: ir.Array, sums: ir.Array, box: Index, boxes: range) -> None:
        """Copy one box of the sums to `held`. It branches, since registers cannot be indexed at run time."""
        b, middle = self.b, len(boxes) // 2
        if middle:
            for is_early in b.branches(b.holds((boxes[middle] - 1 - box,))):
                self.pick(held, sums, box, boxes[:middle] if is_early else boxes[middle:])
            return
        with b.loop("i", min(index.high(sums.length) - boxes[0] * 32, 32), unrolled=True) as i:
            b.store(held, i, b.load(sums, boxes[0] * 32 + i))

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
