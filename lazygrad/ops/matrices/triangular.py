"""Triangular systems, solved by substitution."""

from __future__ import annotations

from typing import Any

from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.core.conversion import in_columns
from lazygrad.core.unknown_layouts import unknown_gradient_strides
from lazygrad.graph.routines import elimination
from lazygrad.graph.value import Value
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import embedding, rules
from lazygrad.ops.matrices.rules import check_system
from lazygrad.ops.shapes import cat


@composite
def _substitute(a: Value, b: Value, *, upper: bool, unit: bool) -> Value:
    return elimination.substitute(a, b, upper, unit)


def _substitute_complex(a: Tensor, b: Tensor, *, upper: bool, unit: bool) -> Tensor:
    """With ones on its diagonal, the real form of a triangular matrix is triangular too."""
    if not unit:
        diagonal = a.diagonal(0, -2, -1)[..., None]
        a, b = a / diagonal, b / diagonal
    real_system = embedding.embedded(a, real_diagonal=True), embedding.paired_rows(b)
    return embedding.from_paired_rows(_substitute(*real_system, upper=upper, unit=True))


@rules.over_batches
def substitute(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """Solve `a @ x = b` for a triangular `a`. It reads one triangle, but the gradient for `a` fills both."""

    def _solve_triangular_grad(g_x: Any, g_a: Any, x: Tensor, a: Tensor) -> Tensor:
        g_b = substitute(a.mH, rules.or_zeros(g_x, x), not upper, unit)
        return cat([rules.or_zeros(g_a, a) - g_b @ x.mH, g_b], -1)

    x = (_substitute_complex if a.dtype.is_complex else _substitute)(a.detach(), b.detach(), upper=upper, unit=unit)
    return rules.with_rule(cat([a, b], -1), [x, a.detach()], _solve_triangular_grad)[0]


def solve_triangle(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """As `substitute`, with a gradient only for the elements that it reads."""
    if rules.is_differentiated(a):
        a = a.triu(int(unit)) if upper else a.tril(-int(unit))
    return substitute(a, b, upper, unit)


def upper_inverse(upper: Tensor) -> Tensor:
    return substitute(upper, rules.identity(upper, upper.shape[-1]), upper=True)


@common_keywords
@unknown_gradient_strides
def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    check_system("linalg.solve_triangular", A, B, left)
    if left:
        return in_columns(solve_triangle(A, B, upper, unitriangular))
    return in_columns(solve_triangle(A.mT, B.mT, not upper, unitriangular).mT)
