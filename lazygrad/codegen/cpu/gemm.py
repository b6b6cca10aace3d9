"""The CPU's matrix product, which convolution uses too.

A task owns a block of the result. For each slab of the summed axis it packs B into panels that stay in L2, then
runs a register tile down the rows and across the panels. A is read where it lies if it can be, so an image needs
no im2col buffer. The epilogue runs over the finished block while that is still in cache.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from lazygrad.codegen.cpu import registers
from lazygrad.codegen.cpu.loops import vectors
from lazygrad.codegen.ir import Reg
from lazygrad.codegen.point import Point
from lazygrad.codegen.product import Product, fetch
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Index, ceildiv, minimum, typical
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target
from lazygrad.schedule.loop import Loop, pace, spread

STRIP = 48  # rows of A that are packed at a time: a multiple of every tile height and vector width


@dataclass(frozen=True)
class Tiling:
    lanes: int
    tile_rows: int
    tile_vectors: int
    rows: int  # of a task's block
    columns: int
    depth: int  # of a slab

    @property
    def panel(self) -> int:
        return self.lanes * self.tile_vectors


def choose_tiling(product: Product, target: Target) -> Tiling:
    batches, m, n, k = map(typical, (product.batches, product.m, product.n, product.k))
    lanes = target.vector_bytes // product.dtype.itemsize
    vectors_wide = min(target.vector_registers // 8, 1 << (-(-n // lanes) - 1).bit_length())
    tile_rows = 6 if vectors_wide * 8 == target.vector_registers else 8 if vectors_wide == 1 else 12
    panel, slabs = lanes * vectors_wide, -(-k // 384)
    depth = k if slabs == 1 and k == product.k else -(-k // slabs // 16) * 16
    widest = min(max(target.l2_bytes // 2 // (depth * product.dtype.itemsize), panel), 384)

    def shares(extent: int, unit: int, most: int) -> set[int]:
        least = -(-extent // (most // unit * unit))
        return {-(-extent // (parts * unit)) * unit for parts in range(least, least + 4 * target.cores)}

    def cycles(block: tuple[int, int]) -> tuple[float, tuple[int, int]]:
        rows, columns = block
        tasks = batches * -(-m // rows) * -(-n // columns)
        each = k * (min(rows, m) * columns / (2 * lanes) + 0.7 * columns + 0.4 * min(rows, m)) + 3000
        return each * (-(-tasks // target.cores) + 0.2), block

    rows, columns = min(itertools.product(shares(m, STRIP, 12 * STRIP), shares(n, panel, widest)), key=cycles)
    return Tiling(lanes, tile_rows, vectors_wide, rows, columns, depth)


def write_gemm(b: Writer, loop: Loop) -> None:
    _Gemm(b, Product(loop)).write()


class _Gemm:
    def __init__(self, b: Writer, product: Product) -> None:
        self.b, self.product = b, product
        self.tiling = t = choose_tiling(product, b.target)
        grid = product.batches, ceildiv(product.m, t.rows), ceildiv(product.n, t.columns)
        batch, down, across = index.unflatten(b.launch(index.product(grid))[0], grid)
        self.batch = Point(b).at(product.batch, batch)
        self.top, self.left = down * t.rows, across * t.columns
        self.height, self.width = minimum(product.m - self.top, t.rows), minimum(product.n - self.left, t.columns)
        self.panel_length = (t.depth + t.lanes) * t.panel  # with room for a transposed square to run over
        self.panels = b.array("panels", product.dtype, "scratch", t.columns // t.panel * self.panel_length)
        self.sums = b.array("sums", product.dtype, "scratch", (t.rows + 1) * t.columns)

    def write(self) -> None:
        b, t, k = self.b, self.tiling, self.product.k
        with b.loop("slab", ceildiv(k, t.depth)) as slab:
            front, depth = slab * t.depth, minimum(k - slab * t.depth, t.depth)
            self.pack_b(front, depth)
            in_place = self.a_in_place(front, depth)
            with b.loop("strip", t.rows // STRIP, ceildiv(self.height, STRIP)) as strip:
                top = strip * STRIP
                read_a = in_place or self.pack_a(top, front, depth)
                tiles = ceildiv(minimum(self.height - top, STRIP), t.tile_rows)
                with b.loop("tile", STRIP // t.tile_rows, tiles) as tile, self.each_panel() as panel:
                    self.register_tile(read_a, top + tile * t.tile_rows, panel, slab, depth)
        self.epilogue()

    def each_panel(self) -> AbstractContextManager[Index]:
        return self.b.loop("panel", self.tiling.columns // self.tiling.panel, ceildiv(self.width, self.tiling.panel))

    def pack_b(self, front: Index, depth: Index) -> None:
        b, t, operand = self.b, self.tiling, self.product.b

        def get(column: Index, k: Index) -> Reg:
            return b.splat(fetch(operand, self.batch, self.left + column, front + k, self.product.dtype), t.lanes)

        def put(panel: Index, vector: Index, k: Index, value: Reg) -> None:
            b.store(self.panels, panel * self.panel_length + k * t.panel + vector * t.lanes + b.lane(t.lanes), value)

        b.comment("pack B")
        if operand.stride(operand.summed) == 1:
            with self.each_panel() as panel, b.loop("vector", t.tile_vectors) as vector:  # noqa: SIM117
                with b.loop("k", ceildiv(t.depth, t.lanes), ceildiv(depth, t.lanes)) as k:
                    first = panel * t.panel + vector * t.lanes
                    square = [get(first + n, k * t.lanes + b.lane(t.lanes)) for n in range(t.lanes)]
                    for n, value in enumerate(registers.transposed(b, square)):
                        put(panel, vector, k * t.lanes + n, value)
            return
        with b.loop("k", t.depth, depth) as k, self.each_panel() as panel:
            for vector in range(t.tile_vectors):
                put(panel, vector, k, get(panel * t.panel + vector * t.lanes + b.lane(t.lanes), k))

    def a_in_place(self, front: Index, depth: Index) -> Callable[[Index, Index], Reg] | None:
        """A reader of A where it lies, if its offset is a part for the row plus a part for the summed position."""
        b, product, operand, access = self.b, self.product, self.product.a, self.product.a.access
        if access is None or access.buffer.dtype is not product.dtype or operand.paces()[1] > 256:
            return None
        summed = {
            m: n for m, n in index.terms(access.offset).items() if any(a.variables & {*operand.summed} for a in m)
        }
        if any(a.variables & {*product.loop.outer} for monomial in summed for a in monomial):
            return None
        along = index.total(index.product(monomial) * n for monomial, n in summed.items())
        array, stride = b.buffer(access.buffer), operand.stride(operand.summed)
        if stride is None:
            table = b.array("offsets", dtypes.int64, "scratch", self.tiling.depth)
            with b.loop("k", self.tiling.depth, depth) as k:
                b.store(table, k, b.index(index.substitute(along, spread(operand.summed, front + k))))
        steps: dict[Index, Index] = {}

        def read(row: Index, k: Index) -> Reg:
            if k not in steps:
                steps[k] = b.name(b.load(table, k), array.length) if stride is None else (front + k) * stride
            start = self.batch.at(operand.free, minimum(self.top + row, product.m - 1)).index(access.offset - along)
            return b.load(array, start + steps[k])

        return read

    def pack_a(self, top: Index, front: Index, depth: Index) -> Callable[[Index, Index], Reg]:
        b, t, operand = self.b, self.tiling, self.product.a
        padded = -(-t.depth // t.lanes) * t.lanes + t.lanes
        strip = b.array("strip", self.product.dtype, "scratch", STRIP * padded)
        across, along = operand.paces()
        steps = (padded, 1) if along <= across else (1, STRIP)

        def copy(row: Index, k: Index) -> None:
            value = fetch(operand, self.batch, self.top + top + row, front + k, self.product.dtype)
            b.store(strip, row * steps[0] + k * steps[1], value)

        b.comment("pack A")
        if along <= across:
            with b.loop("row", STRIP) as row, b.loop("k", ceildiv(t.depth, t.lanes), ceildiv(depth, t.lanes)) as k:
                copy(row, k * t.lanes + b.lane(t.lanes))
        else:
            with b.loop("k", t.depth, depth) as k, b.loop("row", STRIP // t.lanes) as row:
                copy(row * t.lanes + b.lane(t.lanes), k)
        return lambda row, k: b.load(strip, (row - top) * steps[0] + k * steps[1])

    def register_tile(self, read_a: Callable[..., Reg], top: Index, panel: Index, slab: Index, depth: Index) -> None:
        b, t, lane = self.b, self.tiling, self.b.lane(self.tiling.lanes)
        places = {
            (row, vector): (top + row) * t.columns + panel * t.panel + vector * t.lanes + lane
            for row in range(t.tile_rows)
            for vector in range(t.tile_vectors)
        }
        sums = {key: b.variable("sum", b.const(0, self.product.dtype, t.lanes)) for key in places}
        unroll = next(n for n in (4, 2, 1) if t.depth % n == 0 and index.divides(n, self.product.k))
        b.comment("multiply")
        with b.loop("k", t.depth // unroll, depth // unroll) as step:
            for k in (step * unroll + n for n in range(unroll)):
                start = panel * self.panel_length + k * t.panel + lane
                right = [b.load(self.panels, start + vector * t.lanes) for vector in range(t.tile_vectors)]
                for row in range(t.tile_rows):
                    left = read_a(top + row, k)
                    for vector, value in enumerate(right):
                        b.assign(sums[row, vector], b.op(Op.FMA, left, value, b.read(sums[row, vector])))
        if slab != 0:
            with b.when(b.holds((slab - 1,))):
                for key, place in places.items():
                    b.assign(sums[key], b.read(sums[key]) + b.load(self.sums, place))
        for key, place in places.items():
            b.store(self.sums, place, b.read(sums[key]))

    def epilogue(self) -> None:
        """Vectors run along whichever axis the main result is contiguous in."""
        b, t, product = self.b, self.tiling, self.product
        offset = max(product.loop.stores, key=lambda store: store.buffer.dtype.itemsize).offset
        down = pace(offset, product.a.free[-1]) < pace(offset, product.b.free[-1])
        sides = [(t.rows, self.height), (t.columns, self.width)]
        (most, stop), (inner_most, inner_stop) = sides[::-1] if down else sides
        whole = index.divides(t.lanes, product.m if down else product.n)
        b.comment("epilogue")
        with b.loop("i", most, stop) as i:
            for j, mask in vectors(
                b, "j", inner_most, t.lanes, inner_stop // t.lanes * t.lanes if whole else inner_stop
            ):
                row, column = (j, i) if down else (i, j)
                result = b.load(self.sums, row * t.columns + column)
                product.finish(product.place(self.batch, self.top + row, self.left + column, mask), result)
