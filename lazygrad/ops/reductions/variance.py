"""Variance and standard deviation. The mean is subtracted first, so that a large offset costs no accuracy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazygrad.core.arguments import Dims, axes, hashable
from lazygrad.core.base import Tensor
from lazygrad.core.composite import Composite
from lazygrad.graph import build
from lazygrad.graph import complex as cx
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.reductions.sums import average, count, floats

__all__ = ["std", "std_mean", "var", "var_mean", "_VarianceMethods"]


def _variance(x: Value, correction: Value, over: tuple[int, ...], keepdim: bool) -> Value:
    def gradient(g: Value, _: Value, x: Value, freedom: Value) -> list[Value]:
        centred = x - average(x, over, True)
        centred = where(freedom.eq(0), abs(centred), centred)  # as in PyTorch, an infinite gradient is then positive
        return [build.reshape(g, build.kept_shape(x.shape, over)) * (2 / freedom) * centred]

    freedom = m.maximum(count(x, over) - correction.to(x.dtype), 0)
    centred = x - average(x, over, keepdim=True)
    return build.with_gradient(build.reduce(centred * centred, Op.ADD, over, keepdim) / freedom, gradient, x, freedom)


def _deviation(variance: Value) -> Value:
    return build.with_gradient(m.sqrt(variance), lambda g, y, _: [where(y.eq(0), 0, g / (2 * y))], variance)


def _statistic(name: str, root: bool, with_mean: bool) -> Callable[..., Any]:
    def formula(x: Value, correction: Value, *, dim: Dims, keepdim: bool) -> Value | tuple[Value, Value]:
        wide, over = floats(x).wide(), axes(dim, x.ndim)
        variance = _variance(cx.real(wide), correction, over, keepdim)
        if x.dtype.is_complex:
            variance = variance + _variance(cx.imag(wide), correction, over, keepdim)
        spread = (_deviation(variance) if root else variance).to(x.dtype.to_real())
        return (spread, average(wide, over, keepdim).to(x.dtype)) if with_mean else spread

    op = Composite(formula, name)

    def function(
        input: Tensor,
        dim: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Any:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        if correction is None:
            correction = 1 if unbiased is None else int(unbiased)
        elif unbiased is not None:
            raise TypeError(f"{name}: give unbiased or correction, not both")
        return op(input, correction, dim=hashable(dim), keepdim=keepdim)

    function.__name__ = function.__qualname__ = name
    return common_keywords(function)


var = _statistic("var", root=False, with_mean=False)
std = _statistic("std", root=True, with_mean=False)
var_mean = _statistic("var_mean", root=False, with_mean=True)
std_mean = _statistic("std_mean", root=True, with_mean=True)


class _VarianceMethods:
    std = std
    var = var
