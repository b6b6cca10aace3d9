"""The directions of vectors, and the angles and distances between them."""

from __future__ import annotations

from collections.abc import Sequence

from lazygrad.core.arguments import axes
from lazygrad.core.base import Tensor
from lazygrad.core.composite import allowing_writes, composite
from lazygrad.core.gradients.second_gradients import giving_none
from lazygrad.graph import build
from lazygrad.graph.complex import magnitude
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, broadcast_shapes, float_type, result_type
from lazygrad.ops.keywords import write_out
from lazygrad.ops.neural.common import at_least, floating, frozen
from lazygrad.ops.pointwise.define import full_precision
from lazygrad.ops.reductions.norms import p_norm

__all__ = ["cosine_similarity", "normalize", "pairwise_distance"]


@composite
def _normalize(x: Value, eps: Value, *, p: float, dim: int | Sequence[int]) -> Value:
    wide = x if x.dtype.is_complex else floating(x)
    sizes = magnitude(x) if x.dtype.is_complex else wide
    return (wide / at_least(p_norm(sizes, p, axes(dim, x.ndim), keepdim=True), eps)).to(x.dtype)


def normalize(
    input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    result = _normalize(full_precision(input), eps, p=float(p), dim=frozen(dim))
    return result if out is None else write_out(out, result)


@allowing_writes
@composite
def _cosine_similarity(a: Value, b: Value, eps: Value, *, dim: int) -> Value:
    dtype, shape = result_type(a, b), broadcast_shapes(a.shape, b.shape)
    over = axes(dim, len(shape))

    def direction(x: Value) -> Value:
        x = floating(x.to(dtype)).broadcast_to(shape)
        length = p_norm(x, 2, over, keepdim=True)
        # As in PyTorch, the gradient takes no notice of the bound.
        return x / build.with_gradient(at_least(length, eps), lambda g, *_: [g], length, tangent="formula")

    return build.reduce(direction(a) * direction(b), Op.ADD, over).to(dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    return _cosine_similarity(full_precision(x1), full_precision(x2), eps, dim=dim)


@allowing_writes
@composite
def _pairwise_distance(a: Value, b: Value, eps: Value, *, p: float, keepdim: bool) -> Value:
    dtype = float_type(a, b)
    is_inexact = a.dtype.is_inexact or b.dtype.is_inexact  # the difference of integers wraps
    gap = (a.to(dtype).wide() - b.to(dtype).wide() if is_inexact else (a - b).to(dtype).wide()) + eps
    return p_norm(gap, p, axes(-1, gap.ndim), keepdim).to(dtype)


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    distance = _pairwise_distance(full_precision(x1), full_precision(x2), eps, p=float(p), keepdim=keepdim)
    return distance if p else giving_none(distance)
