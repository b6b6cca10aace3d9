"""Vectors divided by their length: `normalize` and `cosine_similarity`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, broadcast_shapes, result_type, where
from lazygrad.tensors.composite import composite
from lazygrad.tensors.ops.arguments import axes
from lazygrad.tensors.ops.neural.common import at_least, floating, frozen, sum_over, widened_on_gpus

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor


def _length(x: Value, p: float, over: Sequence[int]) -> Value:
    """The p-norm. Zeros are kept away from powers and roots, whose slopes there would be infinite."""
    if math.isinf(p):
        return build.reduce(abs(x), Op.MAX if p > 0 else Op.MIN, over, keepdim=True)
    if p == 0:
        return sum_over(x.ne(0).to(x.dtype), over)
    if p == 1:
        return sum_over(abs(x), over)
    powers = x * x if p == 2 else m.power(where(x.eq(0), 0, abs(x)), p)
    total = sum_over(powers, over)
    total = where(total.eq(0), 0, total)
    return m.sqrt(total) if p == 2 else m.power(total, 1 / p)


@composite
def _normalize(x: Value, eps: Value, *, p: float, dim: int | Sequence[int]) -> Value:
    wide = floating(x)
    return (wide / at_least(_length(wide, p, axes(dim, x.ndim)), eps)).to(x.dtype)


def normalize(
    input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    if out is not None:
        raise NotImplementedError("normalize: out= is not supported")
    return _normalize(*widened_on_gpus(input), eps, p=p, dim=frozen(dim))


@composite
def _cosine_similarity(a: Value, b: Value, eps: Value, *, dim: int) -> Value:
    dtype, shape = result_type(a, b), broadcast_shapes(a.shape, b.shape)
    over = axes(dim, len(shape))

    def direction(x: Value) -> Value:
        x = floating(x.to(dtype)).broadcast_to(shape)
        length = _length(x, 2, over)
        return x / build.with_gradient(at_least(length, eps), lambda g, *_: [g], length)  # as PyTorch's bound is

    return build.reduce(direction(a) * direction(b), Op.ADD, over).to(dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    return _cosine_similarity(*widened_on_gpus(x1, x2), eps, dim=dim)
