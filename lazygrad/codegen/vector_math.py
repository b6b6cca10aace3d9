"""Float32 functions as polynomials, since LLVM would call the C library once for each lane.

The coefficients are minimax fits over the ranges given below, highest power first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from lazygrad.codegen.ir import Reg
from lazygrad.graph.dtypes import float32, int32
from lazygrad.graph.ops import Op

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits

_EXP = (0.0013814559, 0.008368735, 0.04166839, 0.16666521, 0.49999994)  # (exp r - 1 - r) / r², |r| < ln 2 / 2
_LOG = (-0.076363176, 0.12763658, -0.13160501, 0.14201504, -0.166233, 0.20001236, -0.25000823, 0.3333333, -0.5)
_TANH = (-0.0057170447, 0.020650586, -0.053743497, 0.13331491, -0.33333284)  # (tanh x / x - 1) / x², in x² < 0.625²
_ERF = (-0.00060218084, 0.0049996017, -0.026771285, 0.11281955, -0.37612507, 0.12837915)  # erf x / x - 1, in x² < 0.92²
_LOG_ERFC = (-1.50676215e-05, 0.00035852764, -0.003777634, 0.024028279, -0.10652492, -0.63498884, -0.12868588)


def _fma(a: Reg, b: Reg | float, c: Reg | float) -> Reg:
    return a.builder.op(Op.FMA, a, b, c)


def _polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    total = _fma(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        total = _fma(total, x, coefficient)
    return total


def _exp_parts(x: Reg) -> tuple[Reg, Reg]:
    """`exp(x)` as a number near 1, and the power of two to scale it by."""
    shifted = _fma(x, 1 / math.log(2), _ROUNDER)
    power = shifted - _ROUNDER
    r = _fma(power, -_LN2_LOW, _fma(power, -_LN2_HIGH, x))
    return _fma(_polynomial(r, _EXP), r * r, r) + 1, x.builder.bitcast(shifted, int32) - 0x4B400000


def _two_to(power: Reg) -> Reg:
    return power.builder.bitcast((power + 127) << 23, float32)


def exp(x: Reg) -> Reg:
    b, vanishes = x.builder, x < -104
    near_one, power = _exp_parts(b.select(vanishes, 0, b.select(x > 89, 89, x)))
    half = power >> 1  # two steps reach the subnormal numbers and infinity
    return b.select(vanishes, 0, near_one * _two_to(half) * _two_to(power - half))


def _moderate_exp(x: Reg) -> Reg:
    near_one, power = _exp_parts(x)
    return near_one * _two_to(power)


def log(x: Reg) -> Reg:
    b, subnormal = x.builder, x < 2.0**-126
    bits = b.bitcast(b.select(subnormal, x * 2.0**23, x), int32)
    exponent = (bits - 0x3F3504F3) >> 23  # of the power of two that brings x between sqrt(1/2) and sqrt(2)
    f = b.bitcast(bits - (exponent << 23), float32) - 1
    power = b.cast(b.select(subnormal, exponent - 23, exponent), float32)
    result = _fma(power, _LN2_HIGH, _fma(_polynomial(f, _LOG), f * f, power * _LN2_LOW) + f)
    special = b.select(x < 0, math.nan, b.select(b.op(Op.EQ, x, 0), -math.inf, x))
    return b.select((x > 0) & (x < math.inf), result, special)


def tanh(x: Reg) -> Reg:
    b, square = x.builder, x * x
    size = b.op(Op.ABS, x)
    large = b.op(Op.SUB, 1, b.op(Op.DIV, 2, _moderate_exp(b.select(size > 10, 10, size) * 2) + 1))
    small = _fma(_polynomial(square, _TANH) * square, size, size)
    return b.op(Op.COPYSIGN, b.select(size < 0.625, small, large), x)


def erf(x: Reg) -> Reg:
    b = x.builder
    size = b.op(Op.ABS, x)
    t = b.select(size > 4, 4, size)
    large = b.op(Op.SUB, 1, _moderate_exp(_fma(_polynomial(t, _LOG_ERFC), t, -t)))
    return b.op(Op.COPYSIGN, b.select(size < 0.92, _fma(_polynomial(x * x, _ERF), size, size), large), x)


FUNCTIONS: dict[str, Callable[[Reg], Reg]] = {Op.EXP: exp, Op.LOG: log, Op.TANH: tanh, Op.ERF: erf}
