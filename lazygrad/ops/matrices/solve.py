"""Solutions, inverses and determinants, by Gaussian elimination with partial pivoting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lazygrad.core.arguments import check_tensors
from lazygrad.core.base import Tensor, mode
from lazygrad.core.composite import composite
from lazygrad.core.conversion import in_columns
from lazygrad.core.deferred_checks import check_now, depend
from lazygrad.core.unknown_layouts import unknown_batch_strides, unknown_gradient_sharing, unknown_gradient_strides
from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.routines import elimination
from lazygrad.graph.value import Value, where
from lazygrad.ops.creation import arange
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import complex_steps, embedding, rules
from lazygrad.ops.matrices.rules import LinAlgError, check_matrix, check_system, full_precision
from lazygrad.ops.matrices.spectra import svd
from lazygrad.ops.shapes import cat

__all__ = ["det", "logdet", "slogdet", "_SolveMethods"]


class SignedLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class CheckedInverse(NamedTuple):
    inverse: Tensor
    info: Tensor


class CheckedSolution(NamedTuple):
    result: Tensor
    info: Tensor


@composite
def _solve(a: Value, b: Value) -> tuple[Value, Value]:
    x, diagonal = elimination.solve(a, b)
    return x, rules.first_failure(diagonal.ne(0))


def _solve_grad(g_x: Any, g_a: Any, x: Tensor, a: Tensor) -> Tensor:
    g_b = _solved(a.mT, rules.or_zeros(g_x, x))[0]
    return cat([rules.or_zeros(g_a, a) - g_b @ x.mT, g_b], -1)


def _solved(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The solution, and `info` for each matrix of `a`."""
    if a.dtype.is_complex:
        x, info = _solved(embedding.embedded(a), embedding.paired_rows(b))
        return embedding.from_paired_rows(x), embedding.halved_info(info)
    infos = []

    @rules.over_batches
    def solution(a: Tensor, b: Tensor) -> Tensor:
        x, info = _solve(a.detach(), b.detach())
        infos.append(info)
        return rules.with_rule(cat([a, b], -1), [x, a.detach()], _solve_grad)[0]

    x, (info,) = solution(a, b), infos
    return x, rules.unbroadcast(info, a.shape[:-2])


def _if_regular(name: str, x: Tensor, info: Tensor) -> Tensor:
    return depend(x, check_now(info == 0, f"{name}: the matrix is singular", LinAlgError))


@common_keywords
@full_precision
@unknown_gradient_strides
@unknown_batch_strides
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> CheckedSolution:
    """The solution, and `info`: 0, or the place of the first zero on the diagonal of U."""
    check_matrix("linalg.solve", A)
    check_tensors("linalg.solve", B)
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]
    if is_vector and not left:
        raise RuntimeError("linalg.solve: left=False takes matrices, not vectors")
    B = B[..., None] if is_vector else B
    check_system("linalg.solve", A, B, left)
    x, info = _solved(A, B) if left else _solved(A.mT, B.mT)
    x = in_columns(x[..., 0] if is_vector else x) if left else x.mT.contiguous()
    return CheckedSolution(_if_regular("linalg.solve", x, info) if check_errors else x, info)


@common_keywords
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    return solve_ex(A, B, left=left, check_errors=True).result


def _inverse_grad(g: Tensor, inverse: Tensor) -> Tensor:
    return -inverse.mT @ g @ inverse.mT


@common_keywords
@full_precision
def inv_ex(A: Tensor, *, check_errors: bool = False) -> CheckedInverse:
    check_matrix("linalg.inv", A)
    if A.dtype.is_complex:
        inverse, info = _solved(A, rules.identity(A, A.shape[-1]))
    else:
        inverse, info = _solve(A.detach(), rules.identity(A, A.shape[-1]))
        (inverse,) = rules.with_rule(A, [inverse], _inverse_grad)
    inverse = in_columns(inverse)
    return CheckedInverse(_if_regular("linalg.inv", inverse, info) if check_errors else inverse, info)


@common_keywords
def inv(A: Tensor) -> Tensor:
    return inv_ex(A, check_errors=True).inverse


@composite
def _determinant(a: Value) -> tuple[Value, Value, Value]:
    """The determinant, the logarithm of its size, and its sign."""
    (packed, pivots), last = elimination.lu(a), [a.ndim - 2]
    diagonal = build.diagonal(packed)
    signed = where(pivots.eq(build.iota(a.shape[-1])), diagonal, -diagonal)
    sizes, signs = m.log(abs(signed)), m.sign(signed)
    return build.reduce(signed, Op.MUL, last), build.reduce(sizes, Op.ADD, last), build.reduce(signs, Op.MUL, last) + 0


def _complex_determinant(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    packed, pivots = complex_steps.lu(a)
    diagonal = packed.diagonal(0, -2, -1)
    signed = diagonal.where(pivots == arange(1, a.shape[-1] + 1, device=a.device), -diagonal)
    return signed.prod(-1), signed.abs().log().sum(-1), signed.sgn().prod(-1)


def _adjugate(a: Tensor) -> Tensor:
    """The determinant's gradient by the singular values, which needs no inverse."""
    u, s, vh = svd(a)
    others = s[..., None, :].where(~rules.identity(a, a.shape[-1]).bool(), 1).prod(-1)
    return u * (others * det((u @ vh).detach()).conj()[..., None])[..., None, :] @ vh


def _det_slope(a: Tensor, inverse: Tensor, det: Tensor) -> Tensor:
    """The determinant's gradient. As in PyTorch, a singular matrix gets zeros, except under `create_graph`."""
    if a.shape[-1] == 1:
        return a.new_ones(a.shape)
    if (mode.grad or mode.as_if_recorded) and not rules.holds_everywhere(det != 0):
        return _adjugate(a)
    return (det.conj()[..., None, None] * inverse.mH).masked_fill(det[..., None, None] == 0, 0)


def _determinant_grad(g_det: Any, g_log: Any, g_sign: Any, g_a: Any, *results: Tensor) -> Tensor:
    det, _, sign, a = results
    inverse = inv_ex(a).inverse
    terms = [] if g_det is None else [g_det[..., None, None] * _det_slope(a, inverse, det)]
    terms += [] if g_log is None else [g_log[..., None, None] * inverse.mH]
    if g_sign is not None and a.dtype.is_complex:  # the sign is then a phase, which turns with the matrix
        terms.append(1j * (sign.conj() * g_sign).imag[..., None, None] * inverse.mH)
    return sum(terms, rules.or_zeros(g_a, a))


def _determinants(name: str, a: Tensor) -> list[Tensor]:
    check_matrix(name, a)
    results = (_complex_determinant if a.dtype.is_complex else _determinant)(a.detach())
    return rules.with_rule(a, [*results, a.detach()], _determinant_grad)[:-1]


@common_keywords
def det(A: Tensor) -> Tensor:
    check_matrix("det", A)
    in_doubt = unknown_gradient_sharing if A.shape[-1] == 1 else unknown_gradient_strides
    return in_doubt(_determinants)("det", A)[0]


@common_keywords
@unknown_gradient_strides
def slogdet(A: Tensor) -> SignedLog:
    _, logarithm, sign = _determinants("slogdet", A)
    return SignedLog(sign, logarithm)


def logdet(input: Tensor) -> Tensor:
    sign, logarithm = slogdet(input)
    return logarithm + sign.log()


@common_keywords
def tensorinv(A: Tensor, ind: int = 2) -> Tensor:
    """The inverse under `tensordot` over `ind` dimensions."""
    before, after = A.shape[:ind], A.shape[ind:]
    if ind <= 0 or math.prod(before) != math.prod(after):
        raise RuntimeError(f"linalg.tensorinv: ind={ind} does not split shape {tuple(A.shape)} into equal parts")
    return inv(A.reshape(math.prod(before), math.prod(after))).reshape(*after, *before)


@common_keywords
def tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """The `x` with `tensordot(A, x, x.ndim) == B`, once `dims` of `A` have been moved to its end."""
    A = A if dims is None else A.movedim(tuple(dims), tuple(range(-len(dims), 0)))
    shape, size = A.shape[B.ndim :], B.numel()
    if math.prod(shape) != size or math.prod(A.shape[: B.ndim]) != size:
        raise RuntimeError(f"linalg.tensorsolve: shapes {tuple(A.shape)} and {tuple(B.shape)} make no square system")
    return solve(A.reshape(size, size), B.flatten()).reshape(shape)


class _SolveMethods:
    det = det
    logdet = logdet
    slogdet = slogdet
