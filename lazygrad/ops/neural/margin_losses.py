"""Losses that ask for a margin between what is alike and what is not."""

from __future__ import annotations

from lazygrad.core import autocast
from lazygrad.core.arguments import axes
from lazygrad.core.base import Tensor
from lazygrad.core.composite import allowing_writes, composite
from lazygrad.core.gradients.second_gradients import as_constant
from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.ops.neural.common import floating
from lazygrad.ops.neural.reduction import chosen, loss_formula, reduced
from lazygrad.ops.reductions.norms import p_norm

__all__ = ["cosine_embedding_loss", "hinge_embedding_loss", "margin_ranking_loss", "triplet_margin_loss"]


def _hinge(x: Value) -> Value:
    """The positive part. Its gradient passes at zero, but not at NaN."""
    return where(x >= 0, x, build.stop_gradient(m.maximum(x, 0)))


@allowing_writes
@composite
def _hinge_embedding_loss(x: Value, target: Value, margin: Value, *, reduction: str) -> Value:
    wide = floating(x)
    losses = where(target.ne(1), _hinge(margin - wide), 0) + where(target.ne(-1), wide, 0)
    return reduced(losses, reduction).to(x.dtype)


def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    return _hinge_embedding_loss(*autocast.widened(input, as_constant(target)), margin, reduction=reduction)


@allowing_writes
@loss_formula
def _margin_ranking_loss(first: Value, second: Value, target: Value, margin: Value, *, reduction: str) -> Value:
    if not first.ndim == second.ndim == target.ndim:
        raise RuntimeError(f"shapes {first.shape}, {second.shape} and {target.shape} differ in their dimensions")
    return reduced(_hinge(margin - target * (first - second)), reduction)


def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    return _margin_ranking_loss(*autocast.widened(input1, input2, target), margin, reduction=reduction)


@allowing_writes
@loss_formula
def _cosine_embedding_loss(a: Value, b: Value, target: Value, margin: Value, *, reduction: str) -> Value:
    if target.ndim > 1 or not a.ndim == b.ndim == target.ndim + 1:
        raise RuntimeError(f"inputs of shapes {a.shape} and {b.shape} do not fit a target of shape {target.shape}")
    ab, aa, bb = (build.reduce(x, Op.ADD, [target.ndim]) for x in (a * b, a * a, b * b))
    cosine = ab / m.sqrt((aa + 1e-12) * (bb + 1e-12))
    return reduced(where(target.eq(1), 1 - cosine, where(target.eq(-1), _hinge(cosine - margin), 0)), reduction)


def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    return _cosine_embedding_loss(*autocast.widened(input1, input2, as_constant(target)), margin, reduction=reduction)


@allowing_writes
@loss_formula
def _triplet_margin_loss(
    anchor: Value, positive: Value, negative: Value, margin: Value, eps: Value, *, p: float, swap: bool, reduction: str
) -> Value:
    def distance(a: Value, b: Value) -> Value:
        return p_norm(a - b + eps, p, axes(-1, a.ndim))

    if not anchor.ndim == positive.ndim == negative.ndim:
        raise RuntimeError(f"shapes {anchor.shape}, {positive.shape} and {negative.shape} differ in their dimensions")
    far = m.minimum(distance(anchor, negative), distance(positive, negative)) if swap else distance(anchor, negative)
    return reduced(_hinge(margin + distance(anchor, positive) - far), reduction)


def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    if margin <= 0:
        raise ValueError(f"triplet_margin_loss: margin must be positive, but is {margin}")
    operands, reduction = autocast.widened(anchor, positive, negative), chosen(size_average, reduce, reduction)
    return _triplet_margin_loss(*operands, margin, eps, p=float(p), swap=swap, reduction=reduction)
