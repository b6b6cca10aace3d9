"""The relatives of the gamma function: Hurwitz's zeta, the polygammas and the incomplete gammas, and `i0`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lazygrad.core.aliasing.overlap import ELEMENTWISE
from lazygrad.core.base import Tensor, mode, wrap
from lazygrad.core.gradients.history import Node
from lazygrad.graph import bessel, build
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, broadcast_shapes, constant, float_type, where
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.pointwise.define import pointwise, unary
from lazygrad.ops.pointwise.special import _BERNOULLI, _series, _trigamma, digamma, log_gamma

__all__ = ["i0", "igamma", "igammac", "mvlgamma", "polygamma", "_GammaMethods"]

_DIRECT_TERMS = 10  # of zeta, before Euler and Maclaurin's formula takes over


class _NoGradient(Node):
    def __init__(self, x: Tensor, what: str) -> None:
        super().__init__([x._edge()], [x._spec])
        self.what = what

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        raise NotImplementedError(f"the derivative of {self.what} is not implemented")


def _without_derivative(x: Any, what: str) -> Any:
    """An operand that raises if a gradient reaches it."""
    if mode.levels and any(level.keeps_derivatives for level in mode.levels) and hasattr(x, "_spec"):
        raise NotImplementedError(f"the derivative of {what} is not implemented")
    return wrap(x._value(), (_NoGradient(x, what), 0)) if mode.grad and getattr(x, "requires_grad", False) else x


def _zeta_of_positive(s: Value, q: Value) -> Value:
    last = len(shape := broadcast_shapes(s.shape, q.shape))
    s, q = s.broadcast_to(shape), q.broadcast_to(shape)
    terms = m.power(build.unsqueeze(q, last) + build.iota(_DIRECT_TERMS), -build.unsqueeze(s, last))
    end = q + _DIRECT_TERMS
    tail, rising = end / (s - 1) + 0.5, s / end
    for k, bernoulli in enumerate(_BERNOULLI, 1):
        tail = tail + rising * (bernoulli / math.factorial(2 * k))
        rising = rising * ((s + 2 * k - 1) / end) * ((s + 2 * k) / end)
    scale = m.power(end, -s)
    return build.reduce(terms, Op.ADD, [last]) + where(scale.eq(0) & (q < math.inf), 0, scale * tail)


def _zeta(s: Value, q: Value) -> Value:
    """The terms left of zero are summed as a difference of two zetas, so their number costs nothing."""
    fraction = q - m.floor(q)
    left = _zeta_of_positive(s, 1 - fraction) - _zeta_of_positive(s, 1 - q)
    result = _zeta_of_positive(s, where(q < 0, fraction, q)) + where(q < 0, m.power(-1.0, s) * left, 0)
    result = where(s.eq(1), math.inf, where(s < 1, math.nan, where((q <= 0) & fraction.eq(0), math.inf, result)))
    return build.with_gradient(result, lambda g, _, s, q: [None, -g * s * _zeta(s + 1, q)], s, q)


_hurwitz = pointwise(float_type, "zeta")(_zeta)


@common_keywords
def zeta(input: Any, other: Any) -> Tensor:
    return _hurwitz(_without_derivative(input, "zeta by its first argument"), other)


@pointwise(float_type)
def _polygamma(x: Value, *, n: int) -> Value:
    if n == 1:
        return build.with_gradient(_trigamma(x), lambda g, _, x: [-2 * g * _zeta(constant(3, x.dtype), x)], x)
    return _zeta(constant(n + 1, x.dtype), x) * ((-1) ** (int(n) + 1) * math.gamma(int(n) + 1))


@common_keywords
def polygamma(n: int, input: Tensor) -> Tensor:
    if n < 0:
        raise RuntimeError(f"polygamma: n must not be negative, but is {n}")
    return _polygamma(input, n=n) if n else digamma(input)


@pointwise(float_type)
def _mvlgamma(x: Value, *, p: int) -> Value:
    if p < 1:
        raise RuntimeError(f"p must be at least 1, not {p}")
    terms = log_gamma(build.unsqueeze(x, x.ndim) - build.iota(p).to(x.dtype) / 2)
    return build.reduce(terms, Op.ADD, [x.ndim]) + int(p) * (int(p) - 1) / 4 * math.log(math.pi)


@common_keywords
def mvlgamma(input: Tensor, p: int) -> Tensor:
    return _mvlgamma(input, p=p)


def _weight(a: Value, x: Value) -> Value:
    """`x ** a * exp(-x) / gamma(a)`. For a large `a`, Stirling's series takes out the terms that would cancel."""
    gap, terms = (x - a) / a, [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    peak = m.log(a / math.tau) / 2 - _series(a, terms) / a
    large = a * (where(gap > -0.5, m.log1p(gap), m.log(x / a)) - gap) + peak
    return m.exp(where(a < 10, a * m.log(x) - x - log_gamma(a), large))


def _incomplete_gamma(a: Value, x: Value, *, upper: bool) -> Value:
    """A series for a small `x`. Otherwise the trapezoid rule sums the side of `x` that lacks the density's bulk."""
    last, per_unit = len(shape := broadcast_shapes(a.shape, x.shape)), 32 if x.dtype.itemsize == 8 else 10
    a, x = a.broadcast_to(shape), x.broadcast_to(shape)
    series = build.full(shape, 1, x.dtype)
    for k in reversed(range(1, 25 if x.dtype.itemsize == 8 else 15)):
        series = 1 + series * x / (a + k)
    is_above = (x >= 2) & (x > a)
    s = build.iota(8 * per_unit).to(x.dtype) / per_unit - 3.6
    step = build.unsqueeze(where(is_above, 1, -1) / (abs(a - x) + m.sqrt(x)), last) * m.exp(s - m.exp(-s))
    height = m.exp(build.unsqueeze(a - x, last) * step - build.unsqueeze(x, last) * (m.expm1(step) - step))
    area = build.reduce(height * abs(step) * (1 + m.exp(-s)), Op.ADD, [last]) / per_unit
    side = _weight(a, x) * where(x < 2, series / a, area)
    is_full, is_empty = (a.eq(0) & (x > 0)) | x.eq(math.inf), x.eq(0) | a.eq(math.inf)
    result = where(is_full, 0 if upper else 1, where(is_empty, int(upper), where(is_above.eq(upper), side, 1 - side)))
    result = where((a < 0) | (x < 0) | (a.eq(x) & is_empty), math.nan, result)

    def gradient(g: Value, _: Value, a: Value, x: Value) -> list[Value | None]:
        return [None, (-g if upper else g) * m.exp((a - 1) * m.log(x) - x - log_gamma(a))]

    return build.with_gradient(result, gradient, a, x)


_igamma = pointwise(float_type, "igamma")(_incomplete_gamma)


@common_keywords
def igamma(input: Tensor, other: Tensor) -> Tensor:
    return _igamma(_without_derivative(input, "igamma by its first argument"), other, upper=False)


@common_keywords
def igammac(input: Tensor, other: Tensor) -> Tensor:
    return _igamma(_without_derivative(input, "igammac by its first argument"), other, upper=True)


def bessel_i(x: Value, order: int, scaled: bool) -> Value:
    """I of order 0 or 1, with its gradient."""

    def gradient(g: Value, y: Value, x: Value) -> list[Value]:
        slope = bessel_i(x, 1 - order, scaled) - (m.sign(x) * y if scaled else 0)
        return [g * (where(x.eq(0), 0.5, slope - y / where(x.eq(0), 1, x)) if order else slope)]

    return build.with_gradient(bessel.modified_first_kind(x, order, scaled), gradient, x)


i0 = unary(pointwise(float_type, "i0")(lambda x: bessel_i(x, 0, False)))


def _polygamma_of_self(self: Tensor, n: int) -> Tensor:
    return polygamma(n, self)


_polygamma_of_self.__name__ = "polygamma"


class _GammaMethods:
    i0, i0_ = with_inplace(i0, ELEMENTWISE)
    igamma, igamma_ = with_inplace(igamma, ELEMENTWISE)
    igammac, igammac_ = with_inplace(igammac, ELEMENTWISE)
    mvlgamma, mvlgamma_ = with_inplace(mvlgamma, ELEMENTWISE)
    polygamma, polygamma_ = with_inplace(_polygamma_of_self, ELEMENTWISE)
