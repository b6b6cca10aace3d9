"""Eigenvalues of symmetric matrices, singular values, and the rank and pseudoinverse that follow from them."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

from lazygrad.core.autocast import narrowed, without_autocast
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.core.conversion import in_columns
from lazygrad.core.deferred_checks import check_now, depend
from lazygrad.core.layout.layouts import contiguous_format
from lazygrad.core.typeinfo import finfo
from lazygrad.core.unknown_layouts import unknown_gradient_strides
from lazygrad.graph import build
from lazygrad.graph.ops import Op
from lazygrad.graph.routines import spectra
from lazygrad.graph.value import Value
from lazygrad.ops.creation import arange
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import complex_steps, embedding, rules
from lazygrad.ops.matrices.householder import reflected
from lazygrad.ops.pointwise.complex_parts import complex as from_parts
from lazygrad.ops.shapes import cat


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Singular(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@composite
def _eigvalsh(a: Value) -> Value:
    return spectra.eigenvalues(a)


@composite
def _eigh(a: Value) -> tuple[Value, Value]:
    return spectra.eigenpairs(a)


@composite
def _svdvals(a: Value) -> Value:
    return spectra.singular_values(a)


@composite
def _svd(a: Value, *, complete: bool) -> tuple[Value, Value, Value]:
    return spectra.singular_triples(a, a.shape[-2 if complete else -1])


@composite
def _has_converged(a: Value, values: Value) -> Value:
    """As in LAPACK, an infinity in the matrix gives values of NaN and is no failure."""
    largest = build.reduce(abs(a), Op.MAX, [a.ndim - 2, a.ndim - 1])
    return values.eq(values) | build.unsqueeze(largest, largest.ndim).eq(math.inf)


def _after_first_row(x: Tensor, packed: Tensor, tau: Tensor) -> Tensor:
    """`Q @ x` for real `x`, and the reflections of a square matrix that start one row below its diagonal."""
    x = x.to(packed.dtype)
    return cat([x[..., :1, :], reflected(x[..., 1:, :], packed[..., 1:, :], tau[..., :-1])], -2)


def _complex_eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    packed, tau = complex_steps.tridiagonalized(a)
    values, vectors = _eigh(_symmetric(packed.real.triu(-1), "L"))
    return values, _after_first_row(vectors, packed, tau)


def _complex_svd(a: Tensor, *, complete: bool) -> tuple[Tensor, Tensor, Tensor]:
    (packed, left, right), (height, count) = complex_steps.bidiagonalized(a), a.shape[-2:]
    square, basis = packed[..., :count, :], rules.identity(a, height, height if complete else count)
    u, s, v = _svd(square.real.triu().tril(1), complete=False)
    u = cat([basis[..., :count] @ u.to(a.dtype), basis[..., count:]], -1)
    return reflected(u, packed, left), s, _after_first_row(v, square.mH, right)


def converged(name: str, a: Tensor, values: Tensor, *others: Tensor) -> list[Tensor]:
    """The results of an iteration on `a`. It raises if the values are NaN, which is how a routine reports a failure."""
    message = f"{name}: the algorithm failed to converge, as the matrix has a NaN or is ill-conditioned"
    doubt = check_now(_has_converged(a.abs() if a.dtype.is_complex else a, values), message, rules.LinAlgError)
    return [depend(x, doubt) for x in (values, *others)]


def _symmetric(a: Tensor, triangle: str) -> Tensor:
    """The symmetric or Hermitian matrix that has this triangle of `a`."""
    rules.check_matrix("linalg.eigh", a)
    if triangle.upper() not in ("L", "U"):
        raise RuntimeError(f"linalg.eigh: UPLO must be 'L' or 'U', not {triangle!r}")
    lower = (a if triangle.upper() == "L" else a.mH).detach().tril()
    return embedding.with_real_diagonal(lower) + lower.tril(-1).mH


def _once(values: Tensor, copies: int) -> Tensor:
    """The values without their copies."""
    return values if copies == 1 else values[..., ::copies].clone(memory_format=contiguous_format)


def _in_order(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(-1, order[..., None, :].expand(x.shape))


def _are_copies(values: Tensor, copies: int) -> Tensor:
    """Whether values `i` and `j` are one by construction. A complex matrix's real form has two copies of each."""
    run = arange(values.shape[-1], device=values.device) // copies
    return run[:, None] == run


def _divided(x: Tensor, real: Tensor) -> Tensor:
    """Part by part, so that an infinite divisor gives zero."""
    return from_parts(x.real / real, x.imag / real) if x.dtype.is_complex else x / real


def _over_gaps(x: Tensor, values: Tensor, copies: int) -> Tensor:
    """Element (i, j) over `values[j] - values[i]`, and zero between a value and its copies, itself included."""
    return _divided(x, (values[..., None, :] - values[..., None]).masked_fill(_are_copies(values, copies), math.inf))


def _eigh_grad(copies: int, g_values: Any, g_vectors: Any, values: Tensor, vectors: Tensor) -> Tensor:
    inner = rules.or_zeros(g_values, values).diag_embed().to(vectors.dtype)
    if g_vectors is not None:
        turn = vectors.mH @ g_vectors
        inner = inner + _over_gaps((turn - turn.mH) / 2, values, copies)
    return vectors @ inner @ vectors.mH


def _eigh_tangent(copies: int, t: Tensor, values: Tensor, vectors: Tensor) -> list[Tensor]:
    """The tangents of the eigenvalues and eigenvectors. As in PyTorch, it assumes that `t` is symmetric."""
    inner = vectors.mH @ t @ vectors
    return [inner.diagonal(0, -2, -1).real, vectors @ _over_gaps(inner, values, copies)]


def _eigenpairs(a: Tensor, triangle: str, copies: int) -> Eigen:
    symmetric = _symmetric(a, triangle)
    values, vectors = converged("linalg.eigh", symmetric, *(_complex_eigh if a.dtype.is_complex else _eigh)(symmetric))
    values, order = values.sort()
    derivatives = partial(_eigh_grad, copies), partial(_eigh_tangent, copies)
    values, vectors = rules.with_rule(a, [values, _in_order(vectors, order)], *derivatives)
    return Eigen(values, in_columns(vectors))


@common_keywords
@rules.full_precision
def eigh(A: Tensor, UPLO: str = "L") -> Eigen:
    return _eigenpairs(A, UPLO, copies=1)


@common_keywords
@rules.full_precision
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    rules.check_matrix("linalg.eigvalsh", A)
    a, copies = (embedding.embedded(A, real_diagonal=True), 2) if A.dtype.is_complex else (A, 1)
    if rules.is_differentiated(a):
        return _once(_eigenpairs(a, UPLO, copies).eigenvalues, copies)
    symmetric = _symmetric(a, UPLO)
    return _once(converged("linalg.eigvalsh", symmetric, _eigvalsh(symmetric))[0], copies)


def _svd_grad(copies: int, g_u: Any, g_s: Any, g_v: Any, u: Tensor, s: Tensor, v: Tensor) -> Tensor:
    """The gradient of `svd`, for a matrix that is at least as tall as it is wide."""
    result = u * rules.or_zeros(g_s, s)[..., None, :]
    if g_u is not None or g_v is not None:
        g_u, g_v, across = rules.or_zeros(g_u, u), rules.or_zeros(g_v, v), s[..., None, :]
        left, right = u.mH @ g_u, v.mH @ g_v
        left_turn, right_turn = left - left.mH, right - right.mH
        inner = _over_gaps(left_turn * across + s[..., None] * right_turn, s * s, copies)
        if copies > 1 or u.dtype.is_complex:  # a change of phase, which matters only if U's and V's differ
            inner = inner + _divided(left_turn - right_turn, (4 * across).where(_are_copies(s, copies), math.inf))
        result = result + u @ inner
        result = result + (g_u - u @ left) / across if u.shape[-2] > u.shape[-1] else result
    return result @ v.mH


def _singular_triples(a: Tensor, complete: bool, copies: int) -> Singular:
    *_, height, count = a.shape
    if height < count:
        u, s, vh = _singular_triples(a.mT, complete, copies)
        return Singular(in_columns(vh.mT), s, in_columns(u.mT))
    basis, s, v = (_complex_svd if a.dtype.is_complex else _svd)(a.detach(), complete=complete)
    s, basis, v = converged("linalg.svd", a.detach(), s, basis, v)
    s, order = s.sort(descending=True)
    results = [_in_order(basis[..., :count], order), s, _in_order(v, order)]
    u, s, v = rules.with_rule(a, results, partial(_svd_grad, copies))
    return Singular(in_columns(cat([u, basis[..., count:]], -1)), s, in_columns(v.mH))


@common_keywords
@rules.full_precision
@unknown_gradient_strides
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> Singular:
    rules.check_matrix("linalg.svd", A, square=False)
    return _singular_triples(A, bool(full_matrices), copies=1)


@common_keywords
@rules.full_precision
@unknown_gradient_strides
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    rules.check_matrix("linalg.svdvals", A, square=False)
    a, copies = (embedding.embedded(A), 2) if A.dtype.is_complex else (A, 1)
    if rules.is_differentiated(a):
        return _once(_singular_triples(a, False, copies).S, copies)
    tall = (a.mT if a.shape[-2] < a.shape[-1] else a).detach()
    return _once(converged("linalg.svdvals", tall, _svdvals(tall))[0], copies)


def _cutoff(a: Tensor, sizes: Tensor, atol: Any, rtol: Any) -> Tensor:
    """The threshold at or below which a singular value counts as zero."""
    if rtol is None:
        default = finfo(a.dtype).eps * max(a.shape[-2:])
        rtol = default if atol is None else (atol <= 0) * default
    largest = sizes.amax(-1) if sizes.shape[-1] else sizes.sum(-1)
    return (largest * rtol).clamp_min(0 if atol is None else atol)[..., None]


@common_keywords
@rules.full_precision
def matrix_rank(A: Tensor, tol: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None) -> Tensor:
    sizes = eigvalsh(A.detach()).abs() if hermitian else svdvals(A.detach())
    atol, rtol = (atol, rtol) if tol is None else (tol, rtol if rtol is not None else 0)
    return (sizes > _cutoff(A, sizes, atol, rtol)).sum(-1)


@common_keywords
@unknown_gradient_strides
def pinv(A: Tensor, rcond: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None) -> Tensor:
    if hermitian:
        s, u = eigh(A.detach())
        vh = u.mH
    else:
        u, s, vh = svd(A.detach(), full_matrices=False)
    kept = s.abs() > _cutoff(A, s.abs(), atol, rtol if rcond is None else rcond)
    with without_autocast():
        inverse = vh.mH * s.reciprocal().where(kept, 0)[..., None, :] @ u.mH
    return narrowed(rules.with_rule(A, [inverse.to(A.dtype), A.detach()], _pinv_grad)[0])[0]


def _pinv_grad(g: Any, g_a: Any, p: Tensor, a: Tensor) -> Tensor:
    """The gradient of `pinv`. A rule sees only results, so the matrix `a` is passed as a second one."""
    g = rules.or_zeros(g, p).mH
    left, right = g @ p @ p.mH, p.mH @ p @ g
    return left - a @ p @ left + right - right @ p @ a - p.mH @ g.mH @ p.mH + rules.or_zeros(g_a, a)
