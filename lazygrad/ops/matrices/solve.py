"""Inverses, solutions and determinants by Gauss-Jordan elimination, and Cholesky's factor."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

from lazygrad.core.base import Tensor, mode
from lazygrad.core.composite import composite
from lazygrad.core.conversion import in_columns
from lazygrad.core.deferred_checks import check_now, depend
from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import steps
from lazygrad.ops.matrices.jacobi import svd
from lazygrad.ops.matrices.steps import LinAlgError, check_matrix, column, down, full_precision, row
from lazygrad.ops.matrices.triangular import upper_inverse
from lazygrad.ops.reductions.rows import take
from lazygrad.ops.shapes import cat

__all__ = ["det", "logdet", "slogdet", "_SolveMethods"]


class SignedLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class CheckedFactor(NamedTuple):
    L: Tensor
    info: Tensor


@composite
def _eliminate(wide: Value, pivots: Value, k: Value) -> tuple[Value, Value]:
    """Eliminate column `k` with partial pivoting. A row swap negates the stored pivot, for the determinant's sign."""
    rows = steps.row_numbers(wide)
    sizes = where(rows >= k, abs(column(wide, k)), -1)
    place = down(where((rows >= k) & ~(sizes < down(sizes, Op.MAX)), rows, wide.shape[-2] - 1), Op.MIN)
    chosen = take(wide, place.broadcast_to(row(wide, k).shape), -2)
    pivot, swapped = column(chosen, k), where(rows.eq(place), row(wide, k), wide)
    scaled = where(pivot.eq(0), 0, chosen / pivot)
    # A row that repeats the chosen one must become exactly zero, or rounding would hide that the matrix is singular.
    removed = where(column(swapped, k).eq(pivot) & pivot.ne(0), chosen, column(swapped, k) * scaled)
    cleared = where(rows.eq(k), scaled, swapped - removed)
    return cleared, where(rows.eq(k), where(place.eq(k), pivot, -pivot), pivots)


def _adjugate(a: Tensor) -> Tensor:
    """The determinant's gradient by the singular values, which needs no inverse."""
    u, s, vh = svd(a)
    others = s[..., None, :].where(~steps.identity(a, a.shape[-1]).bool(), 1).prod(-1)
    return u * (others * det((u @ vh).detach())[..., None])[..., None, :] @ vh


def _det_slope(a: Tensor, inverse: Tensor, det: Tensor) -> Tensor:
    """The determinant's gradient. As in PyTorch, a singular matrix gets zeros, except under `create_graph`."""
    if a.shape[-1] == 1:
        return a.new_ones(a.shape)
    if (mode.grad or mode.as_if_recorded) and not steps.holds_everywhere(det != 0):
        return _adjugate(a)
    return (det[..., None, None] * inverse.mT).masked_fill(det[..., None, None] == 0, 0)


def _elimination_grad(g_inverse: Any, g_det: Any, g_log: Any, _: Any, g_a: Any, *results: Tensor) -> Tensor:
    inverse, det, *_, a = results
    terms = [] if g_inverse is None else [-inverse.mT @ g_inverse @ inverse.mT]
    terms += [] if g_det is None else [g_det[..., None, None] * _det_slope(a, inverse, det)]
    terms += [] if g_log is None else [g_log[..., None, None] * inverse.mT]
    return sum(terms, steps.or_zeros(g_a, a))


def _eliminated(name: str, a: Tensor) -> list[Tensor]:
    """The inverse, which is NaN if there is none, the determinant, the logarithm of its size, and its sign."""
    check_matrix(name, a)
    n = a.shape[-1]
    start = [cat([a.detach(), steps.identity(a, n)], -1), a.new_zeros(*a.shape[:-1], 1)]
    wide, pivots = steps.repeat(_eliminate, start, range(n))
    sign = pivots.sign().masked_fill(pivots.isnan(), math.nan).prod(-2)
    inverse = wide[..., n:].masked_fill(sign[..., None] == 0, math.nan)
    results = [inverse, pivots.prod(-2)[..., 0], pivots.abs().log().sum((-2, -1)), sign[..., 0]]
    return steps.with_rule(a, [*results, a.detach()], _elimination_grad)[:-1]


def _inverse(name: str, a: Tensor) -> Tensor:
    inverse, *_, sign = _eliminated(name, a)
    return depend(inverse, check_now(sign != 0, f"{name}: the matrix is singular", LinAlgError))


@common_keywords
@full_precision
def inv(A: Tensor) -> Tensor:
    return in_columns(_inverse("linalg.inv", A))


@common_keywords
def det(A: Tensor) -> Tensor:
    return _eliminated("det", A)[1]


@common_keywords
def slogdet(A: Tensor) -> SignedLog:
    *_, logarithm, sign = _eliminated("slogdet", A)
    return SignedLog(sign.masked_fill(sign.isnan(), 0), logarithm)


def logdet(input: Tensor) -> Tensor:
    sign, logarithm = slogdet(input)
    return logarithm + sign.log()


def _refined(a: Tensor, inverse: Tensor, b: Tensor, left: bool) -> Tensor:
    """Solve by the inverse and one step of iterative refinement, which makes the residual as small as elimination's."""
    if not left:
        return _refined(a.mT, inverse.mT, b.mT, True).mT
    x = inverse @ b
    return x + inverse @ (b - a @ x)


@common_keywords
@full_precision
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    A, B = A.clone(), B.clone()  # as in PyTorch, the program may change them before `backward`
    inverse = _inverse("linalg.solve", A)
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        if not left:
            raise RuntimeError("linalg.solve: left=False takes matrices, not vectors")
        return in_columns(_refined(A, inverse, B[..., None], left)[..., 0])
    x = _refined(A, inverse, B, left)
    return in_columns(x) if left else x.contiguous()


@composite
def _cholesky_step(x: Value, k: Value) -> tuple[Value]:
    rows, columns = steps.row_numbers(x), build.iota(x.shape[-1])
    done = where(rows >= k, column(x, k) / m.sqrt(row(column(x, k), k)), 0)
    return (where(columns.eq(k), done, where(columns > k, x - done * steps.transposed(done), x)),)


def _cholesky_grad(g: Tensor, factor: Tensor) -> Tensor:
    inner, inverse = (factor.mT @ g).tril(), upper_inverse(factor.mT)
    return inverse @ (inner + inner.tril(-1).mT) @ inverse.mT / 2


def _cholesky_tangent(upper: bool, t: Tensor, factor: Tensor) -> list[Tensor]:
    """The factor's tangent. As in PyTorch, it assumes that `t` is symmetric, while the gradient is symmetrized."""
    inverse = upper_inverse(factor.mT)
    inner = inverse.mT @ (t.mT if upper else t) @ inverse
    return [factor @ ((inner.tril() + inner.tril(-1)) / 2)]


@common_keywords
@full_precision
def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> CheckedFactor:
    """Cholesky's factor, and `info`: 0, or the order of the first minor that is not positive definite."""
    check_matrix("linalg.cholesky", A)
    source = A.mT if upper else A
    (lower,) = steps.repeat(_cholesky_step, [source.detach()], range(A.shape[-1]))
    good = (lower.diagonal(0, -2, -1) > 0).sum(-1)  # all after a failure are NaN
    info = (good + 1).masked_fill(good == A.shape[-1], 0).int()
    if check_errors:
        lower = depend(lower, check_now(info == 0, "linalg.cholesky: the matrix is not positive-definite", LinAlgError))
    (factor,) = steps.with_rule(source, [lower.tril()], _cholesky_grad, partial(_cholesky_tangent, upper))
    return CheckedFactor(in_columns(factor.mT if upper else factor), info)


@common_keywords
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    return cholesky_ex(A, upper=upper, check_errors=True).L


class _SolveMethods:
    det = det
    logdet = logdet
    slogdet = slogdet
