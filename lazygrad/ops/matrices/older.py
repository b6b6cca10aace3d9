"""The top-level functions that predate `linalg`, with their own arguments and results."""

from __future__ import annotations

from typing import NamedTuple

from lazygrad.core.base import Tensor
from lazygrad.core.conversion import in_columns
from lazygrad.core.unknown_layouts import unknown_batch_strides, unknown_gradient_strides
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import definite, factors, householder, spectra
from lazygrad.ops.matrices.rules import full_precision
from lazygrad.ops.matrices.solve import inv
from lazygrad.ops.matrices.triangular import solve_triangular

__all__ = ["cholesky", "inverse", "lu", "lu_solve", "pinverse", "qr", "svd", "triangular_solve", "_OlderMethods"]


class Singular(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


class Solution(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


@common_keywords
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    return definite.cholesky(input, upper=upper)


@common_keywords
def inverse(input: Tensor) -> Tensor:
    return inv(input)


@full_precision
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    return spectra.pinv(input, rcond)


@common_keywords
def qr(input: Tensor, some: bool = True) -> householder.Factors:
    return householder.qr(input, "reduced" if some else "complete")


@common_keywords
def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> Singular:
    u, s, vh = spectra.svd(input, full_matrices=not (some and compute_uv))
    return Singular(u, s, vh.mH) if compute_uv else Singular(u.new_zeros(u.shape), s, vh.new_zeros(vh.shape))


@common_keywords
@full_precision
@unknown_gradient_strides
@unknown_batch_strides
def triangular_solve(
    input: Tensor, A: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Solution:
    x = solve_triangular(A.mT if transpose else A, input, upper=upper != transpose, unitriangular=unitriangular)
    return Solution(x, in_columns(A.expand(*x.shape[:-2], -1, -1)))


@common_keywords
def lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    return tuple(factors.lu_factor_ex(A, pivot=pivot)[: 3 if get_infos else 2])


@common_keywords
@unknown_batch_strides
def lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    return factors.lu_solve(LU_data, LU_pivots, input)


class _OlderMethods:
    cholesky = cholesky
    inverse = inverse
    lu = lu
    lu_solve = lu_solve
    pinverse = pinverse
    qr = qr
    svd = svd
    triangular_solve = triangular_solve
