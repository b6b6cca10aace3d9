"""Losses that compare an input with a target element by element."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.value import Value, float_type, result_type, where
from lazygrad.tensors import autocast, faults
from lazygrad.tensors.composite import Composite, composite
from lazygrad.tensors.ops.neural.activations import log_logistic
from lazygrad.tensors.ops.neural.common import at_least, check_same_dtype, floating
from lazygrad.tensors.ops.neural.reduction import chosen, reduced, total
from lazygrad.tensors.ops.pointwise.elementary import times_log

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor


def _loss(formula: Callable[..., Value]) -> Composite:
    """A composite whose formula sees its tensors promoted and widened, and whose result is rounded once."""

    @functools.wraps(formula)
    def rounded(*operands: Value | None, **static: Any) -> Value:
        dtype = float_type(*(x for x in operands if x is not None))
        wide = [x if x is None or x.weak else x.to(dtypes.widened(dtype)) for x in operands]
        return formula(*wide, **static).to(dtype)

    return composite(rounded)


def _warn_of_broadcast(name: str, input: Tensor, target: Tensor) -> None:
    if input.shape != target.shape:
        shapes = f"the input has shape {tuple(input.shape)} and the target {tuple(target.shape)}"
        warnings.warn(f"{name}: {shapes}, so they are broadcast, which is seldom meant", stacklevel=3)


def _check_same_shape(x: Value, other: Value, name: str) -> None:
    if other.shape != x.shape:
        raise ValueError(f"the {name}'s shape {other.shape} must be the input's, {x.shape}")


def _weighted_errors(errors: Value, x: Value, weight: Value | None) -> Value:
    if weight is None:
        return errors
    _check_same_shape(x, weight, "weight")
    return errors * weight


@composite
def _l1_loss(x: Value, target: Value, weight: Value | None, *, reduction: str) -> Value:
    """Alone among these losses, it keeps integers as integers."""
    dtype = result_type(x, target, x if weight is None else weight)
    errors = _weighted_errors(abs(x.wide() - target.wide()), x, weight)
    if dtype.is_floating_point:
        return reduced(errors, reduction, weight).to(dtype)
    return errors if reduction == "none" else reduced(errors.to(dtypes.int64), reduction, weight)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    _warn_of_broadcast("l1_loss", input, target)
    return _l1_loss(*autocast.widened(input, target, weight), reduction=chosen(size_average, reduce, reduction))


@_loss
def _mse_loss(x: Value, target: Value, weight: Value | None, *, reduction: str) -> Value:
    error = x - target
    return reduced(_weighted_errors(error * error, x, weight), reduction, weight)


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    _warn_of_broadcast("mse_loss", input, target)
    return _mse_loss(*autocast.widened(input, target, weight), reduction=chosen(size_average, reduce, reduction))


def _huber(error: Value, delta: Value) -> Value:
    return where(abs(error) < delta, 0.5 * error * error, delta * (abs(error) - 0.5 * delta))


@_loss
def _huber_loss(x: Value, target: Value, weight: Value | None, delta: Value, *, reduction: str) -> Value:
    return reduced(_weighted_errors(_huber(x - target, delta), x, weight), reduction)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    if delta <= 0:
        raise RuntimeError(f"huber_loss: delta must be positive, but is {delta}")
    _warn_of_broadcast("huber_loss", input, target)
    return _huber_loss(*autocast.widened(input, target, weight), delta, reduction=chosen(None, None, reduction))


@_loss
def _smooth_l1_loss(x: Value, target: Value, beta: Value, *, reduction: str) -> Value:
    return reduced(_huber(x - target, beta) / beta, reduction)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss: beta must not be negative, but is {beta}")
    _warn_of_broadcast("smooth_l1_loss", input, target)
    operands, reduction = autocast.widened(input, target), chosen(size_average, reduce, reduction)
    if beta == 0:
        return _l1_loss(*operands, None, reduction=reduction)
    return _smooth_l1_loss(*operands, beta, reduction=reduction)


def _scaled(losses: Value, weight: Value | None) -> Value:
    return losses if weight is None else losses * weight.broadcast_to(losses.shape)


@_loss
def _binary_cross_entropy(x: Value, target: Value, weight: Value | None, *, reduction: str) -> Value:
    def gradient(g: Value, _: Value, x: Value, target: Value) -> list[Value]:
        return [g * (x - target) / at_least((1 - x) * x, 1e-12), g * (m.log1p(-x) - m.log(x))]

    _check_same_shape(x, target, "target")
    losses = (target - 1) * at_least(m.log1p(-x), -100) - target * at_least(m.log(x), -100)
    return reduced(_scaled(build.with_gradient(losses, gradient, x, target), weight), reduction)


@composite
def _improbable(x: Value, target: Value) -> Value:
    check_same_dtype(input=x, target=target)
    return ~((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1))


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    input, target, weight = autocast.widened(input, target, weight)
    loss = _binary_cross_entropy(input, target, weight, reduction=chosen(size_average, reduce, reduction))
    message = "binary_cross_entropy: all elements of the input and the target must be between 0 and 1"
    faults.check_range(_improbable(input, target), 0, 1, message, RuntimeError)
    return loss


@_loss
def _binary_cross_entropy_with_logits(
    x: Value, target: Value, weight: Value | None, positive_weight: Value | None, *, reduction: str
) -> Value:
    _check_same_shape(x, target, "target")
    losses = (target - 1) * log_logistic(-x) - _scaled(target * log_logistic(x), positive_weight)
    return reduced(_scaled(losses, weight), reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    operands = autocast.widened(input, target, weight, pos_weight)
    return _binary_cross_entropy_with_logits(*operands, reduction=chosen(size_average, reduce, reduction))


@_loss
def _kl_div(x: Value, target: Value, *, reduction: str, log_target: bool) -> Value:
    losses = m.exp(target) * (target - x) if log_target else times_log(target, target) - target * x
    if reduction == "batchmean":
        return total(losses) / (x.shape[0] if x.ndim else 1)
    return reduced(losses, reduction)


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction, "batchmean")
    return _kl_div(*autocast.widened(input, target), reduction=reduction, log_target=log_target)


@composite
def _hinge_embedding_loss(x: Value, target: Value, margin: Value, *, reduction: str) -> Value:
    wide = floating(x)
    losses = where(target.ne(1), at_least(margin - wide, 0), 0) + where(target.ne(-1), wide, 0)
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
    return _hinge_embedding_loss(*autocast.widened(input, target), margin, reduction=reduction)


@_loss
def _margin_ranking_loss(first: Value, second: Value, target: Value, margin: Value, *, reduction: str) -> Value:
    if not first.ndim == second.ndim == target.ndim:
        raise RuntimeError(f"shapes {first.shape}, {second.shape} and {target.shape} differ in their dimensions")
    return reduced(at_least(margin - target * (first - second), 0), reduction)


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
