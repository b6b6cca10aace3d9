"""Softmax and its relatives. They subtract the maximum first, so that no exponential overflows."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from lazygrad.core.arguments import Dims, axes, hashable
from lazygrad.core.base import Tensor
from lazygrad.core.composite import Composite
from lazygrad.engine.record.traced_op import Role
from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import DType
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, float_type, where
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.pointwise.define import full_precision
from lazygrad.ops.reductions.sums import floats

__all__ = ["log_softmax", "logsumexp", "softmax", "_ExponentialMethods"]


def _total(x: Value, over: Sequence[int]) -> Value:
    return build.reduce(x, Op.ADD, over, keepdim=True)


def _shifted(x: Value, over: Sequence[int]) -> Value:
    return x - build.reduce(x, Op.MAX, over, keepdim=True)


def softmax_formula(x: Value, *, dim: int, dtype: DType | None = None) -> Value:
    x, over = floats(x, dtype), axes(dim, x.ndim)

    def gradient(g: Value, y: Value, _: Value) -> list[Value]:
        g, y = g.wide(), y.wide()
        return [y * (g - _total(g * y, over))]

    e = (m.fast_exp if x.dtype.is_half else m.exp)(_shifted(x.wide(), over))
    return build.with_gradient((e * (1 / _total(e, over))).to(x.dtype), gradient, x)


def log_softmax_formula(x: Value, *, dim: int, dtype: DType | None = None) -> Value:
    x, over = floats(x, dtype), axes(dim, x.ndim)

    def gradient(g: Value, y: Value, _: Value) -> list[Value]:
        return [g.wide() - m.exp(y.wide()) * _total(g.wide(), over)]

    shifted = x.wide() - build.stop_gradient(build.reduce(x.wide(), Op.MAX, over, keepdim=True))
    result = (shifted - m.log(_total(m.fast_exp(shifted), over))).to(x.dtype)
    # The probabilities of a rounded result do not add up to 1, so its tangent would see a shift of all the logits.
    return build.with_gradient(result, gradient, x, tangent="formula")


def logsumexp_formula(x: Value, *, dim: Dims, keepdim: bool = False) -> Value:
    x, over = x.to(float_type(x)), axes(dim, x.ndim)
    kept = build.kept_shape(x.shape, over)

    def gradient(g: Value, y: Value, x: Value) -> list[Value]:
        return [build.reshape(g, kept).wide() * m.exp(x.wide() - build.reshape(y, kept).wide())]

    peak = build.reduce(x.wide(), Op.MAX, over, keepdim)
    peak = where(abs(peak).eq(math.inf), 0, peak)
    total = build.reduce(m.exp(x.wide() - build.reshape(peak, kept)), Op.ADD, over, keepdim)
    return build.with_gradient((m.log(total) + peak).to(x.dtype), gradient, x)


_softmax = Composite(softmax_formula, "softmax")
_softmax.role = Role.SOFTMAX
_log_softmax = Composite(log_softmax_formula, "log_softmax")
_logsumexp = Composite(logsumexp_formula, "logsumexp")


@common_keywords
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _softmax(full_precision(input), dim=operator.index(dim), dtype=dtype)


@common_keywords
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    return _log_softmax(full_precision(input), dim=operator.index(dim), dtype=dtype)


@common_keywords
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    return _logsumexp(full_precision(input), dim=hashable(dim), keepdim=keepdim)


class _ExponentialMethods:
    log_softmax = log_softmax
    logsumexp = logsumexp
    softmax = softmax
