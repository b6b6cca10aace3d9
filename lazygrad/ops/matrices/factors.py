"""The LU decomposition, and solutions from its factors. As in LAPACK, pivots count rows from one."""

from __future__ import annotations

from typing import Any, NamedTuple

from lazygrad.core.arguments import check_tensors
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.core.conversion import in_columns
from lazygrad.core.deferred_checks import check, check_now, depend
from lazygrad.core.unknown_layouts import unknown_batch_strides, unknown_gradient_strides
from lazygrad.graph import build, dtypes
from lazygrad.graph.routines import elimination
from lazygrad.graph.value import Value
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import complex_steps, rules
from lazygrad.ops.matrices.rules import check_matrix, check_system, full_precision
from lazygrad.ops.matrices.triangular import solve_triangle, substitute
from lazygrad.ops.shapes import cat

__all__ = ["lu_unpack"]


class Packed(NamedTuple):
    LU: Tensor
    pivots: Tensor


class CheckedPacked(NamedTuple):
    LU: Tensor
    pivots: Tensor
    info: Tensor


class Unpacked(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


@composite
def _lu(a: Value, *, pivoting: bool) -> tuple[Value, Value, Value]:
    packed, pivots = elimination.lu(a, pivoting)
    square = build.narrow(packed, a.ndim - 2, 0, a.shape[-1])
    return packed, pivots + 1, rules.first_failure(build.diagonal(square).ne(0))


_first_failure = composite(rules.first_failure)


def _complex_lu(a: Tensor, *, pivoting: bool) -> tuple[Tensor, Tensor, Tensor]:
    packed, pivots = complex_steps.lu(a, pivoting)
    return packed, pivots, _first_failure(packed.diagonal(0, -2, -1) != 0)


@composite
def _swapped(x: Value, pivots: Value, *, undo: bool = False) -> Value:
    return elimination.swapped(x, pivots - 1, undo)


def _lu_grad(g: Any, _: Any, packed: Tensor, pivots: Tensor) -> Tensor:
    """For a matrix that is not wide. A rule sees only floating-point results, so the pivots come as one."""
    g, count = rules.or_zeros(g, packed), packed.shape[-1]
    square, g_square, g_below = packed[..., :count, :], g[..., :count, :], g[..., count:, :]
    lower, upper = square.tril(-1) + rules.identity(square, count), square.triu()
    inner = (lower.mH @ g_square.tril(-1)).tril(-1) + (g_square.triu() @ upper.mH).triu()
    inner = inner - (packed[..., count:, :].mH @ g_below).triu()
    both = cat([substitute(lower.mH, inner, upper=True), g_below], -2)
    return _swapped(substitute(upper, both.mH, upper=True).mH, pivots.detach().int(), undo=True)


@common_keywords
@full_precision
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> CheckedPacked:
    """L and U in one matrix, the pivots, and `info`: 0, or the place of the first zero on the diagonal of U."""
    check_matrix("linalg.lu_factor", A, square=False)
    count = min(A.shape[-2:])
    tall = A[..., :count]
    packed, pivots, info = (_complex_lu if A.dtype.is_complex else _lu)(tall.detach(), pivoting=bool(pivot))
    packed = rules.with_rule(tall, [packed, pivots.to(A.dtype.to_real())], _lu_grad)[0]
    if count < A.shape[-1]:
        packed = cat([packed, solve_triangle(packed, _swapped(A[..., count:].clone(), pivots), False, unit=True)], -1)
    if check_errors:
        packed = depend(packed, check_now(info == 0, "linalg.lu_factor: U has a zero on its diagonal"))
    return CheckedPacked(in_columns(packed), pivots, info)


@common_keywords
def lu_factor(A: Tensor, *, pivot: bool = True) -> Packed:
    return Packed(*lu_factor_ex(A, pivot=pivot, check_errors=True)[:2])


def _checked_pivots(name: str, packed: Tensor, pivots: Tensor) -> Tensor:
    check_tensors(name, pivots)
    shape = (*packed.shape[:-2], min(packed.shape[-2:]))
    if pivots.dtype is not dtypes.int32 or pivots.shape != shape:
        raise RuntimeError(
            f"{name}: expected int32 pivots of shape {shape}, not {pivots.dtype.name} of {tuple(pivots.shape)}"
        )
    message = f"{name}: pivots must lie between 1 and {packed.shape[-2]}"
    return depend(pivots, check((pivots >= 1) & (pivots <= packed.shape[-2]), message))


@common_keywords
@unknown_batch_strides
@unknown_gradient_strides
def lu_unpack(LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> Unpacked:
    check_matrix("lu_unpack", LU_data, square=False)
    height, count = LU_data.shape[-2], min(LU_data.shape[-2:])
    p, lower, upper = (LU_data.new_empty(0) for _ in range(3))
    if unpack_pivots:
        p = _swapped(rules.identity(LU_data, height), _checked_pivots("lu_unpack", LU_data, LU_pivots)).mT.contiguous()
    if unpack_data:
        lower = LU_data[..., :count].tril(-1) + rules.identity(LU_data, height, count)
        upper = LU_data[..., :count, :].triu()
    return Unpacked(p, lower, upper)


@common_keywords
def lu(A: Tensor, *, pivot: bool = True) -> Unpacked:
    return lu_unpack(*lu_factor_ex(A, pivot=pivot)[:2], unpack_pivots=pivot)


@common_keywords
@full_precision
@unknown_gradient_strides
def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    check_system("linalg.lu_solve", LU, B, left)
    pivots, x = _checked_pivots("linalg.lu_solve", LU, pivots), B if left else B.mH
    batch = rules.common_batch(LU, B)
    x, pivots = x.expand(*batch, -1, -1), pivots.expand(*batch, -1)
    if adjoint == left:
        x = solve_triangle(LU.mH, solve_triangle(LU.mH, x, upper=False), upper=True, unit=True)
        x = _swapped(x, pivots, undo=True)
    else:
        x = solve_triangle(LU, solve_triangle(LU, _swapped(x, pivots), upper=False, unit=True), upper=True)
    return in_columns(x) if left else x.mH.resolve_conj().contiguous()
