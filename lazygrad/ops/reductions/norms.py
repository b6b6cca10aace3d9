"""Vector norms, and the matrix norms that need no decomposition."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lazygrad.core.arguments import Dims, axes, axis, hashable, integers
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.core.gradients.second_gradients import giving_none
from lazygrad.graph import build
from lazygrad.graph import complex as cx
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import DType
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.pointwise.define import full_precision
from lazygrad.ops.pointwise.powers import fixed_power
from lazygrad.ops.reductions.sums import count, floats

__all__ = ["dist", "norm", "renorm", "_NormsMethods"]


def p_norm(x: Value, order: float, over: Sequence[int], keepdim: bool = False) -> Value:
    """The vector norm of an order over some axes. Its gradient is 0 wherever the element or the norm is 0."""
    if order in (math.inf, -math.inf):
        return build.reduce(abs(x), Op.MAX if order > 0 else Op.MIN, over, keepdim)
    if order in (0, 1):
        return build.reduce(abs(x) if order else x.ne(0).to(x.dtype), Op.ADD, over, keepdim)

    def gradient(g: Value, y: Value, x: Value) -> list[Value]:
        g, y = (build.reshape(part, build.kept_shape(x.shape, over)) for part in (g, y))
        ratio = where(y.eq(0), 0, x / y)
        if order == 2:
            return [g * ratio]
        g = where(y.eq(0), 0, g) if order > 1 else g  # as in PyTorch, these orders stop a NaN too
        return [g * where(ratio.eq(0), 0, m.sign(x) * fixed_power(abs(ratio), order - 1))]

    total = build.reduce(x * x if order == 2 else fixed_power(abs(x), order), Op.ADD, over, keepdim)
    return build.with_gradient(fixed_power(total, 1 / order), gradient, x)


@composite
def _vector_norm(x: Value, *, order: float, dim: Dims, keepdim: bool, dtype: DType | None) -> Value:
    if dtype is not None and x.dtype.is_complex != floats(x, dtype).dtype.is_complex:
        raise RuntimeError(f"the dtype must be complex just if the input is, but got {dtype} for {x.dtype}")
    x, over = floats(floats(x), dtype), axes(dim, x.ndim)
    x = cx.magnitude(x) if x.dtype.is_complex else x
    if (order < 0 or order == math.inf) and not count(x, over):
        raise RuntimeError(f"the norm of order {order} has no identity, and shape {x.shape} has nothing to reduce")
    if order and count(x, over) == 1:
        order = 1  # which gives the same, with no power to overflow
    return p_norm(x.wide(), order, over, keepdim).to(x.dtype)


@common_keywords
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    y = _vector_norm(full_precision(x), order=float(ord), dim=hashable(dim), keepdim=keepdim, dtype=dtype)
    return y if ord else giving_none(y)


def _nuclear_norm(x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    dims = tuple(range(x.ndim)) if dim is None else integers(dim)
    if len(dims) != 2:
        raise RuntimeError(f"norm: p='nuc' is not defined over {len(dims)} dimensions")
    total = x.movedim(dims, (-2, -1)).svd().S.sum(-1)
    return total[..., None, None].movedim((-2, -1), dims) if keepdim else total


@common_keywords
def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Tensor:
    if p == "nuc":
        return _nuclear_norm(input.to(dtype or input.dtype), dim, keepdim)
    if isinstance(p, str) and p != "fro":
        raise RuntimeError(f"norm: p must be a number, 'fro' or 'nuc', not {p!r}")
    return vector_norm(input, 2 if p is None or isinstance(p, str) else p, dim, keepdim, dtype=dtype)


def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return vector_norm(input - other, p)


@composite
def _renorm(x: Value, limit: Value, *, order: float, dim: int) -> Value:
    wide, kept = floats(x).wide(), axis(dim, x.ndim)
    norms = p_norm(wide, order, [at for at in range(x.ndim) if at != kept], keepdim=True)
    exceeds = norms > limit
    return (wide * (where(exceeds, limit, 1) / where(exceeds, norms + 1e-7, 1))).to(x.dtype)


@common_keywords
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    if not (p > 0 and maxnorm >= 0 and input.ndim > 1):
        raise RuntimeError(f"renorm needs p > 0, maxnorm >= 0 and 2 dimensions, not {p}, {maxnorm} and {input.ndim}")
    return _renorm(full_precision(input), maxnorm, order=float(p), dim=dim)


class _NormsMethods:
    dist = dist
    norm = norm
    renorm, renorm_ = with_inplace(renorm)
