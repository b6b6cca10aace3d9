"""Eigenvalues of symmetric matrices, and singular values, by Jacobi's rotations of all columns in pairs."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from lazygrad.core.autocast import narrowed, without_autocast
from lazygrad.core.base import Tensor
from lazygrad.core.composite import Composite, composite
from lazygrad.core.conversion import in_columns
from lazygrad.core.deferred_checks import check_now, depend
from lazygrad.core.typeinfo import finfo
from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.value import Value, where
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import steps
from lazygrad.ops.matrices.householder import householder
from lazygrad.ops.matrices.steps import down, transposed
from lazygrad.ops.reductions.rows import take
from lazygrad.ops.shapes import cat

_SWEEPS = 40  # the limit on passes over all pairs. Once the error is small, each pass squares it.


class Eigen(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class Singular(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _rounds(count: int) -> int:
    return count - 1 + count % 2


def _partners(count: int, k: Value) -> Value:
    """Each column's partner in round `k` of a round-robin. With an odd count, one column is its own partner."""
    own, circle = build.iota(count), _rounds(count)
    across = m.fmod(2 * k + circle - own, circle)
    return where(own.eq(circle), k, where(across.eq(own), circle if circle < count else own, across))


def _of_partners(x: Value, partners: Value) -> Value:
    return take(x, partners.broadcast_to(x.shape), -1)


def _rotation(own: Value, shared: Value, partners: Value, floor: float) -> tuple[Value, Value, Value]:
    """For each column, the cosine and sine that diagonalize its pair's 2 x 2 matrix, and whether it needs rotating."""
    places, other, eps = build.iota(partners.shape[0]), _of_partners(own, partners), finfo(own.dtype).eps
    matters = partners.ne(places) & (abs(shared) > m.maximum(eps * m.sqrt(abs(own * other)), floor))
    gap = other - own
    tangent = 2 * shared / (abs(gap) + m.hypot(gap, 2 * shared))
    tangent = where(matters, where((gap > 0) | (gap.eq(0) & (places < partners)), tangent, -tangent), 0)
    cosine = build.stored(m.rsqrt(1 + tangent * tangent))
    return cosine, build.stored(cosine * tangent), matters


def _turned(x: Value, cosine: Value, sine: Value, partners: Value) -> Value:
    return x - sine * (_of_partners(x, partners) + sine / (1 + cosine) * x)  # which rounds less than cosine * x


@composite
def _rotate_both_sides(x: Value, vectors: Value, moved: Value, k: Value) -> tuple[Value, Value, Value]:
    partners, shape = _partners(x.shape[-1], k), moved.shape
    both = take(x, partners.broadcast_to(shape), -2)
    shared = (both + _of_partners(both, partners)) / 2  # so that a pair agrees on it to the last bit
    own = build.reshape(build.diagonal(x), shape)
    cosine, sine, matters = _rotation(own, shared, partners, finfo(x.dtype).eps / 64)
    x = _turned(transposed(_turned(x, cosine, sine, partners)), cosine, sine, partners)
    cleared = matters & steps.row_numbers(x).eq(partners)
    return where(cleared, 0, x), _turned(vectors, cosine, sine, partners), moved | matters


@composite
def _rotate_columns(x: Value, vectors: Value, moved: Value, k: Value) -> tuple[Value, Value, Value]:
    partners = _partners(x.shape[-1], k)
    shared = down(x * _of_partners(x, partners))
    cosine, sine, matters = _rotation(down(x * x), shared, partners, finfo(x.dtype).eps ** 3)
    return _turned(x, cosine, sine, partners), _turned(vectors, cosine, sine, partners), moved | matters


def _converged(name: str, step: Composite, a: Tensor) -> list[Tensor]:
    """Repeat sweeps of `step` until nothing rotates, which takes a read from the device after each.

    It gives the rotated matrix divided by a scale, the product of the rotations, and that scale.
    """
    count = a.shape[-1]
    doubt = check_now(
        ~a.isnan(), f"{name}: the algorithm failed to converge, as the matrix has a NaN", steps.LinAlgError
    )
    scale = a.abs().amax((-2, -1)).clamp_min(finfo(a.dtype).tiny) if a.numel() else a.new_ones(a.shape[:-2])
    state = [a / scale[..., None, None], steps.identity(a, count)]
    for _ in range(_SWEEPS if a.numel() else 0):
        *state, moved = steps.repeat(step, [*state, a.new_zeros(*a.shape[:-2], 1, count).bool()], range(_rounds(count)))
        if steps.holds_everywhere(~moved):
            break
    return [depend(x, doubt) for x in (*state, scale[..., None])]


def _in_order(x: Tensor, order: Tensor) -> Tensor:
    return x.gather(-1, order[..., None, :].expand(x.shape))


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """Element (i, j) over `values[j] - values[i]`, and zero on the diagonal."""
    diagonal = steps.identity(x, x.shape[-1]).bool()
    return x / (values[..., None, :] - values[..., None]).masked_fill(diagonal, math.inf)


def _eigh_grad(g_values: Any, g_vectors: Any, values: Tensor, vectors: Tensor) -> Tensor:
    inner = steps.or_zeros(g_values, values).diag_embed()
    if g_vectors is not None:
        turn = vectors.mT @ g_vectors
        inner = inner + _over_gaps((turn - turn.mT) / 2, values)
    return vectors @ inner @ vectors.mT


def _eigh_tangent(t: Tensor, values: Tensor, vectors: Tensor) -> list[Tensor]:
    """The tangents of the eigenvalues and eigenvectors. As in PyTorch, it assumes that `t` is symmetric."""
    inner = vectors.mT @ t @ vectors
    return [inner.diagonal(0, -2, -1), vectors @ _over_gaps(inner, values)]


@common_keywords
@steps.full_precision
def eigh(A: Tensor, UPLO: str = "L") -> Eigen:
    steps.check_matrix("linalg.eigh", A)
    if UPLO.upper() not in ("L", "U"):
        raise RuntimeError(f"linalg.eigh: UPLO must be 'L' or 'U', not {UPLO!r}")
    lower = (A if UPLO.upper() == "L" else A.mT).detach().tril()
    diagonal, vectors, scale = _converged("linalg.eigh", _rotate_both_sides, lower + lower.tril(-1).mT)
    values, order = diagonal.diagonal(0, -2, -1).sort()
    values, vectors = steps.with_rule(A, [values * scale, _in_order(vectors, order)], _eigh_grad, _eigh_tangent)
    return Eigen(values, in_columns(vectors))


@common_keywords
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    return eigh(A, UPLO).eigenvalues


def _svd_grad(g_u: Any, g_s: Any, g_v: Any, u: Tensor, s: Tensor, v: Tensor) -> Tensor:
    """The gradient of `svd`, for a matrix that is at least as tall as it is wide."""
    result = u * steps.or_zeros(g_s, s)[..., None, :]
    if g_u is not None or g_v is not None:
        g_u, g_v, across = steps.or_zeros(g_u, u), steps.or_zeros(g_v, v), s[..., None, :]
        left, right = u.mT @ g_u, v.mT @ g_v
        result = result + u @ _over_gaps((left - left.mT) * across + s[..., None] * (right - right.mT), s * s)
        result = result + (g_u - u @ left) / across if u.shape[-2] > u.shape[-1] else result
    return result @ v.mT


@common_keywords
@steps.full_precision
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> Singular:
    steps.check_matrix("linalg.svd", A, square=False)
    *_, height, count = A.shape
    if height < count:
        u, s, vh = svd(A.mT, full_matrices)
        return Singular(in_columns(vh.mT), s, in_columns(u.mT))
    columns, v, scale = _converged("linalg.svd", _rotate_columns, A.detach())
    s, order = columns.square().sum(-2).sqrt().sort(descending=True)
    # The columns are orthogonal, but those of a zero singular value have no direction until this gives them one.
    q, r = householder(_in_order(columns, order), height if full_matrices else count)
    u = q[..., :count].where(r.diagonal(0, -2, -1)[..., None, :] >= 0, -q[..., :count])
    u, s, v = steps.with_rule(A, [u, s * scale, _in_order(v, order)], _svd_grad)
    return Singular(in_columns(cat([u, q[..., count:]], -1)), s, in_columns(v.mT))


@common_keywords
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    return svd(A, full_matrices=False).S


def _cutoff(a: Tensor, sizes: Tensor, atol: Any, rtol: Any) -> Tensor:
    """The threshold at or below which a singular value counts as zero."""
    if rtol is None:
        default = finfo(a.dtype).eps * max(a.shape[-2:])
        rtol = default if atol is None else (atol <= 0) * default
    largest = sizes.amax(-1) if sizes.shape[-1] else sizes.sum(-1)
    return (largest * rtol).clamp_min(0 if atol is None else atol)[..., None]


@common_keywords
@steps.full_precision
def matrix_rank(A: Tensor, tol: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None) -> Tensor:
    sizes = eigvalsh(A.detach()).abs() if hermitian else svdvals(A.detach())
    atol, rtol = (atol, rtol) if tol is None else (tol, rtol if rtol is not None else 0)
    return (sizes > _cutoff(A, sizes, atol, rtol)).sum(-1)


@common_keywords
def pinv(A: Tensor, rcond: Any = None, hermitian: bool = False, *, atol: Any = None, rtol: Any = None) -> Tensor:
    if hermitian:
        s, u = eigh(A.detach())
        vh = u.mT
    else:
        u, s, vh = svd(A.detach(), full_matrices=False)
    kept = s.abs() > _cutoff(A, s.abs(), atol, rtol if rcond is None else rcond)
    with without_autocast():
        inverse = vh.mT * s.reciprocal().where(kept, 0)[..., None, :] @ u.mT
    return narrowed(steps.with_rule(A, [inverse.to(A.dtype), A.detach()], _pinv_grad)[0])[0]


def _pinv_grad(g: Any, g_a: Any, p: Tensor, a: Tensor) -> Tensor:
    """The gradient of `pinv`. A rule sees only results, so the matrix `a` is passed as a second one."""
    g = steps.or_zeros(g, p).mT
    left, right = g @ p @ p.mT, p.mT @ p @ g
    return left - a @ p @ left + right - right @ p @ a - p.mT @ g.mT @ p.mT + steps.or_zeros(g_a, a)
