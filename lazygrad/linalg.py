"""Norms, solvers and decompositions of matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lazygrad.core.arguments import Dims, axis, integers
from lazygrad.core.autocast import narrowed
from lazygrad.core.unknown_layouts import unknown_gradient_strides
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices.definite import cholesky, cholesky_ex
from lazygrad.ops.matrices.factors import lu, lu_factor, lu_factor_ex, lu_solve
from lazygrad.ops.matrices.general import eig, eigvals
from lazygrad.ops.matrices.householder import householder_product, qr
from lazygrad.ops.matrices.least_squares import lstsq
from lazygrad.ops.matrices.powers import matrix_exp, matrix_power
from lazygrad.ops.matrices.rules import LinAlgError, check_matrix
from lazygrad.ops.matrices.solve import det, inv, inv_ex, slogdet, solve, solve_ex, tensorinv, tensorsolve
from lazygrad.ops.matrices.spectra import eigh, eigvalsh, matrix_rank, pinv, svd, svdvals
from lazygrad.ops.matrices.triangular import solve_triangular
from lazygrad.ops.products import matmul
from lazygrad.ops.reductions.norms import vector_norm
from lazygrad.ops.shapes import cat
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "LinAlgError", "cholesky", "cholesky_ex", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals",
    "eigvalsh", "householder_product", "inv", "inv_ex", "lstsq", "lu", "lu_factor", "lu_factor_ex", "lu_solve",
    "matmul", "matrix_exp", "matrix_norm", "matrix_power", "matrix_rank", "multi_dot", "norm", "pinv", "qr", "slogdet",
    "solve", "solve_ex", "solve_triangular", "svd", "svdvals", "tensorinv", "tensorsolve", "vander", "vecdot",
    "vector_norm",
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
def cond(A: Tensor, p: float | str | None = None) -> Tensor:
    """The norm of the matrix times that of its inverse. By default it is the ratio of its extreme singular values."""
    by_values = p is None or p in (2, -2)
    check_matrix("linalg.cond", A, square=not by_values)
    if not by_values and p not in ("fro", "nuc", 1, -1, math.inf, -math.inf):
        raise RuntimeError(f"linalg.cond: p={p!r} is not a matrix norm")
    if not A.numel():
        return A.abs().new_zeros(A.shape[:-2])
    if p is None or by_values:
        sizes = svdvals(A)
        return sizes[..., -1] / sizes[..., 0] if p == -2 else sizes[..., 0] / sizes[..., -1]
    inverse, info = inv_ex(A)
    product = matrix_norm(A, p) * matrix_norm(inverse.masked_fill(info[..., None, None] > 0, 0), p)
    return product.masked_fill((info > 0) | product.isnan(), math.inf)


def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """The powers of `x` from 0 to `N - 1`, along a new last dimension."""
    x = x if x.ndim else x[None]
    N = x.shape[-1] if N is None else N
    if N <= 1 or x.dtype is dtypes.bool or x.dtype.is_half:
        raise RuntimeError(f"linalg.vander: expected N over 1 and no bools or halves, not N={N} and {x.dtype.name}")
    powers = x[..., None].expand(*x.shape, N - 1).cumprod(-1)
    return cat([powers.new_ones(*x.shape, 1), powers], -1)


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
    return (x.conj() * y).sum(dim)


@common_keywords
@unknown_gradient_strides
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of a chain of matrices, grouped so that it takes the fewest multiplications."""
    if len(tensors) < 2 or any(x.ndim != 2 for x in tensors[1:-1]) or any(x.ndim not in (1, 2) for x in tensors):
        raise RuntimeError("multi_dot: expected two or more matrices, of which the first and last may be vectors")
    first, *_, last = tensors
    sizes = [first.shape[0] if first.ndim == 2 else 1, *(x.shape[0] for x in tensors[1:])]
    sizes.append(last.shape[1] if last.ndim == 2 else 1)
    best = {(i, i + 1): (0, i) for i in range(len(tensors))}  # for each stretch, its cost and where to split it
    for length in range(2, len(sizes)):
        for i, j in enumerate(range(length, len(sizes))):
            costs = [(best[i, k][0] + best[k, j][0] + sizes[i] * sizes[k] * sizes[j], k) for k in range(j - 1, i, -1)]
            best[i, j] = min(costs, key=lambda choice: choice[0])

    def product(i: int, j: int) -> Tensor:
        return tensors[i] if j == i + 1 else matmul(product(i, best[i, j][1]), product(best[i, j][1], j))

    return product(0, len(tensors))
