"""The gamma function's logarithm and its derivatives, and other functions that few models need."""

from __future__ import annotations

import math

from lazygrad.core.aliasing.overlap import ELEMENTWISE
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.value import Value, float_type, where
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.pointwise.define import binary, pointwise, unary

__all__ = ["digamma", "heaviside", "lgamma", "logaddexp2", "nextafter", "sinc", "_SpecialMethods"]

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # the even ones, from the second
_SAME_WIDTH = {2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}


def _raised(x: Value) -> tuple[Value, list[tuple[Value, Value]]]:
    """Shift a small `x` up to where Stirling's series is accurate. Also gives each step of 1 as (start, is taken)."""
    count = 10 if x.dtype is dtypes.float64 else 4
    return where(x < count, x + count, x), [(x + i, x < count) for i in range(count)]


def _series(z: Value, terms: list[float]) -> Value:
    """The sum of `terms[k] / z ** (2 * k)`."""
    total = build.zeros_like(z)
    for term in reversed(terms):
        total = total / (z * z) + term
    return total


def _reflected(x: Value) -> tuple[Value, Value]:
    """The parts of the reflection formula for a negative `x`: `1 - x`, and `pi * x` reduced to [-pi/2, pi/2]."""
    return where(x < 0, 1 - x, x), math.pi * where(x < 0, x - m.rint(x), 0.5)


def log_gamma(x: Value) -> Value:
    positive, angle = _reflected(x)
    z, steps = _raised(positive)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    stirling = (z - 0.5) * (m.log(z) - 1) + (math.log(math.tau) - 1) / 2 + _series(z, terms) / z
    factors = [where(taken, start, 1) for start, taken in steps]
    result = where(positive.eq(1) | positive.eq(2), 0, stirling - m.log(math.prod(factors[1:], start=factors[0])))
    result = where(x < 0, math.log(math.pi) - m.log(abs(m.sin(angle))) - result, result)
    return build.with_gradient(where(abs(x).eq(math.inf), math.inf, result), lambda g, _, x: [g * _digamma(x)], x)


def _digamma(x: Value) -> Value:
    positive, angle = _reflected(x)
    z, steps = _raised(positive)
    result = m.log(z) - 0.5 / z - _series(z, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]) / (z * z)
    for start, taken in steps:
        result = result - where(taken, 1 / where(start.eq(0), x, start), 0)  # a zero keeps its sign
    result = where(x < 0, where(angle.eq(0), math.nan, result - math.pi / m.tan(angle)), result)
    return build.with_gradient(result, lambda g, _, x: [g * _trigamma(x)], x)


def _trigamma(x: Value) -> Value:
    positive, angle = _reflected(x)
    z, steps = _raised(positive)
    result = (1 + (0.5 + _series(z, list(_BERNOULLI)) / z) / z) / z
    for start, taken in steps:
        result = result + where(taken, 1 / (start * start), 0)
    return where(x < 0, math.pi**2 / (m.sin(angle) * m.sin(angle)) - result, result)


lgamma = unary(pointwise(float_type, "lgamma")(log_gamma))
digamma = unary(pointwise(float_type, "digamma")(_digamma))


@unary
@pointwise(float_type)
def sinc(x: Value) -> Value:
    angle = math.pi * where(x.eq(0), 1, x)
    return where(x.eq(0), 1, m.sin(angle) / angle)


@binary
@pointwise(float_type)
def logaddexp2(a: Value, b: Value) -> Value:
    def gradient(g: Value, _: Value, a: Value, b: Value) -> list[Value]:
        return [g / (1 + m.power(2, b - a)), g / (1 + m.power(2, a - b))]

    gap = where(a.eq(b), 0, abs(a - b))
    return build.with_gradient(m.maximum(a, b) + m.log1p(m.power(2, -gap)) / math.log(2), gradient, a, b)


@pointwise()
def _heaviside(x: Value, at_zero: Value) -> Value:
    return where(x.eq(0), at_zero, x > 0)


@common_keywords
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    if input.dtype is not values.dtype:
        raise RuntimeError(f"heaviside: the dtypes must be the same, not {input.dtype.name} and {values.dtype.name}")
    return _heaviside(input, values)


@binary
@composite
def nextafter(x: Value, toward: Value) -> Value:
    """The next float after `input` in the direction of `other`, found by adding 1 or -1 to its bits."""
    dtype = float_type(x, toward)
    x, toward, integer = x.to(dtype), toward.to(dtype), _SAME_WIDTH[dtype.itemsize]
    a, b = x.wide(), toward.wide()
    start = where(a.eq(0), m.copysign(0.0, b).to(dtype), x)
    moved = m.bitcast((m.bitcast(start, integer) + where(a.eq(0) | (a < b).eq(a > 0), 1, -1)).to(integer), dtype)
    result = where(m.isnan(a) | m.isnan(b), math.nan, where(a.eq(b), toward, moved))
    return build.with_gradient(result, lambda g, _, x, toward: [where(x.wide().ne(toward.wide()), g, 0)], x, toward)


class _SpecialMethods:
    digamma, digamma_ = with_inplace(digamma, ELEMENTWISE)
    heaviside, heaviside_ = with_inplace(heaviside, ELEMENTWISE)
    lgamma, lgamma_ = with_inplace(lgamma, ELEMENTWISE)
    logaddexp2 = logaddexp2
    nextafter, nextafter_ = with_inplace(nextafter, ELEMENTWISE)
    sinc, sinc_ = with_inplace(sinc, ELEMENTWISE)
