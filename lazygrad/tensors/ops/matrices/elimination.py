"""Inverses, solutions and determinants by Gauss-Jordan elimination, and Cholesky's factor."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.tensors.composite import composite
from lazygrad.tensors.faults import check_now, depend
from lazygrad.tensors.ops.keywords import common_keywords
from lazygrad.tensors.ops.matrices import steps
from lazygrad.tensors.ops.matrices.steps import LinAlgError, check_matrix, column, down, row, without_autocast
from lazygrad.tensors.ops.reductions.rows import take
from lazygrad.tensors.ops.shapes import cat

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor


class SignedLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class CheckedFactor(NamedTuple):
    L: Tensor
    info: Tensor


@composite
def _eliminate(wide: Value, pivots: Value, k: Value) -> tuple[Value, Value]:
    """Clears column `k`, by the largest of its elements that is left. A swap of rows negates the noted pivot."""
    rows = steps.row_numbers(wide)
    sizes = where(rows >= k, abs(column(wide, k)), -1)
    place = down(where((rows >= k) & ~(sizes < down(sizes, Op.MAX)), rows, wide.shape[-2] - 1), Op.MIN)
    chosen = take(wide, place.broadcast_to(row(wide, k).shape), -2)
    pivot, swapped = column(chosen, k), where(rows.eq(place), row(wide, k), wide)
    scaled = where(pivot.eq(0), 0, chosen / pivot)
    cleared = where(rows.eq(k), scaled, swapped - column(swapped, k) * scaled)
    return cleared, where(rows.eq(k), where(place.eq(k), pivot, -pivot), pivots)


def _elimination_grad(g_inverse: Any, g_det: Any, g_log: Any, _: Any, *results: Tensor) -> Tensor:
    inverse, det = results[:2]
    terms = [] if g_inverse is None else [-inverse.mT @ g_inverse @ inverse.mT]
    terms += [g[..., None, None] * inverse.mT for g in (g_log, None if g_det is None else g_det * det) if g is not None]
    return sum(terms, inverse.new_zeros(inverse.shape))


def _eliminated(name: str, a: Tensor) -> list[Tensor]:
    """The inverse, which is NaN if there is none, the determinant, the logarithm of its size, and its sign."""
    check_matrix(name, a)
    n = a.shape[-1]
    start = [cat([a.detach(), steps.identity(a, n)], -1), a.new_zeros(*a.shape[:-1], 1)]
    wide, pivots = steps.repeat(_eliminate, start, range(n))
    sign = pivots.sign().masked_fill(pivots.isnan(), math.nan).prod(-2)
    inverse = wide[..., n:].masked_fill(sign[..., None] == 0, math.nan)
    results = [inverse, pivots.prod(-2)[..., 0], pivots.abs().log().sum((-2, -1)), sign[..., 0]]
    return steps.with_rule(a, results, _elimination_grad)


def _inverse(name: str, a: Tensor) -> Tensor:
    inverse, *_, sign = _eliminated(name, a)
    return depend(inverse, check_now(sign != 0, f"{name}: the matrix is singular", LinAlgError))


@common_keywords
def inv(A: Tensor) -> Tensor:
    return _inverse("linalg.inv", A)


@common_keywords
def det(A: Tensor) -> Tensor:
    return _eliminated("det", A)[1]


@common_keywords
def slogdet(A: Tensor) -> SignedLog:
    *_, logarithm, sign = _eliminated("slogdet", A)
    return SignedLog(sign, logarithm)


def logdet(input: Tensor) -> Tensor:
    sign, logarithm = slogdet(input)
    return logarithm + sign.log()


@without_autocast()
def _refined(a: Tensor, inverse: Tensor, b: Tensor, left: bool) -> Tensor:
    """A product with the inverse leaves a larger residual than elimination would, until it is corrected once."""
    if not left:
        return _refined(a.mT, inverse.mT, b.mT, True).mT
    x = inverse @ b
    return x + inverse @ (b - a @ x)


@common_keywords
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    inverse = _inverse("linalg.solve", A)
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        if not left:
            raise RuntimeError("linalg.solve: left=False takes matrices, not vectors")
        return _refined(A, inverse, B[..., None], left)[..., 0]
    return _refined(A, inverse, B, left)


def upper_inverse(upper: Tensor) -> Tensor:
    """No rows are swapped, so this is substitution, and the zeros stay exact."""
    return _eliminated("linalg.solve_triangular", upper)[0]


@common_keywords
def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    check_matrix("linalg.solve_triangular", A)
    check_matrix("linalg.solve_triangular", B, square=False)
    triangle = (A if upper else A.mT).triu(int(unitriangular))
    triangle = triangle + steps.identity(A, A.shape[-1]) if unitriangular else triangle
    inverse = upper_inverse(triangle)
    return _refined(triangle, inverse, B, left) if upper else _refined(triangle.mT, inverse.mT, B, left)


@composite
def _cholesky_step(x: Value, k: Value) -> tuple[Value]:
    rows, columns = steps.row_numbers(x), build.iota(x.shape[-1])
    done = where(rows >= k, column(x, k) / m.sqrt(row(column(x, k), k)), 0)
    return (where(columns.eq(k), done, where(columns > k, x - done * steps.transposed(done), x)),)


def _cholesky_grad(g: Tensor, factor: Tensor) -> Tensor:
    inner, inverse = (factor.mT @ g).tril(), upper_inverse(factor.mT)
    return inverse @ (inner + inner.tril(-1).mT) @ inverse.mT / 2


def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> CheckedFactor:
    """`info` is 0, or the order of the first minor that is not positive definite."""
    check_matrix("linalg.cholesky", A)
    source = A.mT if upper else A
    (lower,) = steps.repeat(_cholesky_step, [source.detach()], range(A.shape[-1]))
    good = (lower.diagonal(0, -2, -1) > 0).sum(-1)  # all after a failure are NaN
    info = (good + 1).masked_fill(good == A.shape[-1], 0).int()
    if check_errors:
        lower = depend(lower, check_now(info == 0, "linalg.cholesky: the matrix is not positive-definite", LinAlgError))
    (factor,) = steps.with_rule(source, [lower.tril()], _cholesky_grad)
    return CheckedFactor(factor.mT if upper else factor, info)


@common_keywords
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    return cholesky_ex(A, upper=upper, check_errors=True).L
