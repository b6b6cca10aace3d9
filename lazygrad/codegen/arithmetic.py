"""The elementwise primitives in terms of what a target has, with the same result on every target."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from lazygrad.codegen import ir, vector_math
from lazygrad.codegen.accuracy import within_promises
from lazygrad.codegen.builder import Builder, Val
from lazygrad.codegen.ir import Reg
from lazygrad.graph import hashes
from lazygrad.graph.dtypes import DType, bfloat16, float16, float32, float64, int16, int32, int64, uint32
from lazygrad.graph.ops import FLOAT_ONLY, Op

_NEGATING = (Op.NEG, Op.NOT, Op.ABS, Op.SUB, Op.MUL, Op.DIV, Op.SHR)  # a shift can turn a bit into 0 or -1
_NATIVE = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.WHERE})  # most of a kernel, and no rule below is about them


def compute(b: Builder, op: str, args: Sequence[Val], dtype: DType) -> Val:
    def one(*lane: Reg) -> Reg:
        result = _compute(b, op, lane, dtype)
        return b.op(ir.OPAQUE, result) if _may_negate(op, lane, dtype) else result

    if b.target.has_ptx and dtype.rank == 1:
        return b.each(one, *args)
    if b.target.has_ptx and op in _NATIVE and dtype is float32:
        return b.each(partial(b.op, op, dtype=dtype), *args)
    return b.each(lambda *lane: _compute(b, op, lane, dtype), *args)


def _may_negate(op: str, args: Sequence[Reg], dtype: DType) -> bool:
    """Whether a result of up to 32 bits may be simplified to a negation, which NVIDIA's assembler must not see.

    That of CUDA 13.0 drops one when it fuses two `max` or `min` instructions. It also fails to wrap the negation or
    the absolute value of an int16, and wider arithmetic may be narrowed to those.
    """
    if dtype.rank != 1 or not dtype.is_signed or dtype is int64 or all(x.constant is not None for x in args):
        return False
    if dtype is int16 or any(x.constant == -1 for x in args):
        return True
    return args[0].dtype is int64 if op is Op.CAST else op in _NEGATING


def _compute(b: Builder, op: str, args: Sequence[Reg], dtype: DType) -> Reg:
    x = args[0]
    if op is Op.CAST:
        return _cast(b, x, dtype)
    if op in (Op.MAX, Op.MIN):
        y = args[1]
        if dtype is float32 and b.target.has_nan_extrema:
            return b.op(op, x, y)
        if not dtype.is_floating_point or (y.constant is not None and y.constant == y.constant):
            return b.select(x < y if op is Op.MAX else y < x, y, x)
        return b.select((y < x if op is Op.MAX else x < y) | b.op(Op.NE, x, x), x, y)
    if op is Op.ABS and not dtype.is_floating_point:
        return b.select(x < 0, -x, x)
    if op in (Op.DIV, Op.REM) and not dtype.is_floating_point:
        return _divide(b, op, x, args[1])
    if op is Op.FAST_EXP2 and ((b.target.is_gpu and not b.target.has_ptx) or dtype is not float32):
        return _compute(b, Op.EXP, [x * math.log(2)], dtype)
    if op is Op.FAST_RECIPROCAL and not b.target.has_ptx:
        return _compute(b, Op.DIV, [b.const(1, dtype, x.lanes), x], dtype)
    if op in vector_math.FUNCTIONS and dtype is float32 and not b.target.is_gpu:
        return vector_math.FUNCTIONS[op](*args)
    y = b.op(op, *args, dtype=dtype)
    y = within_promises(b, op, args, y) if b.target.is_gpu else y
    if op in FLOAT_ONLY and len(args) == 1 and b.target.emulates_threads:
        # PoCL's functions cast to integers, which makes their result undefined for a NaN that its compiler can see.
        return b.select(b.op(Op.NE, x, x), x, y)
    return y


def _divide(b: Builder, op: str, x: Reg, y: Reg) -> Reg:
    """A CPU traps on a divisor of 0, and on the lowest number divided by -1."""
    if y.constant not in (None, 0, -1):
        return b.op(op, x, y)
    zero = b.op(Op.EQ, y, 0)
    negates = b.op(Op.EQ, y, -1) if y.dtype.is_signed else None
    result = b.op(op, x, b.select(zero if negates is None else zero | negates, 1, y))
    return result if op is Op.REM else b.select(zero, 0, result if negates is None else b.select(negates, -x, result))


def _cast(b: Builder, x: Reg, dtype: DType) -> Reg:
    target = b.target
    if x.dtype is dtype:
        return x
    if dtype.rank == 0:
        return b.op(Op.NE, x, 0)
    if x.dtype.is_floating_point and dtype.rank == 1 and dtype.itemsize < 4:
        return b.cast(b.cast(x, int64), dtype)  # so that it wraps, as it does in PyTorch
    if x.dtype in (float32, float64) and dtype in (int32, int64) and target.emulates_threads:
        return b.select(x < -float(dtype.lowest), b.cast(x, dtype), dtype.lowest)  # as x86 does, where GPUs saturate
    if x.dtype is bfloat16 and (wide := b.before_rounding(x)) is not None:  # a pair with zero below it is the float
        return b.bitcast(b.let(ir.PAIR, [b.const(0, float32), wide], int32, attr=bfloat16), float32)
    if x.dtype is bfloat16:
        return b.bitcast(_bits_of_half(x) << 16, float32)
    if dtype is bfloat16 and not target.converts_bfloat16:
        bits = b.bitcast(x, uint32)
        return _half_of_bits(b.select(b.op(Op.NE, x, x), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16), dtype)
    is_recast = x.lanes >= 8 and x.definition and x.definition.op in (Op.BITCAST, ir.SHUFFLE)
    if is_recast and x.dtype is int32 and dtype is int64 and "avx512f" in target.features:
        x = x ^ b.op(ir.OPAQUE, b.const(0, int32))  # LLVM 22 aborts if it widens only some lanes of a float's bits
    native = target.is_gpu or not target.features.isdisjoint({"f16c", "neon"})
    if float16 in (x.dtype, dtype) and not native:
        return _from_float16(b, x) if x.dtype is float16 else _to_float16(b, x)
    return b.cast(x, dtype)


def _bits_of_half(x: Reg) -> Reg:
    return x.builder.cast(x.builder.bitcast(x, int16), uint32)


def _half_of_bits(bits: Reg, dtype: DType) -> Reg:
    return bits.builder.bitcast(bits.builder.cast(bits, int16), dtype)


def _from_float16(b: Builder, x: Reg) -> Reg:
    """Multiplying moves the exponent, and normalizes a subnormal number on the way."""
    bits = _bits_of_half(x)
    size = b.bitcast(b.bitcast((bits & 0x7FFF) << 13, float32) * 2.0**112, uint32)
    return b.bitcast(b.select((bits & 0x7FFF) > 0x7BFF, size | 0x7F800000, size) | ((bits & 0x8000) << 16), float32)


def _to_float16(b: Builder, x: Reg) -> Reg:
    bits, size = b.bitcast(x, uint32), b.op(Op.ABS, x)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    subnormal = b.bitcast(size + 0.5, uint32) - 0x3F000000  # the addition rounds to a multiple of 2 ** -24
    finite = b.select(size < 2.0**-14, subnormal, b.select(size < 65536, normal, 0x7C00))
    return _half_of_bits(b.select(b.op(Op.NE, x, x), 0x7E00, finite) | ((bits >> 16) & 0x8000), float16)


def random_word(key: Reg, counter: Reg, word: int, wide_counter: bool) -> Reg:
    b = key.builder
    high = b.cast(counter >> 32, uint32) if wide_counter else b.const(0, uint32)
    return hashes.random_word((b.cast(key, uint32), b.cast(key >> 32, uint32)), (b.cast(counter, uint32), high), word)
