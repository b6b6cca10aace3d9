"""Triangular systems, solved by substitution."""

from __future__ import annotations

from typing import Any

from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.core.conversion import in_columns
from lazygrad.graph.value import Value, broadcast_shapes, where
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import steps
from lazygrad.ops.matrices.steps import check_matrix, column, row
from lazygrad.ops.shapes import cat


def _substitution(x: Value, a: Value, k: Value, is_pending: Value) -> tuple[Value]:
    """Solves for row `k`, and takes its share out of the rows that are still to be solved for."""
    solved = row(x, k) / row(column(a, k), k)
    return (where(steps.row_numbers(x).eq(k), solved, where(is_pending, x - column(a, k) * solved, x)),)


@composite
def _substitute_back(x: Value, a: Value, k: Value) -> tuple[Value]:
    return _substitution(x, a, k, steps.row_numbers(x) < k)


@composite
def _substitute_forward(x: Value, a: Value, k: Value) -> tuple[Value]:
    return _substitution(x, a, k, steps.row_numbers(x) > k)


def substitute(a: Tensor, b: Tensor, upper: bool) -> Tensor:
    """Solve `a @ x = b` for a triangular `a`. It reads one triangle, but the gradient for `a` fills both."""
    n, batch = a.shape[-1], broadcast_shapes(a.shape[:-2], b.shape[:-2])
    b = b.expand(*batch, -1, -1)
    step, order = (_substitute_back, reversed(range(n))) if upper else (_substitute_forward, range(n))
    (x,) = steps.repeat(step, [b.detach()], order, a.detach())

    def _solve_triangular_grad(g_x: Any, g_a: Any, x: Tensor, a: Tensor) -> Tensor:
        g_b = substitute(a.mT, steps.or_zeros(g_x, x), not upper)
        return cat([steps.or_zeros(g_a, a) - g_b @ x.mT, g_b], -1)

    a = a.expand(*batch, -1, -1)
    return steps.with_rule(cat([a, b], -1), [x, a.detach()], _solve_triangular_grad)[0]


def upper_inverse(upper: Tensor) -> Tensor:
    return substitute(upper, steps.identity(upper, upper.shape[-1]), upper=True)


def check_system(name: str, a: Tensor, b: Tensor, left: bool = True) -> None:
    check_matrix(name, a)
    check_matrix(name, b, square=False)
    if b.shape[-2 if left else -1] != a.shape[-1] or a.dtype is not b.dtype:
        raise RuntimeError(
            f"{name}: {a.dtype.name} matrices of shape {tuple(a.shape)} do not fit a right-hand side that is "
            f"{b.dtype.name} of shape {tuple(b.shape)}"
        )


@common_keywords
def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    check_system("linalg.solve_triangular", A, B, left)
    triangle = A.triu(int(unitriangular)) if upper else A.tril(-int(unitriangular))
    triangle = triangle + steps.identity(A, A.shape[-1]) if unitriangular else triangle
    return in_columns(substitute(triangle, B, upper) if left else substitute(triangle.mT, B.mT, not upper).mT)
