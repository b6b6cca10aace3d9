"""A half-precision matrix product on the tensor cores of sm_80 and later (mma.sync), for any operands.

Threads fetch through the load hooks, so this also serves convolution and unaligned rows on Hopper. A tile lies in
shared memory the way that it does in global memory, and `ldmatrix` transposes where that is needed.
"""

from __future__ import annotations

from typing import NamedTuple

from lazygrad.codegen import ir
from lazygrad.codegen.builder import Val
from lazygrad.codegen.gpu.tiles import Tiles, sum_over_tiles, zeros
from lazygrad.codegen.point import Point
from lazygrad.codegen.product import Operand, Product, typical
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Index, ceildiv
from lazygrad.graph.target import Target
from lazygrad.schedule.loop import Loop

DEPTH = 32  # of a tile
PADDING = 8  # of a row in shared memory, so that the 8 rows of a fragment fall in different banks


class Tiling(NamedTuple):
    rows: int  # of a block's tile
    columns: int
    warp_rows: int
    warp_columns: int

    @property
    def warps(self) -> tuple[int, int]:
        return self.rows // self.warp_rows, self.columns // self.warp_columns


TILINGS = (Tiling(128, 128, 64, 32), Tiling(128, 64, 64, 32), Tiling(64, 64, 32, 32), Tiling(32, 32, 16, 16))


def applies(loop: Loop, target: Target) -> bool:
    return target.backend == "cuda" and target.capability >= 80 and Product(loop).a.term.dtype.is_half


def choose_tiling(product: Product, target: Target) -> Tiling:
    batches, m, n = map(typical, (product.batches, product.m, product.n))

    def cost(t: Tiling) -> float:
        """A block pays for its area and its edges, and a multiprocessor needs two blocks to hide their loads."""
        waves = max(-(-batches * -(-m // t.rows) * -(-n // t.columns) // target.cores), 2)
        return waves * (t.rows * t.columns + 64 * (t.rows + t.columns))

    return min(TILINGS, key=cost)


class _Side(Tiles):
    def __init__(self, batch: Point, operand: Operand, name: str, start: Index, extent: int, own: int) -> None:
        super().__init__(batch, operand, operand.term.dtype, start, extent, DEPTH, 8)
        b, self.own = batch.writer, own
        self.shape = (extent, DEPTH + PADDING) if self.along_sum else (DEPTH, extent + PADDING)
        self.shared = b.array(f"tile_{name}", self.dtype, "shared", 2 * self.shape[0] * self.shape[1])
        self.address = b.shared_address(self.shared)
        self.fragments = b.array(name, dtypes.int32, "private", own // 4)

    def slot(self, step: Index, free: Index, k: Index) -> Index:
        return index.flatten((step % 2, *((free, k) if self.along_sum else (k, free))), (2, *self.shape))

    def hold(self, step: Index, first: Index, k: Index, row: Index, corner: tuple[Index, Index]) -> None:
        """Load 16 x 16 squares. Each thread names one row of the 8 x 8 quarter at `corner`, as (free, summed)."""
        b = self.batch.writer
        text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * (not self.along_sum)}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
        with b.loop("i", self.own // 16, unrolled=True) as i:
            free, summed = first + i * 16 + corner[0] * 8, k + corner[1] * 8
            slot = self.slot(step, free + row, summed) if self.along_sum else self.slot(step, free, summed + row)
            b.ptx(text, self.address + slot * 2, results=b.elements(self.fragments, i * 4, 4))


def write_gemm(b: Writer, loop: Loop) -> None:
    product = Product(loop)
    t = choose_tiling(product, b.target)
    grid = product.batches, ceildiv(product.m, t.rows), ceildiv(product.n, t.columns)
    block, thread = b.launch(index.product(grid), 32 * t.warps[0] * t.warps[1])
    which, down, across = index.unflatten(block, grid)
    y, x, high, low, row = index.unflatten(thread, (*t.warps, 2, 2, 8))
    batch = Point(b).at(product.batch, which)
    first = _Side(batch, product.a, "a", down * t.rows, t.rows, t.warp_rows)
    second = _Side(batch, product.b, "b", across * t.columns, t.columns, t.warp_columns)
    pieces = t.warp_rows // 16, t.warp_columns // 8
    sums = zeros(b, product.dtype, 4 * pieces[0] * pieces[1])
    for step in sum_over_tiles(product, thread, (first, second)):
        with b.loop("k", DEPTH // 16, unrolled=True) as k:
            first.hold(step, y * t.warp_rows, k * 16, row, (low, high))
            second.hold(step, x * t.warp_columns, k * 16, row, (high, low))
            with b.loop("i", pieces[0], unrolled=True) as i, b.loop("j", pieces[1], unrolled=True) as j:
                operands = [b.load(first.fragments, i * 4 + n) for n in range(4)]
                operands += [b.load(second.fragments, j * 2 + n) for n in range(2)]
                _multiply(b, first.dtype, operands, b.elements(sums, (i * pieces[1] + j) * 4, 4))
    b.comment("epilogue")
    top, left = first.start + y * t.warp_rows + thread % 32 // 4, second.start + x * t.warp_columns + thread % 4 * 2
    with b.loop("i", pieces[0] * 2, unrolled=True) as i, b.loop("j", pieces[1], unrolled=True) as j:
        result = b.load(sums, (i // 2 * pieces[1] + j) * 4 + i % 2 * 2 + b.lane(2))
        product.finish(batch, top + i * 8, left + j * 8 + b.lane(2), result)


def _multiply(b: Writer, dtype: dtypes.DType, operands: list[Val], sums: list[ir.Element]) -> None:
    kind = "bf16" if dtype is dtypes.bfloat16 else "f16"
    name = f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32"
    b.ptx(f"{name} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};", *operands, updated=sums)
