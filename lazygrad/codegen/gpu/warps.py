"""A warp's instructions for the tensor cores of sm_80 and later.

A product's result is a grid of 16 x 8 pieces. Of each piece, a thread holds two neighbours in row `member // 4`,
from column `member % 4 * 2` on, and the two that lie 8 rows below them. Hopper's wgmma keeps that layout.
"""

from __future__ import annotations

from collections.abc import Sequence

from lazygrad.codegen import ir
from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.schedule.loop import count
from lazygrad.schedule.tuning.operands import Operand

KINDS = {dtypes.bfloat16: "bf16", dtypes.float16: "f16", dtypes.float32: "tf32"}


def copy_run(batch: ElementEmitter, operand: Operand, free: Index, summed: Index, address: Index) -> None:
    """Start 16 bytes of an operand that `is_in_runs` on their way to shared memory, or zeros if they lie outside."""
    b, access = batch.writer, operand.padded_access
    assert access
    unit = 1 if operand.along_sum else 16 // operand.term.dtype.itemsize
    free = b.clamped(free // unit, count(operand.free) // unit) * unit  # past the end of this axis, anything will do
    point = batch.at(operand.free, free).at(operand.summed, summed)
    inside = b.holds((*map(point.index, access.mask), batch.index(operand.length) - 1 - summed))
    # A copy of no bytes reads nothing, but tools that follow copies still go to its address.
    source = ir.Element(b.buffer(access.buffer), b.select(inside, b.index(point.index(access.offset)), 0))
    nbytes = 16 if inside is None else b.op(Op.WHERE, inside, 16, 0, dtype=dtypes.int32)
    b.ptx("copy_run", "cp.async.cg.shared.global [%0], [%1], 16, %2;", address, source, nbytes)


def load_matrices(b: Writer, fragments: ir.Array, first: Index, address: Index, transposed: bool) -> None:
    """Four squares of 8 lines of 16 bytes, from shared memory. Each thread gives the address of one line."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{%0, %1, %2, %3}}, [%4];"
    b.ptx("load_matrices", text, address, results=b.span(fragments, first, 4))


def store_matrices(b: Writer, address: Index, words: Sequence[Val], transposed: bool) -> None:
    """The reverse of `load_matrices`, on sm_90 and later."""
    text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 [%0], {{%1, %2, %3, %4}};"
    b.ptx("store_matrices", text, address, *words)


def multiply(b: Writer, dtype: DType, left: Sequence[Val], right: Sequence[Val], sums: ir.Span) -> None:
    """Add to one piece the product over 32 bytes of the summed axis."""
    name = f"mma.sync.aligned.m16n8k{32 // dtype.itemsize}.row.col.f32.{KINDS[dtype]}.{KINDS[dtype]}.f32"
    text = f"{name} {{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
    b.ptx("mma", text, *left, *right, updated=sums)


def multiply_doubles(b: Writer, left: Sequence[Val], right: Sequence[Val], sums: ir.Array, first: Index) -> None:
    """Add to the piece at `first` the product over 8 terms, whose fragments lie as those of TF32 do."""
    if b.target.float64_mma_rows == 16:
        text = "m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        return b.ptx("mma", f"mma.sync.aligned.{text}", *left, *right, updated=b.span(sums, first, 4))
    text = "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
    for square, x in enumerate(left):
        b.ptx("mma", text, x, right[square // 2], updated=b.span(sums, first + square % 2 * 2, 2))


def registers(b: Writer, array: ir.Array, first: Index, count: int) -> list[Val]:
    return [b.load(array, first + n) for n in range(count)]


def as_operand(b: Writer, sums: ir.Array, dtype: DType, length: int) -> ir.Array:
    """Round a result, so that it can be the left operand of another product. Each thread has the right elements."""
    fragments = b.array("fragments", dtypes.int32, "private", length // 2)
    with b.loop("i", length // 2, unrolled=True) as i:
        b.store(fragments, i, b.let(ir.PAIR, registers(b, sums, i * 2, 2), dtypes.int32, attr=dtype))
    return fragments


def unpacked(b: Writer, words: Lanes, dtype: DType) -> Lanes:
    """The half-precision numbers in some int32s."""
    return Lanes(b.bitcast(b.cast(half, dtypes.int16), dtype) for word in words for half in (word, word >> 16))
