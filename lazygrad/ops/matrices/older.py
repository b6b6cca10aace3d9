"""The top-level functions that predate `linalg`, with their own arguments and results."""

from __future__ import annotations

from typing import NamedTuple

from lazygrad.core.base import Tensor
from lazygrad.core.conversion import in_columns
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import householder, jacobi
from lazygrad.ops.matrices.solve import inv
from lazygrad.ops.matrices.steps import full_precision
from lazygrad.ops.matrices.triangular import check_system, solve_triangular, substitute

__all__ = ["cholesky_solve", "inverse", "pinverse", "qr", "svd", "triangular_solve", "_OlderMethods"]


class Singular(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


class Solution(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


@common_keywords
def inverse(input: Tensor) -> Tensor:
    return inv(input)


@full_precision
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    return jacobi.pinv(input, rcond)


@common_keywords
def qr(input: Tensor, some: bool = True) -> householder.Factors:
    return householder.qr(input, "reduced" if some else "complete")


@common_keywords
def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> Singular:
    u, s, vh = jacobi.svd(input, full_matrices=not (some and compute_uv))
    return Singular(u, s, vh.mT) if compute_uv else Singular(u.new_zeros(u.shape), s, vh.new_zeros(vh.shape))


@common_keywords
@full_precision
def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Solution:
    x = solve_triangular(A.mT if transpose else A, input, upper=upper != transpose, unitriangular=unitriangular)
    return Solution(x, in_columns(A.expand(*x.shape[:-2], -1, -1)))


@common_keywords
@full_precision
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    check_system("cholesky_solve", input2, input)
    lower = input2.mT if upper else input2
    return in_columns(substitute(lower.mT, substitute(lower, input, upper=False), upper=True))


class _OlderMethods:
    cholesky_solve = cholesky_solve
    inverse = inverse
    pinverse = pinverse
    qr = qr
    svd = svd
    triangular_solve = triangular_solve
