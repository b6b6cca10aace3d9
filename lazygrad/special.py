"""Special functions, as far as they follow from exponentials, error functions and the gamma function."""

from __future__ import annotations

import math

from lazygrad.core.composite import allowing_writes
from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.value import Value, float_type, where
from lazygrad.ops.pointwise import digamma, erf, erfc, erfinv, exp2, expm1, log1p, logit, round, sinc, xlogy
from lazygrad.ops.pointwise import lgamma as gammaln
from lazygrad.ops.pointwise import sigmoid as expit
from lazygrad.ops.pointwise.define import binary, pointwise, unary
from lazygrad.ops.pointwise.elementary import times_log
from lazygrad.ops.reductions import log_softmax, logsumexp, softmax

__all__ = [
    "digamma", "entr", "erf", "erfc", "erfinv", "exp2", "expit", "expm1", "gammaln", "log1p", "log_ndtr", "log_softmax",
    "logit", "logsumexp", "ndtr", "psi", "round", "sinc", "softmax", "xlog1py", "xlogy",
]  # fmt: skip

psi = digamma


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
