"""The QR decomposition, by Householder's reflections."""

from __future__ import annotations

from typing import Any, NamedTuple

from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.core.conversion import in_columns
from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import steps
from lazygrad.ops.matrices.steps import column, down, row
from lazygrad.ops.matrices.triangular import upper_inverse
from lazygrad.ops.shapes import cat


class Factors(NamedTuple):
    Q: Tensor
    R: Tensor


@composite
def _reflect(x: Value, normals: Value, k: Value) -> tuple[Value, Value]:
    """One reflection, which zeroes column `k` below the diagonal. As in LAPACK, it skips one that is zero already."""
    rows = steps.row_numbers(x)
    part = where(rows >= k, column(x, k), 0)
    part = part / down(abs(part), Op.MAX)  # so that no square overflows
    head, rest = row(part, k), down(where(rows > k, part * part, 0))
    lead = head + m.copysign(m.sqrt(head * head + rest), head)
    normal = where(rest > 0, where(rows.eq(k), lead, part) * m.sqrt(2 / (lead * lead + rest)), 0)
    return x - normal * down(normal * x), where(build.iota(x.shape[-1]).eq(k), normal, normals)


@composite
def _reflect_back(q: Value, normals: Value, k: Value) -> tuple[Value]:
    return (q - column(normals, k) * down(column(normals, k) * q),)


def householder(tall: Tensor, width: int) -> list[Tensor]:
    """Q and R of a tall matrix, with `width` columns of Q and as many rows of R. It records no history."""
    *_, height, count = tall.shape
    r, normals = steps.repeat(_reflect, [tall.detach(), tall.new_zeros(tall.shape)], range(count))
    (q,) = steps.repeat(_reflect_back, [steps.identity(tall, height, width)], reversed(range(count)), normals)
    return [q, r[..., :width, :].triu()]


def _qr_grad(g_q: Any, g_r: Any, q: Tensor, r: Tensor) -> Tensor:
    if r.shape[-2] != r.shape[-1]:
        raise RuntimeError("linalg.qr: mode='complete' has no gradient for more rows than columns")
    g_q, g_r = steps.or_zeros(g_q, q), steps.or_zeros(g_r, r)
    inner = (r @ g_r.mT - g_q.mT @ q).tril()
    return (g_q + q @ (inner + inner.tril(-1).mT)) @ upper_inverse(r).mT


@common_keywords
@steps.full_precision
def qr(A: Tensor, mode: str = "reduced") -> Factors:
    steps.check_matrix("linalg.qr", A, square=False)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"linalg.qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    height, count = A.shape[-2], min(A.shape[-2:])
    tall = A[..., :count]
    q, r = steps.with_rule(tall, householder(tall, height if mode == "complete" else count), _qr_grad)
    r = cat([r, q.mT @ A[..., count:].clone()], -1) if count < A.shape[-1] else r
    return Factors(A.new_empty(0) if mode == "r" else in_columns(q), in_columns(r))
