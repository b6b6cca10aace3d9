"""Special functions: the relatives of the error and gamma functions, Bessel functions, and orthogonal polynomials."""

from __future__ import annotations

import math

from lazygrad.core.aliasing.views import detach
from lazygrad.core.base import Tensor
from lazygrad.core.composite import allowing_writes
from lazygrad.graph import bessel, build
from lazygrad.graph import math as m
from lazygrad.graph.value import Value, float_type, where
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.neural.common import named
from lazygrad.ops.pointwise import digamma, erf, erfc, erfinv, exp2, expm1, log1p, logit, round, sinc, xlogy
from lazygrad.ops.pointwise import lgamma as gammaln
from lazygrad.ops.pointwise import sigmoid as expit
from lazygrad.ops.pointwise.define import Formula, Function, binary, pointwise, unary
from lazygrad.ops.pointwise.elementary import _erfinv, times_log
from lazygrad.ops.pointwise.gamma import bessel_i, i0, igamma, igammac, mvlgamma, polygamma, zeta
from lazygrad.ops.pointwise.polynomials import polynomial
from lazygrad.ops.reductions import log_softmax, logsumexp, softmax

__all__ = [
    "airy_ai", "bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "chebyshev_polynomial_t", "chebyshev_polynomial_u",
    "chebyshev_polynomial_v", "chebyshev_polynomial_w", "digamma", "entr", "erf", "erfc", "erfcx", "erfinv", "exp2",
    "expit", "expm1", "gammainc", "gammaincc", "gammaln", "hermite_polynomial_h", "hermite_polynomial_he", "i0", "i0e",
    "i1", "i1e", "laguerre_polynomial_l", "legendre_polynomial_p", "log1p", "log_ndtr", "log_softmax", "logit",
    "logsumexp", "modified_bessel_i0", "modified_bessel_i1", "modified_bessel_k0", "modified_bessel_k1", "multigammaln",
    "ndtr", "ndtri", "polygamma", "psi", "round", "scaled_modified_bessel_k0", "scaled_modified_bessel_k1",
    "shifted_chebyshev_polynomial_t", "shifted_chebyshev_polynomial_u", "shifted_chebyshev_polynomial_v",
    "shifted_chebyshev_polynomial_w", "sinc", "softmax", "spherical_bessel_j0", "xlog1py", "xlogy", "zeta",
]  # fmt: skip

psi, gammainc, gammaincc, multigammaln = digamma, igamma, igammac, mvlgamma


@unary
@pointwise(float_type)
def entr(x: Value) -> Value:
    result = where(x < 0, -math.inf, where(x.eq(0), 0, -x * m.log(x)))
    return build.with_gradient(result, lambda g, _, x: [-g * (1 + m.log(x))], x)


@binary
@pointwise(float_type, round_scalars=True)
def xlog1py(x: Value, y: Value) -> Value:
    return times_log(x, y, plus_one=True)


@unary
@allowing_writes
@pointwise(float_type)
def ndtr(x: Value) -> Value:
    return m.erfc(-x * math.sqrt(0.5)) / 2


def _split_at_tail(x: Value) -> tuple[int, Value, Value]:
    """Where the left tail starts, then `x` with the tail masked out, and `x` with all but the tail masked out."""
    edge = -30 if x.dtype.itemsize == 8 else -10
    return edge, where(x < edge, 0, x), where(x < edge, x, edge)


def _tail_series(x: Value) -> Value:
    """The asymptotic series of `-x * ndtr(x) / density(x) - 1`."""
    series = -13 / (x * x)
    for odd in range(11, 0, -2):
        series = -odd / (x * x) * (1 + series)
    return series


def _log_ndtr_slope(x: Value) -> Value:
    """The derivative of `log_ndtr`. It has a gradient rule, since the derived one overflows as `erfc` underflows."""
    edge, near, far = _split_at_tail(x)
    ratio = m.exp(-near * near / 2) / m.erfc(-near * math.sqrt(0.5)) * math.sqrt(2 / math.pi)
    ratio = build.with_gradient(ratio, lambda g, y, x: [-g * y * (x + y)], near)
    return where(x < edge, -far / (1 + _tail_series(far)), ratio)


@unary
@pointwise(float_type)
def log_ndtr(x: Value) -> Value:
    """The logarithm of the normal CDF. Far to the left, where `erfc` underflows, it takes the asymptotic series."""
    edge, near, far = _split_at_tail(x)
    tail = m.log1p(_tail_series(far)) - far * far / 2 - m.log(-far) - math.log(math.tau) / 2
    beyond = m.erfc(where(near < 0, -near, near) * math.sqrt(0.5)) / 2
    result = where(x < edge, tail, where(near < 0, m.log(where(near < 0, beyond, 1)), m.log1p(-beyond)))
    return build.with_gradient(result, lambda g, _, x: [g * _log_ndtr_slope(x)], x)


def _erfcx(x: Value) -> Value:
    """Where `erfc` nears underflow, Laplace's continued fraction takes over."""
    edge, fraction = 8 if x.dtype.itemsize == 8 else 4, x
    for k in range(14, 0, -1):
        fraction = x + k / 2 / fraction
    result = where(x < edge, m.exp(x * x) * m.erfc(x), 1 / math.sqrt(math.pi) / fraction)
    return build.with_gradient(result, lambda g, y, x: [g * (2 * x * y - 2 / math.sqrt(math.pi))], x)


erfcx = unary(pointwise(float_type, "erfcx")(_erfcx))


@unary
@pointwise(float_type, slope=lambda y: m.exp(y * y / 2) * math.sqrt(math.tau))
def ndtri(p: Value) -> Value:
    """The normal quantile. In the tails it takes Newton's steps on the logarithm of the CDF."""
    tail = m.minimum(p, 1 - p)
    depth = -m.log(tail)
    z = m.sqrt(2 * depth - m.log(2 * math.tau * depth))
    for _ in range(5 if p.dtype.itemsize == 8 else 3):
        scaled = _erfcx(z * math.sqrt(0.5))
        z = z + (m.log(scaled / 2) - z * z / 2 + depth) * scaled * math.sqrt(math.pi / 2)
    far = where(tail.eq(0), math.inf, z) * m.sign(p - 0.5)
    return where(tail > 0.05, _erfinv(2 * p - 1) * math.sqrt(2), far)


def _constant(name: str, formula: Formula) -> Function:
    """A function that has no gradient in PyTorch, so that its result never requires one."""
    operation = pointwise(float_type, name)(formula)

    @common_keywords
    def function(input: Tensor) -> Tensor:
        return operation(detach(input))

    return named(function, name)


i0e = unary(pointwise(float_type, "i0e")(lambda x: bessel_i(x, 0, True)))
i1 = unary(pointwise(float_type, "i1")(lambda x: bessel_i(x, 1, False)))
i1e = unary(pointwise(float_type, "i1e")(lambda x: bessel_i(x, 1, True)))
airy_ai = _constant("airy_ai", bessel.airy)
bessel_j0 = _constant("bessel_j0", lambda x: bessel.first_kind(x, 0))
bessel_j1 = _constant("bessel_j1", lambda x: bessel.first_kind(x, 1))
bessel_y0 = _constant("bessel_y0", lambda x: bessel.second_kind(x, 0))
bessel_y1 = _constant("bessel_y1", lambda x: bessel.second_kind(x, 1))
modified_bessel_i0 = _constant("modified_bessel_i0", lambda x: bessel.modified_first_kind(x, 0, False))
modified_bessel_i1 = _constant("modified_bessel_i1", lambda x: bessel.modified_first_kind(x, 1, False))
modified_bessel_k0 = _constant("modified_bessel_k0", lambda x: bessel.modified_second_kind(x, 0, False))
modified_bessel_k1 = _constant("modified_bessel_k1", lambda x: bessel.modified_second_kind(x, 1, False))
scaled_modified_bessel_k0 = _constant("scaled_modified_bessel_k0", lambda x: bessel.modified_second_kind(x, 0, True))
scaled_modified_bessel_k1 = _constant("scaled_modified_bessel_k1", lambda x: bessel.modified_second_kind(x, 1, True))
spherical_bessel_j0 = _constant(
    "spherical_bessel_j0", lambda x: where(x.eq(0), 1, where(abs(x).eq(math.inf), 0, m.sin(x) / x))
)

chebyshev_polynomial_t = polynomial("chebyshev_polynomial_t")
chebyshev_polynomial_u = polynomial("chebyshev_polynomial_u")
chebyshev_polynomial_v = polynomial("chebyshev_polynomial_v")
chebyshev_polynomial_w = polynomial("chebyshev_polynomial_w")
shifted_chebyshev_polynomial_t = polynomial("shifted_chebyshev_polynomial_t")
shifted_chebyshev_polynomial_u = polynomial("shifted_chebyshev_polynomial_u")
shifted_chebyshev_polynomial_v = polynomial("shifted_chebyshev_polynomial_v")
shifted_chebyshev_polynomial_w = polynomial("shifted_chebyshev_polynomial_w")
hermite_polynomial_h = polynomial("hermite_polynomial_h")
hermite_polynomial_he = polynomial("hermite_polynomial_he")
laguerre_polynomial_l = polynomial("laguerre_polynomial_l")
legendre_polynomial_p = polynomial("legendre_polynomial_p")
