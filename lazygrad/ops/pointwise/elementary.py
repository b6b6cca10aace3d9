"""Exponentials, logarithms, roots, trigonometry and error functions. They give floats for integers."""

from __future__ import annotations

import math

from lazygrad.core.aliasing.overlap import ELEMENTWISE
from lazygrad.core.base import Tensor
from lazygrad.core.composite import allowing_writes
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.value import Value, float_type, where
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.pointwise.define import Formula, Function, binary, pointwise, unary

__all__ = [
    "acos", "acosh", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "asin", "asinh", "atan",
    "atan2", "atanh", "copysign", "cos", "cosh", "deg2rad", "erf", "erfc", "erfinv", "exp", "exp2", "expm1", "hypot",
    "log", "log10", "log1p", "log2", "logaddexp", "logit", "rad2deg", "reciprocal", "rsqrt", "sigmoid", "sin", "sinh",
    "sqrt", "tan", "tanh", "xlogy", "_ElementaryMethods",
]  # fmt: skip


def _floating(name: str, formula: Formula, slope: Formula | None = None, widen: bool = False) -> Function:
    return unary(pointwise(float_type, name, slope)(formula), widen)


def logistic(x: Value) -> Value:
    return 1 / (1 + m.exp(-x))


def _erf_reciprocal_slope(y: Value) -> Value:
    return m.exp(y * y) * (math.sqrt(math.pi) / 2)


def _erfinv(x: Value) -> Value:
    """Winitzki's approximation, refined by Halley's method. Near 1 the residual comes from erfc, to keep its digits."""
    size = abs(x)
    tail = -m.log1p(-size * size)
    centre = 2 / (math.pi * 0.147) - tail / 2
    y = m.sqrt(tail / 0.147 / (m.sqrt(centre * centre + tail / 0.147) + centre))
    for _ in range(3 if x.dtype is dtypes.float64 else 2):
        step = where(size < 0.5, m.erf(y) - size, (1 - size) - m.erfc(y)) * _erf_reciprocal_slope(y)
        y = y - step / (1 + y * step)
    return m.copysign(where(size.eq(1), math.inf, y), x)


exp = _floating("exp", m.exp, slope=lambda y: y, widen=True)
exp2 = _floating("exp2", lambda x: m.power(2, x), slope=lambda y: y * math.log(2))
expm1 = _floating("expm1", m.expm1, slope=lambda y: y + 1, widen=True)
log = _floating("log", m.log, widen=True)
log2 = _floating("log2", m.log2, widen=True)
log10 = _floating("log10", m.log10, widen=True)
log1p = _floating("log1p", m.log1p, widen=True)
sqrt = _floating("sqrt", m.sqrt, slope=lambda y: 0.5 / y)
rsqrt = _floating("rsqrt", m.rsqrt, slope=lambda y: -0.5 * y * y * y, widen=True)
reciprocal = _floating("reciprocal", lambda x: 1 / x, slope=lambda y: -(y * y), widen=True)
sigmoid = _floating("sigmoid", logistic, slope=lambda y: (1 - y) * y)
sin = _floating("sin", m.sin)
cos = _floating("cos", m.cos)
tan = _floating("tan", m.tan, slope=lambda y: 1 + y * y, widen=True)
asin = arcsin = _floating("asin", m.asin, widen=True)
acos = arccos = _floating("acos", m.acos, widen=True)
atan = arctan = _floating("atan", m.atan)
sinh = _floating("sinh", m.sinh, widen=True)
cosh = _floating("cosh", m.cosh, widen=True)
tanh = _floating("tanh", m.tanh, slope=lambda y: 1 - y * y)
asinh = arcsinh = _floating("asinh", m.asinh)
acosh = arccosh = _floating("acosh", m.acosh)
atanh = arctanh = _floating("atanh", m.atanh)
erf = _floating("erf", m.erf)
erfc = _floating("erfc", m.erfc)
deg2rad = _floating("deg2rad", lambda x: x * (math.pi / 180))
rad2deg = _floating("rad2deg", lambda x: x * (180 / math.pi))
hypot = binary(pointwise(float_type, "hypot")(m.hypot))
erfinv = unary(allowing_writes(pointwise(float_type, "erfinv", _erf_reciprocal_slope)(_erfinv)), widen=True)
copysign = binary(allowing_writes(pointwise(float_type, "copysign")(m.copysign)))


@binary
@pointwise(float_type)
def atan2(a: Value, b: Value) -> Value:
    def gradient(g: Value, _: Value, a: Value, b: Value) -> list[Value]:
        square = a * a + b * b
        scaled = g * where(square.eq(0), 0, 1 / square)
        return [scaled * b, -scaled * a]

    return build.with_gradient(m.atan2(a, b), gradient, a, b)


@binary
@pointwise(float_type)
def logaddexp(a: Value, b: Value) -> Value:
    gap = where(a.eq(b), 0, abs(a - b))  # equal infinities have no difference
    result = m.maximum(a, b) + m.log1p(m.exp(-gap))
    return build.with_gradient(result, lambda g, _, a, b: [g * logistic(a - b), g * logistic(b - a)], a, b)


def times_log(x: Value, y: Value, *, plus_one: bool = False) -> Value:
    """`x * log(y)` or `x * log1p(y)`, and 0 where `x` is 0."""

    def gradient(g: Value, _: Value, x: Value, y: Value) -> list[Value]:
        argument = y + 1 if plus_one else y
        return [where(x.eq(0) & (argument <= 0), 0, times_log(g, y, plus_one=plus_one)), g * x / argument]

    logarithm = m.log1p(y) if plus_one else m.log(y)
    return build.with_gradient(where(x.eq(0) & y.eq(y), 0, x * logarithm), gradient, x, y)


xlogy = binary(pointwise(float_type, "xlogy", round_scalars=True)(times_log))


@pointwise(lambda x, eps: float_type(x))
def _logit(x: Value, eps: Value, *, clamped: bool) -> Value:
    def gradient(g: Value, _: Value, x: Value, eps: Value) -> list[Value]:
        return [where((x >= eps) & (x <= 1 - eps), g / (x * (1 - x)), 0 if clamped else math.nan)]

    p = where(x < eps, eps, where(x > 1 - eps, 1 - eps, x)) if clamped else x
    return build.with_gradient(m.log(p / (1 - p)), gradient, x, eps)


@common_keywords
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    return _logit(input, 0.0, clamped=False) if eps is None or eps < 0 else _logit(input, eps, clamped=True)


arctan2 = atan2


class _ElementaryMethods:
    acos, acos_ = arccos, arccos_ = with_inplace(acos, ELEMENTWISE)
    acosh, acosh_ = arccosh, arccosh_ = with_inplace(acosh, ELEMENTWISE)
    asin, asin_ = arcsin, arcsin_ = with_inplace(asin, ELEMENTWISE)
    asinh, asinh_ = arcsinh, arcsinh_ = with_inplace(asinh, ELEMENTWISE)
    atan, atan_ = arctan, arctan_ = with_inplace(atan, ELEMENTWISE)
    atan2, atan2_ = arctan2, arctan2_ = with_inplace(atan2, ELEMENTWISE)
    atanh, atanh_ = arctanh, arctanh_ = with_inplace(atanh, ELEMENTWISE)
    copysign, copysign_ = with_inplace(copysign, ELEMENTWISE)
    cos, cos_ = with_inplace(cos, ELEMENTWISE)
    cosh, cosh_ = with_inplace(cosh, ELEMENTWISE)
    deg2rad, deg2rad_ = with_inplace(deg2rad, ELEMENTWISE)
    erf, erf_ = with_inplace(erf, ELEMENTWISE)
    erfc, erfc_ = with_inplace(erfc, ELEMENTWISE)
    erfinv, erfinv_ = with_inplace(erfinv, ELEMENTWISE)
    exp, exp_ = with_inplace(exp, ELEMENTWISE)
    exp2, exp2_ = with_inplace(exp2, ELEMENTWISE)
    expm1, expm1_ = with_inplace(expm1, ELEMENTWISE)
    hypot, hypot_ = with_inplace(hypot, ELEMENTWISE)
    log, log_ = with_inplace(log, ELEMENTWISE)
    log10, log10_ = with_inplace(log10, ELEMENTWISE)
    log1p, log1p_ = with_inplace(log1p, ELEMENTWISE)
    log2, log2_ = with_inplace(log2, ELEMENTWISE)
    logaddexp = logaddexp
    logit, logit_ = with_inplace(logit, ELEMENTWISE)
    rad2deg, rad2deg_ = with_inplace(rad2deg, ELEMENTWISE)
    reciprocal, reciprocal_ = with_inplace(reciprocal, ELEMENTWISE)
    rsqrt, rsqrt_ = with_inplace(rsqrt, ELEMENTWISE)
    sigmoid, sigmoid_ = with_inplace(sigmoid, ELEMENTWISE)
    sin, sin_ = with_inplace(sin, ELEMENTWISE)
    sinh, sinh_ = with_inplace(sinh, ELEMENTWISE)
    sqrt, sqrt_ = with_inplace(sqrt, ELEMENTWISE)
    tan, tan_ = with_inplace(tan, ELEMENTWISE)
    tanh, tanh_ = with_inplace(tanh, ELEMENTWISE)
    xlogy, xlogy_ = with_inplace(xlogy, ELEMENTWISE)
