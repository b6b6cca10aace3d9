"""Common divisors and multiples, and a float's integer exponent."""

from __future__ import annotations

import math
from typing import NamedTuple

from lazygrad.core.aliasing.overlap import ELEMENTWISE
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.value import Value, where
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.pointwise.define import binary, pointwise

__all__ = ["frexp", "gcd", "lcm", "_IntegerMethods"]

_FORMATS = {dtypes.float32: (dtypes.int32, 23, 0xFF), dtypes.float64: (dtypes.int64, 52, 0x7FF)}


def _gcd(a: Value, b: Value) -> Value:
    """Euclid's method. Each step takes the nearer remainder, and so at least halves it."""
    if a.dtype.rank != 1:
        raise NotImplementedError(f"expected integers, not {a.dtype.name}")
    a, b = abs(a), abs(b)
    for _ in range(math.ceil(8 * a.dtype.itemsize / math.log2(1 + math.sqrt(2))) + 2):
        rest = abs(m.fmod(a, where(b.eq(0), 1, b)))
        a, b = where(b.eq(0), a, b), where(b > 0, m.minimum(rest, b - rest), rest)
    return a


gcd = binary(pointwise(name="gcd")(_gcd))


@binary
@pointwise()
def lcm(a: Value, b: Value) -> Value:
    divisor = _gcd(a, b)
    return abs(m.quotient(a, where(divisor.eq(0), 1, divisor)) * b)


class Frexp(NamedTuple):
    mantissa: Tensor
    exponent: Tensor


@composite
def _frexp(given: Value) -> tuple[Value, Value]:
    if not given.dtype.is_floating_point:
        raise RuntimeError(f"expected floats, not {given.dtype.name}")
    x = given.wide()
    integer, digits, field = _FORMATS[x.dtype]
    lift = where(abs(x) < 2.0 ** (1 - field // 2), digits, 0).to(integer)  # which makes a subnormal normal
    bits, half = m.bitcast(where(lift > 0, x * 2.0**digits, x), integer), field // 2 - 1
    is_plain = x.ne(0) & (abs(x) < math.inf)
    exponent = where(is_plain, ((bits >> digits) & field) - half - lift, 0).to(dtypes.int32)
    mantissa = where(is_plain, m.bitcast((bits & ~(field << digits)) | (half << digits), x.dtype), x)
    mantissa = build.with_gradient(mantissa, lambda g, _, x, e: [g / m.power(2, e.to(g.dtype))], x, exponent)
    return mantissa.to(given.dtype), exponent


@common_keywords
def frexp(input: Tensor) -> Frexp:
    return Frexp(*_frexp(input))


class _IntegerMethods:
    frexp = frexp
    gcd, gcd_ = with_inplace(gcd, ELEMENTWISE)
    lcm, lcm_ = with_inplace(lcm, ELEMENTWISE)
