"""Float32 functions as polynomials, since LLVM would call the C library once for each lane.

The coefficients are minimax fits over the ranges given below, highest power first. Nothing relies on an FMA being
fused: where float32 has too few digits without one, the work is done in float64. docs/backends.md lists the errors.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lazygrad.codegen.ir import READ, Reg
from lazygrad.graph.dtypes import float32, float64, int32, int64, uint8
from lazygrad.graph.ops import Op

# Constants in two parts. The first has so few bits that its product with a count of periods is exact.
# Both are positive, so they do not cancel for an infinite count, nor change the sign of a zero.
_LN2_HIGH = math.floor(math.log(2) * 2**15) / 2**15
_LN2_LOW = math.log(2) - _LN2_HIGH
_PI_HIGH = math.floor(math.pi * 2**24) / 2**24
_PI_LOW = math.pi - _PI_HIGH + 1.2246467991473532e-16  # the last term is what `math.pi` lacks
_LARGEST_ANGLE = 2.0**26

# Adding one of these leaves the nearest integer in the low bits.
_ROUNDER = 1.5 * 2**23
_WIDE_ROUNDER = 1.5 * 2**52

_EXP = (0.0013814559, 0.008368735, 0.04166839, 0.16666521, 0.49999994, 1, 1)  # exp r, for |r| < ln 2 / 2
_EXPM1 = (0.001386876, 0.008366302, 0.041667458, 0.16666546, 0.49999997)  # (exp r - 1 - r) / r², likewise
_EXP2 = (0.0018670083, 0.00901734, 0.055799637, 0.24016455, 0.6931513, 1)  # 2 ** r, for 0 <= r <= 1
# (log(1 + f) - f) / f², for 1 + f between sqrt(1/2) and sqrt(2)
_LOG = (-0.076363176, 0.12763658, -0.13160501, 0.14201504, -0.166233, 0.20001236, -0.25000823, 0.3333333, -0.5)
# log(erfc x) / x + 1, for 0 < x < 3.95
_LOG_ERFC = (-3.978534e-5, 3.7523176e-4, -1.2380778e-3, -2.2115775e-4, 0.019330297, -0.1028166, -0.6366163, -0.1283792)

# In float64. 2 ** r for |r| < 1/2; 2 atanh s / (s ln 2) in s² < 0.1716²; sin r / r in r² < (pi/2)².
_WIDE_EXP2 = (0.0001535336264, 0.001339887447, 0.009618437355, 0.05550332471, 0.2402264791, 0.6931472029, 1)
_WIDE_LOG2 = (0.3407389219396, 0.4116722779557, 0.5770835909867, 0.9617966733303, 2.88539008179)
_WIDE_SIN = (2.605761665853e-06, -0.0001980959479714, 0.008333066142744, -0.1666665954673, 1)


def _fma(a: Reg, b: Reg | float, c: Reg | float) -> Reg:
    return a.builder.op(Op.FMA, a, b, c)


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = _fma(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        total = _fma(total, x, coefficient)
    return total


def _at_most(x: Reg, limit: float) -> Reg:
    """One instruction, which keeps a NaN."""
    return x.builder.select(x > limit, limit, x)


def _at_least(x: Reg, limit: float) -> Reg:
    return x.builder.select(x < limit, limit, x)


def _two_to(exponent: Reg) -> Reg:
    """The float whose exponent field is the low bits of another's."""
    b = exponent.builder
    integer, digits = (int32, 23) if exponent.dtype is float32 else (int64, 52)
    return b.bitcast(b.bitcast(exponent, integer) << digits, exponent.dtype)


# Exponentials


def _split_off_ln2(x: Reg, bias: int) -> tuple[Reg, Reg]:
    """For x = k ln 2 + r: r, and a float with `k + bias` in its low bits."""
    exponent = _fma(x, 1 / math.log(2), _ROUNDER + bias)
    k = exponent - (_ROUNDER + bias)
    return _fma(k, -_LN2_LOW, _fma(k, -_LN2_HIGH, x)), exponent


def exp(x: Reg) -> Reg:
    """It scales in two steps, to reach the subnormal numbers and infinity. At the lower limit both factors are 0."""
    b = x.builder
    r, exponent = _split_off_ln2(_at_least(_at_most(x, 89), -176), 2 * 127)
    both = b.bitcast(exponent, int32)
    first = both >> 1 << 23
    return _polynomial(r, _EXP) * b.bitcast(first, float32) * b.bitcast((both << 23) - first, float32)


def fast_exp2(x: Reg) -> Reg:
    x = _at_least(_at_most(x, 128), -127)  # the exponent fields of infinity and of 0
    whole = _floor(x)
    return _polynomial(x - whole, _EXP2) * _two_to(whole + (_ROUNDER + 127))


def _floor(x: Reg) -> Reg:
    """The floor of a small number. SSE2 has no instruction for it."""
    b = x.builder
    if not b.target.features.isdisjoint({"sse4.1", "neon"}):
        return b.op(Op.FLOOR, x)
    nearest = x + _ROUNDER - _ROUNDER
    return b.select(x < nearest, nearest - 1, nearest)


def _small_expm1(r: Reg) -> Reg:
    return _fma(_polynomial(r, _EXPM1), r * r, r)


def expm1(x: Reg) -> Reg:
    b = x.builder
    r, exponent = _split_off_ln2(_at_least(_at_most(x, 89), -20), 126)
    half = _two_to(exponent)  # of the scale, which itself could overflow before the result does
    return b.select(b.op(Op.ABS, x) < 2.0**-25, x, _fma(_small_expm1(r), half, half - 0.5) * 2)


def _rough_expm1(x: Reg) -> Reg:
    """For tanh and erf. It loses digits as |x| grows, but more slowly than they flatten out."""
    exponent = _fma(x, 1 / math.log(2), _ROUNDER + 127)
    r, scale = _fma(exponent - (_ROUNDER + 127), -math.log(2), x), _two_to(exponent)
    return _fma(_small_expm1(r), scale, scale - 1)


def tanh(x: Reg) -> Reg:
    b = x.builder
    e = _rough_expm1(_at_most(b.op(Op.ABS, x), 10) * 2)
    return b.op(Op.COPYSIGN, e / (e + 2), x)


def erf(x: Reg) -> Reg:
    b = x.builder
    size = _at_most(b.op(Op.ABS, x), 4)
    return b.op(Op.COPYSIGN, _rough_expm1(_fma(_polynomial(size, _LOG_ERFC), size, -size)), x)


# Logarithms and powers


def _split_off_exponent(x: Reg) -> tuple[Reg, Reg]:
    """For x = (1 + f) 2 ** k, with 1 + f between sqrt(1/2) and sqrt(2): f and k.

    If x is not positive and finite, then k is its logarithm, which absorbs whatever is made of f.
    """
    b, subnormal = x.builder, x < 2.0**-126
    bits = b.bitcast(b.select(subnormal, x * 2.0**23, x), int32)
    exponent = (bits - 0x3F3504F3) >> 23
    f = b.bitcast(bits - (exponent << 23), float32) - 1
    k = b.cast(b.select(subnormal, exponent - 23, exponent), float32)
    special = b.select(x < 0, math.nan, b.select(b.op(Op.EQ, x, 0), -math.inf, x))
    return f, b.select((x > 0) & (x < math.inf), k, special)


def log(x: Reg, correction: Reg | None = None) -> Reg:
    f, k = _split_off_exponent(x)
    low = k * _LN2_LOW if correction is None else _fma(k, _LN2_LOW, correction)
    return _fma(k, _LN2_HIGH, _fma(_polynomial(f, _LOG), f * f, low) + f)


def log1p(x: Reg) -> Reg:
    b, rounded = x.builder, x + 1
    lost = b.select(rounded < 2.0**24, (x - (rounded - 1)) / _at_least(rounded, 2.0**-24), 0)
    return b.op(Op.COPYSIGN, log(rounded, lost), x)


def _wide_log2(x: Reg) -> Reg:
    f, k = (x.builder.cast(part, float64) for part in _split_off_exponent(x))
    s = f / (f + 2)
    return _fma(_polynomial(s * s, _WIDE_LOG2), s, k)


def log2(x: Reg) -> Reg:
    return x.builder.cast(_wide_log2(x), float32)


def log10(x: Reg) -> Reg:
    return x.builder.cast(_wide_log2(x) * math.log10(2), float32)


def power(x: Reg, y: Reg) -> Reg:
    b, base = x.builder, x.builder.op(Op.ABS, x)
    z = _at_least(_at_most(_wide_log2(base) * b.cast(y, float64), 200), -200)
    exponent = z + (_WIDE_ROUNDER + 1023)
    size = b.cast(_polynomial(z - (exponent - (_WIDE_ROUNDER + 1023)), _WIDE_EXP2) * _two_to(exponent), float32)

    count = b.op(Op.ABS, y)
    count = b.select(count < 2.0**24, count, 2.0**24)  # all larger floats are even too
    whole = b.cast(count, int32)
    signed = b.bitcast(b.bitcast(size, int32) | (b.bitcast(x, int32) & (whole << 31)), float32)
    root = b.select((x < 0) & (x > -math.inf), math.nan, size)
    result = b.select(b.op(Op.EQ, b.cast(whole, float32), count), signed, root)

    endless = b.op(Op.EQ, base, 1) & b.op(Op.EQ, b.op(Op.ABS, y), math.inf)
    return b.select(b.op(Op.EQ, y, 0) | b.op(Op.EQ, x, 1) | endless, 1, result)


# Sines


def _wave(op: Op, x: Reg, phase: float) -> Reg:
    """sin(x + phase pi). The C library takes the few angles that need more digits of pi."""
    b, angle = x.builder, x.builder.cast(x, float64)
    rounded = (_fma(angle, 1 / math.pi, phase) + _WIDE_ROUNDER) if phase else _fma(angle, 1 / math.pi, _WIDE_ROUNDER)
    turns = rounded - _WIDE_ROUNDER - phase
    r = _fma(turns, -_PI_LOW, _fma(turns, -_PI_HIGH, angle))
    wave = b.bitcast(_polynomial(r * r, _WIDE_SIN) * r, int64) ^ (b.bitcast(rounded, int64) << 63)
    usual, huge = b.cast(b.bitcast(wave, float64), float32), b.op(Op.ABS, x) > _LARGEST_ANGLE
    with _beside(usual):
        result = b.variable(op, usual)
        with b.when(_any(huge)):
            # The call takes a fresh read, or the builder would move it out of the branch.
            b.assign(result, b.select(huge, b.op(op, b.here(READ, x)), usual))
        return b.read(result)


@contextmanager
def _beside(x: Reg) -> Iterator[None]:
    """Writes in the block that computes x, so that a branch leaves the same loops that its operands have left."""
    b = x.builder
    blocks, known = b.blocks, b.known
    b.blocks, b.known = blocks[: x.depth + 1], known[: x.depth + 1]
    yield
    b.blocks, b.known = blocks, known


def _any(mask: Reg) -> Reg:
    b = mask.builder
    if mask.lanes == 1:
        return mask
    eights = [b.shuffle(mask, mask, [(i + j) % mask.lanes for j in range(8)]) for i in range(0, mask.lanes, 8)]
    return b.op(Op.NE, b.let(Op.BITCAST, (functools.reduce(operator.or_, eights),), uint8), 0)


def sin(x: Reg) -> Reg:
    return _wave(Op.SIN, x, 0)


def cos(x: Reg) -> Reg:
    return _wave(Op.COS, x, 0.5)


FUNCTIONS: dict[str, Callable[..., Reg]] = {
    Op.FAST_EXP2: fast_exp2,
    Op.EXP: exp,
    Op.EXPM1: expm1,
    Op.TANH: tanh,
    Op.ERF: erf,
    Op.LOG: log,
    Op.LOG1P: log1p,
    Op.LOG2: log2,
    Op.LOG10: log10,
    Op.POW: power,
    Op.SIN: sin,
    Op.COS: cos,
}
