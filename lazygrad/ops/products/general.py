"""Inner, outer, Kronecker and cross products, and contraction over chosen dimensions."""

from __future__ import annotations

import operator
from typing import Any

from lazygrad.core.arguments import axis, distinct_axes, integers
from lazygrad.core.autocast import narrowed, promoted
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.composite import allowing_writes, composite
from lazygrad.core.unknown_layouts import unknown_batch_sharing
from lazygrad.graph import build, dtypes
from lazygrad.graph.value import Value, broadcast_shapes
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.products.contraction import Term, check_dtypes, contract

__all__ = ["addr", "cross", "ger", "inner", "kron", "outer", "tensordot", "_GeneralMethods"]


def _autocast(a: Tensor, b: Tensor, summed: int) -> tuple[Tensor, ...]:
    """The operands under autocast. The CPU's narrows them for a matrix product, but not for a scalar result."""
    return promoted(*narrowed(a, b, on="cpu")) if a.ndim + b.ndim > 2 * summed else promoted(a, b)


@allowing_writes
@composite
def _tensordot(a: Value, b: Value, *, left: tuple[int, ...], right: tuple[int, ...]) -> Value:
    check_dtypes(a, b)
    if len(left) != len(right):
        raise RuntimeError(f"dims {left} and {right} must have one length")
    partners = dict(zip(distinct_axes(right, b.ndim), distinct_axes(left, a.ndim), strict=True))
    for j, i in partners.items():
        if a.shape[i] != b.shape[j] and 1 not in (a.shape[i], b.shape[j]):
            raise RuntimeError(f"shapes {a.shape} and {b.shape} do not fit: {a.shape[i]} != {b.shape[j]}")
    first, second = list(range(a.ndim)), [partners.get(j, a.ndim + j) for j in range(b.ndim)]
    free = [label for label in first + second if label not in partners.values()]
    return contract(Term(a, first), Term(b, second), free).to(a.dtype)


@common_keywords
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    if isinstance(dims, TensorBase):
        dims = dims.item() if dims.shape.numel() == 1 else dims.tolist()  # type: ignore[attr-defined]
    if not isinstance(dims, list | tuple):
        if not 0 <= operator.index(dims) <= min(a.ndim, b.ndim):
            raise RuntimeError(f"tensordot: shapes {tuple(a.shape)} and {tuple(b.shape)} cannot share {dims} dims")
        dims = (list(range(-dims, 0)), list(range(dims)))
    left, right = map(integers, dims)
    return _tensordot(*_autocast(a, b, len(left)), left=left, right=right)


@allowing_writes
@composite
def _inner(a: Value, b: Value) -> Value:
    if not a.ndim or not b.ndim:
        return a * b
    if a.shape[-1] != b.shape[-1]:
        raise RuntimeError(f"shapes {a.shape} and {b.shape} do not fit: {a.shape[-1]} != {b.shape[-1]}")
    return _tensordot(a, b, left=(-1,), right=(-1,))


@common_keywords
def inner(input: Tensor, other: Tensor) -> Tensor:
    return _inner(*_autocast(input, other, 1)) if input.ndim and other.ndim else _inner(input, other)


@composite
def _outer(a: Value, b: Value) -> Value:
    if a.ndim != 1 or b.ndim != 1:
        raise RuntimeError(f"expected two vectors, but got shapes {a.shape} and {b.shape}")
    return build.unsqueeze(a, 1) * b


@common_keywords
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    return _outer(input, vec2)


@allowing_writes
@composite
def _kron(a: Value, b: Value) -> Value:
    rank = max(a.ndim, b.ndim)
    pairs = list(zip(*((1,) * (rank - x.ndim) + x.shape for x in (a, b)), strict=True))
    blocks = build.reshape(a, [size for extent, _ in pairs for size in (extent, 1)])
    within = build.reshape(b, [size for _, extent in pairs for size in (1, extent)])
    return build.reshape(blocks * within, [first * second for first, second in pairs])


@common_keywords
def kron(input: Tensor, other: Tensor) -> Tensor:
    return _kron(input, other)


@composite
def _cross(a: Value, b: Value, *, dim: int | None) -> Value:
    check_dtypes(a, b)
    at = axis(dim if dim is not None else a.shape.index(3) if 3 in a.shape else 0, a.ndim)
    if a.ndim != b.ndim or not a.shape[at : at + 1] == b.shape[at : at + 1] == (3,):
        raise RuntimeError(f"shapes {a.shape} and {b.shape} must have one rank, and size 3 in dimension {at}")
    broadcast_shapes(a.shape, b.shape)
    p, q = ([build.narrow(x.wide(), at, i, 1) for i in range(3)] for x in (a, b))
    return build.concat([p[i] * q[j] - p[j] * q[i] for i, j in ((1, 2), (2, 0), (0, 1))], at).to(a.dtype)


@common_keywords
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    return _cross(*promoted(input, other), dim=dim)


@common_keywords
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    input, vec1, vec2 = narrowed(input, vec1, vec2, on="gpu")
    if input.dtype.is_half and input.dtype is vec1.dtype is vec2.dtype:  # the product can overflow by itself
        return _addr(input.float(), vec1.float(), vec2.float(), beta, alpha).to(input.dtype)
    return _addr(input, vec1, vec2, beta, alpha)


@unknown_batch_sharing
def _addr(input: Tensor, vec1: Tensor, vec2: Tensor, beta: float, alpha: float) -> Tensor:
    product = outer(vec1, vec2)
    start = input.expand(product.shape)
    if start.dtype is product.dtype is dtypes.bool:
        beta = bool(beta)
    return (start if beta == 1 else start * beta if beta else start.clone().zero_()).add(product, alpha=alpha)


ger = outer


class _GeneralMethods:
    inner = inner
    addr, addr_ = with_inplace(addr)
    outer = ger = outer
    kron = kron
    cross = cross
