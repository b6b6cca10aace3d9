"""Cholesky's factor, and the solutions and inverses that follow from it."""

from __future__ import annotations

from typing import NamedTuple

from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.core.conversion import in_columns
from lazygrad.core.deferred_checks import check_now, depend
from lazygrad.core.unknown_layouts import unknown_gradient_strides
from lazygrad.graph import build
from lazygrad.graph.routines import elimination
from lazygrad.graph.routines.matrices import transposed
from lazygrad.graph.value import Value
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import embedding, rules
from lazygrad.ops.matrices.rules import LinAlgError, check_matrix, check_system, full_precision
from lazygrad.ops.matrices.triangular import substitute

__all__ = ["cholesky_inverse", "cholesky_solve", "_CholeskyMethods"]


class CheckedFactor(NamedTuple):
    L: Tensor
    info: Tensor


@composite
def _cholesky(a: Value) -> tuple[Value, Value]:
    """The transposed factor, and `info`."""
    lower = elimination.cholesky(a)
    return transposed(lower), rules.first_failure(build.diagonal(lower) > 0)


def _real_cholesky(a: Tensor) -> tuple[Tensor, Tensor]:
    """The factor lies column by column, as the kernels give it and as it is returned."""
    factor, info = _cholesky(a)
    return factor.mT, info


def _complex_cholesky(a: Tensor) -> tuple[Tensor, Tensor]:
    factor, info = _real_cholesky(embedding.embedded(a, real_diagonal=True))
    return embedding.from_paired_rows(factor[..., ::2], real_diagonal=True), embedding.halved_info(info)


def _cholesky_grad(g: Tensor, factor: Tensor) -> Tensor:
    inner = (factor.mH @ g).tril()
    half = substitute(factor.mH, (inner + inner.tril(-1).mH) / 2, upper=True)
    return substitute(factor.mH, half.mH, upper=True).mH


def _cholesky_tangent(t: Tensor, factor: Tensor) -> list[Tensor]:
    """The factor's tangent. As in PyTorch, it assumes that `t` is Hermitian, while the gradient is symmetrized."""
    inner = substitute(factor, substitute(factor, t, upper=False).mH, upper=False).mH
    return [factor @ ((inner.tril() + inner.tril(-1)) / 2)]


@common_keywords
@full_precision
def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> CheckedFactor:
    """Cholesky's factor, and `info`: 0, or the order of the first minor that is not positive definite."""
    check_matrix("linalg.cholesky", A)
    lower, info = (_complex_cholesky if A.dtype.is_complex else _real_cholesky)((A.mH if upper else A).detach())
    if check_errors:
        lower = depend(lower, check_now(info == 0, "linalg.cholesky: the matrix is not positive-definite", LinAlgError))
    (factor,) = rules.with_rule(A, [lower], _cholesky_grad, _cholesky_tangent)
    return CheckedFactor(in_columns(factor.mH if upper else factor), info)


@common_keywords
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    return cholesky_ex(A, upper=upper, check_errors=True).L


@common_keywords
@full_precision
@unknown_gradient_strides
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    check_system("cholesky_solve", input2, input)
    lower = input2.mH if upper else input2
    return in_columns(substitute(lower.mH, substitute(lower, input, upper=False), upper=True))


@common_keywords
@full_precision
@unknown_gradient_strides
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    check_matrix("cholesky_inverse", input)
    doubt = check_now(input.diagonal(0, -2, -1) != 0, "cholesky_inverse: the factor is singular", LinAlgError)
    half = substitute(input.mH if upper else input, rules.identity(input, input.shape[-1]), upper=False)
    return depend(in_columns(half.mH @ half), doubt)


class _CholeskyMethods:
    cholesky_inverse = cholesky_inverse
    cholesky_solve = cholesky_solve
