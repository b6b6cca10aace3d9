"""Norms, solvers and decompositions of matrices."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from lazygrad.core.arguments import Dims, axis, integers
from lazygrad.core.autocast import narrowed
from lazygrad.graph.dtypes import DType
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices.householder import qr
from lazygrad.ops.matrices.jacobi import eigh, eigvalsh, matrix_rank, pinv, svd, svdvals
from lazygrad.ops.matrices.least_squares import lstsq
from lazygrad.ops.matrices.powers import matrix_exp, matrix_power
from lazygrad.ops.matrices.solve import cholesky, cholesky_ex, det, inv, slogdet, solve
from lazygrad.ops.matrices.steps import LinAlgError
from lazygrad.ops.matrices.triangular import solve_triangular
from lazygrad.ops.products import matmul
from lazygrad.ops.reductions.norms import vector_norm
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "LinAlgError", "cholesky", "cholesky_ex", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "lstsq", "matmul",
    "matrix_exp", "matrix_norm", "matrix_power", "matrix_rank", "multi_dot", "norm", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd", "svdvals", "vecdot", "vector_norm",
]  # fmt: skip


@common_keywords
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """A vector norm over one dimension, or a matrix norm over two."""
    if ord is None and dim is None:
        return vector_norm(input, 2, None, keepdim, dtype=dtype)
    dims = tuple(range(input.ndim)) if dim is None else integers(dim)
    if len(dims) == 1 and not isinstance(ord, str):
        return vector_norm(input, 2 if ord is None else ord, dims, keepdim, dtype=dtype)
    if len(dims) != 2:
        raise RuntimeError(f"linalg.norm: ord={ord!r} is not defined over {len(dims)} dimensions")
    if ord is None or ord == "fro":
        return vector_norm(input, 2, dims, keepdim, dtype=dtype)
    if ord == "nuc":
        return input.norm(ord, dims, keepdim, dtype)
    if ord in (2, -2):
        sizes = svdvals(input.to(dtype or input.dtype).movedim(dims, (-2, -1)))
        is_sum = ord == 2 and not sizes.shape[-1]
        found = sizes.sum(-1) if is_sum else sizes.amax(-1) if ord == 2 else sizes.amin(-1)
        return found[..., None, None].movedim((-2, -1), dims) if keepdim else found
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise RuntimeError(f"linalg.norm: ord={ord!r} is not a matrix norm")
    summed, compared = (axis(d, input.ndim) for d in (dims if abs(ord) == 1 else reversed(dims)))
    if summed == compared:
        raise RuntimeError(f"linalg.norm: dim {dims} names a dimension twice")
    totals = vector_norm(input, 1, summed, keepdim=True, dtype=dtype)
    if ord > 0 and not input.shape[compared]:
        return totals.sum(dims, keepdim)
    return totals.amax(dims, keepdim) if ord > 0 else totals.amin(dims, keepdim)


@common_keywords
def matrix_norm(
    input: Tensor, ord: float | str = "fro", dim: Dims = (-2, -1), keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    if input.ndim < 2 or len(integers(dim)) != 2:
        raise RuntimeError(f"linalg.matrix_norm: expected two dimensions, but got dim={dim} of {tuple(input.shape)}")
    return norm(input, ord, dim, keepdim, dtype=dtype)


@common_keywords
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    return input.cross(other, dim)


def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return A.diagonal(offset, dim1, dim2)


@common_keywords
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    x, y = narrowed(x, y)
    if x.dtype.is_half and x.dtype is y.dtype:  # a product can overflow where the sum does not
        return (x.float() * y.float()).sum(dim).to(x.dtype)
    return (x * y).sum(dim)


@common_keywords
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of a chain of matrices, multiplied from left to right."""
    if len(tensors) < 2 or any(x.ndim != 2 for x in tensors[1:-1]) or any(x.ndim not in (1, 2) for x in tensors):
        raise RuntimeError("multi_dot: expected two or more matrices, of which the first and last may be vectors")
    return functools.reduce(matmul, tensors)
