"""Complex arithmetic on pairs of real values. It is what the complex primitives mean.

The inverse functions and `tanh` follow Kahan, "Branch Cuts for Complex Elementary Functions", so the sign of a zero
picks the side of a cut.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where

_TANH_IS_FLAT = 20  # beyond it, tanh rounds to 1 in every dtype


@dataclass(frozen=True, eq=False)
class Pair:
    """A complex number as its two parts, which are graph values or a kernel's registers."""

    re: Any
    im: Any

    def __iter__(self) -> Iterator[Any]:
        return iter((self.re, self.im))

    def __neg__(self) -> Pair:
        return Pair(-self.re, -self.im)

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.re + other.re, self.im + other.im)

    def __sub__(self, other: Pair) -> Pair:
        return Pair(self.re - other.re, self.im - other.im)

    def __mul__(self, other: Pair) -> Pair:
        return product(lambda a, b: a * b, self, other)

    def map(self, function: Callable[[Any], Any]) -> Pair:
        return Pair(function(self.re), function(self.im))

    def scaled(self, factor: Any) -> Pair:
        return Pair(self.re * factor, self.im * factor)

    def conj(self) -> Pair:
        return Pair(self.re, -self.im)

    def swapped(self) -> Pair:
        """`i * conj(z)`. Between two swaps, `sinh` is `sin`, and a Fourier transform is its inverse."""
        return Pair(self.im, self.re)


def product(times: Callable[[Any, Any], Any], a: Pair, b: Pair) -> Pair:
    """The complex form of a real product, such as that of two matrices."""
    return Pair(times(a.re, b.re) - times(a.im, b.im), times(a.re, b.im) + times(a.im, b.re))


def choose(condition: Value, a: Pair, b: Pair) -> Pair:
    return Pair(where(condition, a.re, b.re), where(condition, a.im, b.im))


def side_by_side(z: Pair) -> Value:
    """The two parts along a new last axis."""
    result = build.full((*z.re.shape, 2), 0, z.re.dtype)
    for place, part in enumerate(z):
        result = build.update_axis(result, build.unsqueeze(part, part.ndim), part.ndim, place)
    return result


def is_zero(z: Pair) -> Value:
    return z.re.eq(0) & z.im.eq(0)


def _divide(a: Pair, b: Pair) -> Pair:
    """Smith's method, which squares nothing and so does not overflow early."""
    is_flat = abs(b.re) >= abs(b.im)
    top, (large, small) = choose(is_flat, a, Pair(a.im, -a.re)), choose(is_flat, b, Pair(b.im, -b.re))
    ratio = where(large.eq(0), small, small / large)
    size = where(is_zero(b), 0, large + small * ratio)
    return Pair((top.re + top.im * ratio) / size, (top.im - top.re * ratio) / size)


def _times_sine(size: Value, angle: Value) -> Value:
    """A real argument has a real result, even an infinite one."""
    return where(angle.eq(0), angle * m.copysign(1, size), size * m.sin(angle))


def _exp(z: Pair) -> Pair:
    size = m.exp(z.re)
    return Pair(size * m.cos(z.im), _times_sine(size, z.im))


def _expm1(z: Pair) -> Pair:
    half = m.sin(z.im * 0.5)
    return Pair(m.expm1(z.re) * m.cos(z.im) - 2 * half * half, _exp(z).im)


def _log(z: Pair) -> Pair:
    size, large, small = m.hypot(*z), m.maximum(abs(z.re), abs(z.im)), m.minimum(abs(z.re), abs(z.im))
    near_one = 0.5 * m.log1p((large - 1) * (large + 1) + small * small)
    return Pair(where(abs(size - 1) < 0.25, near_one, m.log(size)), m.atan2(z.im, z.re))


def _log1p(z: Pair) -> Pair:
    near_zero = 0.5 * m.log1p(z.re * (z.re + 2) + z.im * z.im)
    is_small = m.maximum(abs(z.re), abs(z.im)) < 0.5
    return Pair(where(is_small, near_zero, m.log(m.hypot(z.re + 1, z.im))), m.atan2(z.im, z.re + 1))


def _sqrt(z: Pair) -> Pair:
    large = m.sqrt(abs(z.re) * 0.5 + m.hypot(*z) * 0.5)
    small = where(large.eq(0), 0, abs(z.im) / (2 * large))
    re, im = choose(z.re < 0, Pair(small, large), Pair(large, small))
    return choose(abs(z.im).eq(math.inf), Pair(math.inf, z.im), Pair(re, m.copysign(im, z.im)))


def _power(base: Pair, exponent: Pair) -> Pair:
    result = choose(is_zero(base) & (exponent.re > 0), Pair(0, 0), _exp(exponent * _log(base)))
    return choose(is_zero(exponent), Pair(1, 0), result)


def _sinh(z: Pair) -> Pair:
    return Pair(m.sinh(z.re) * m.cos(z.im), _times_sine(m.cosh(z.re), z.im))


def _cosh(z: Pair) -> Pair:
    return Pair(m.cosh(z.re) * m.cos(z.im), _times_sine(m.sinh(z.re), z.im))


def _tanh(z: Pair) -> Pair:
    slope, rise = m.tan(z.im), m.sinh(z.re)
    steep = 1 + slope * slope
    size = 1 + steep * rise * rise
    far = Pair(m.copysign(1, z.re), 4 * slope / steep * m.exp(-2 * abs(z.re)))
    return choose(abs(z.re) > _TANH_IS_FLAT, far, Pair(steep * m.cosh(z.re) * rise / size, slope / size))


def _roots_around_one(z: Pair) -> tuple[Pair, Pair]:
    return _sqrt(Pair(1 - z.re, -z.im)), _sqrt(Pair(1 + z.re, z.im))


def _asin(z: Pair) -> Pair:
    below, above = _roots_around_one(z)
    return Pair(m.atan2(z.re, (below * above).re), m.asinh((below.conj() * above).im))


def _acos(z: Pair) -> Pair:
    below, above = _roots_around_one(z)
    return Pair(2 * m.atan2(below.re, above.re), m.asinh((above.conj() * below).im))


def _acosh(z: Pair) -> Pair:
    below, above = _sqrt(Pair(z.re - 1, z.im)), _sqrt(Pair(z.re + 1, z.im))
    return Pair(m.asinh((below.conj() * above).re), 2 * m.atan2(below.im, above.re))


def _atanh(z: Pair) -> Pair:
    return (_log1p(z) - _log1p(-z)).scaled(0.5)


def _circular(hyperbolic: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    return lambda z: hyperbolic(z.swapped()).swapped()


# The primitives that mix the parts of their operands.
FUNCTIONS: dict[Op, Callable[..., Pair]] = {
    Op.MUL: Pair.__mul__,
    Op.FMA: lambda a, b, c: a * b + c,
    Op.DIV: _divide,
    Op.POW: _power,
    Op.SQRT: _sqrt,
    Op.EXP: _exp,
    Op.EXPM1: _expm1,
    Op.LOG: _log,
    Op.LOG2: lambda z: _log(z).scaled(1 / math.log(2)),
    Op.LOG10: lambda z: _log(z).scaled(1 / math.log(10)),
    Op.LOG1P: _log1p,
    Op.SIN: _circular(_sinh),
    Op.COS: lambda z: _cosh(Pair(-z.im, z.re)),
    Op.TAN: _circular(_tanh),
    Op.ASIN: _asin,
    Op.ACOS: _acos,
    Op.ATAN: _circular(_atanh),
    Op.SINH: _sinh,
    Op.COSH: _cosh,
    Op.TANH: _tanh,
    Op.ASINH: _circular(_asin),
    Op.ACOSH: _acosh,
    Op.ATANH: _atanh,
}
