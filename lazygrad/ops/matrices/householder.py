"""The QR decomposition, and products with the reflections that make it."""

from __future__ import annotations

from typing import Any, NamedTuple

from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.core.conversion import in_columns
from lazygrad.core.unknown_layouts import unknown_batch_strides, unknown_gradient_strides
from lazygrad.graph.routines.matrices import column_numbers, leading, row_numbers
from lazygrad.graph.routines.reflections import Triangularization, orthonormal
from lazygrad.graph.value import Value, where
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import complex_steps, embedding, rules
from lazygrad.ops.matrices.rules import check_matrix, full_precision
from lazygrad.ops.matrices.triangular import solve_triangle, substitute
from lazygrad.ops.shapes import cat

__all__ = ["geqrf", "orgqr", "ormqr", "_HouseholderMethods"]


class Factors(NamedTuple):
    Q: Tensor
    R: Tensor


class Reflected(NamedTuple):
    a: Tensor
    tau: Tensor


@composite
def _qr(tall: Value) -> tuple[Value, ...]:
    return tuple(Triangularization.of(tall))


@composite
def _form_q(packed: Value, tau: Value, *, complete: bool) -> Value:
    return orthonormal(packed, tau, packed.shape[-2 if complete else -1])


@composite
def _form_r(packed: Value, *, complete: bool) -> Value:
    top = leading(packed, packed.shape[-2 if complete else -1], packed.shape[-1])
    return where(row_numbers(top) <= column_numbers(top), top, 0)


def _factors(tall: Tensor, complete: bool) -> list[Tensor]:
    if not tall.dtype.is_complex:
        packed, tau = _qr(tall)
        return [_form_q(packed, tau, complete=complete), _form_r(packed, complete=complete)]
    (packed, tau), width = complex_steps.triangularized(tall), tall.shape[-2 if complete else -1]
    return [reflected(rules.identity(tall, tall.shape[-2], width), packed, tau), packed[..., :width, :].triu()]


def _qr_grad(g_q: Any, g_r: Any, q: Tensor, r: Tensor) -> Tensor:
    if r.shape[-2] != r.shape[-1]:
        raise RuntimeError("linalg.qr: mode='complete' has no gradient for more rows than columns")
    g_q, g_r = rules.or_zeros(g_q, q), rules.or_zeros(g_r, r)
    inner = embedding.with_real_diagonal((r @ g_r.mH - g_q.mH @ q).tril())
    return substitute(r, (g_q + q @ (inner + inner.tril(-1).mH)).mH, upper=True).mH


@common_keywords
@full_precision
@unknown_gradient_strides
def qr(A: Tensor, mode: str = "reduced") -> Factors:
    check_matrix("linalg.qr", A, square=False)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"linalg.qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    count, complete = min(A.shape[-2:]), mode == "complete"
    tall = A[..., :count]
    q, r = rules.with_rule(tall, _factors(tall.detach(), complete), _qr_grad)
    r = cat([r, q.mH @ A[..., count:].clone()], -1) if count < A.shape[-1] else r
    return Factors(A.new_empty(0) if mode == "r" else in_columns(q), in_columns(r))


def reflected(x: Tensor, packed: Tensor, tau: Tensor, backward: bool = False) -> Tensor:
    """`Q @ x` or `Q.mH @ x`, as the routines' `reflected`, but from operations that have derivatives."""
    height, count = packed.shape[-2], tau.shape[-1]
    v = packed[..., :count].tril(-1) + rules.identity(packed, height, count)
    weighted = (v * (tau if backward else tau.conj())[..., None, :]).mH
    return x - v @ solve_triangle(weighted @ v, weighted @ x, upper=not backward, unit=True)


def _geqrf_grad(*_: Any) -> Tensor:
    raise NotImplementedError("geqrf has no gradient. Use linalg.qr")


@common_keywords
@full_precision
def geqrf(input: Tensor) -> Reflected:
    """R above the vectors of the reflections whose product is Q, and the factor of each."""
    check_matrix("geqrf", input, square=False)
    count = min(input.shape[-2:])
    packed, tau = (complex_steps.triangularized if input.dtype.is_complex else _qr)(input.detach()[..., :count])
    if count < input.shape[-1]:
        packed = cat([packed, reflected(input.detach()[..., count:], packed, tau, backward=True)], -1)
    packed, tau = rules.with_rule(input, [packed, tau], _geqrf_grad)
    return Reflected(in_columns(packed), tau)


def _check_reflections(name: str, packed: Tensor, tau: Tensor) -> None:
    check_matrix(name, packed, square=False)
    fits = tau.ndim == packed.ndim - 1 and tau.shape[:-1] == packed.shape[:-2] and tau.dtype is packed.dtype
    if not fits or tau.shape[-1] > min(packed.shape[-2:]):
        raise RuntimeError(
            f"{name}: {packed.dtype.name} reflections of shape {tuple(packed.shape)} do not fit a tau that is "
            f"{tau.dtype.name} of shape {tuple(tau.shape)}"
        )


@common_keywords
@full_precision
@unknown_gradient_strides
def householder_product(input: Tensor, tau: Tensor) -> Tensor:
    """The first columns of the product of the reflections."""
    _check_reflections("linalg.householder_product", input, tau)
    if input.shape[-2] < input.shape[-1]:
        raise RuntimeError(f"linalg.householder_product: shape {tuple(input.shape)} has more columns than rows")
    return in_columns(reflected(rules.identity(input, *input.shape[-2:]), input, tau))


@common_keywords
def orgqr(input: Tensor, input2: Tensor) -> Tensor:
    return householder_product(input, input2)


@common_keywords
@full_precision
@unknown_gradient_strides
@unknown_batch_strides
def ormqr(input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    """`input3` times the product of the reflections, or its adjoint, which stands on the `left` or the right."""
    _check_reflections("ormqr", input, input2)
    check_matrix("ormqr", input3, square=False)
    x = input3 if left else input3.mH
    if x.shape[:-1] != input.shape[:-1] or x.dtype is not input.dtype:
        raise RuntimeError(f"ormqr: reflections of shape {tuple(input.shape)} do not fit {tuple(input3.shape)}")
    x = reflected(x, input, input2, backward=transpose == left)
    return in_columns(x if left else x.mH)


class _HouseholderMethods:
    geqrf = geqrf
    orgqr = orgqr
    ormqr = ormqr
