"""Losses that compare an input with a target element by element."""

from __future__ import annotations

import math
import warnings

from lazygrad.core import autocast, deferred_checks
from lazygrad.core.base import Tensor
from lazygrad.core.composite import allowing_writes, composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.complex import magnitude
from lazygrad.graph.value import Value, result_type, where
from lazygrad.ops.neural.activations import log_logistic
from lazygrad.ops.neural.common import at_least, check_same_dtype
from lazygrad.ops.neural.reduction import chosen, loss_formula, reduced, total
from lazygrad.ops.pointwise.elementary import times_log

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "gaussian_nll_loss", "huber_loss", "kl_div", "l1_loss",
    "mse_loss", "poisson_nll_loss", "smooth_l1_loss",
]  # fmt: skip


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


@allowing_writes
@composite
def _l1_loss(x: Value, target: Value, weight: Value | None, *, reduction: str) -> Value:
    """The absolute error. Unlike the other losses here, it keeps integers as integers."""
    dtype = result_type(x, target, x if weight is None else weight).to_real()
    errors = _weighted_errors(magnitude(x.wide() - target.wide()), x, weight)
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


@loss_formula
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
    is_far = abs(error) >= delta
    near = where(is_far, 0, error)  # or an infinite error would have a gradient of NaN
    return where(is_far, delta * (abs(error) - 0.5 * delta), 0.5 * near * near)


@loss_formula
def _huber_loss(x: Value, target: Value, weight: Value | None, delta: Value, *, reduction: str) -> Value:
    return reduced(_weighted_errors(_huber(x - target, delta), x, weight), reduction)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    if delta <= 0:
        raise RuntimeError(f"huber_loss: delta must be positive, but is {delta}")
    _warn_of_broadcast("huber_loss", input, target)
    return _huber_loss(*autocast.widened(input, target, weight), delta, reduction=chosen(None, None, reduction))


@loss_formula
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


@loss_formula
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
    doubt = deferred_checks.check_range(_improbable(input, target), 0, 1, message, RuntimeError)
    return deferred_checks.depend(loss, doubt)


@loss_formula
def _binary_cross_entropy_with_logits(
    x: Value, target: Value, weight: Value | None, positive_weight: Value | None, *, reduction: str
) -> Value:
    _check_same_shape(x, target, "target")
    losses = (target - 1) * log_logistic(-x) - _scaled(target * log_logistic(x), positive_weight)
    losses = losses + where(x.eq(-math.inf), math.nan, 0).to(losses.dtype)  # as in PyTorch, whatever the target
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


@allowing_writes
@loss_formula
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


@allowing_writes
@loss_formula
def _poisson_nll_loss(x: Value, target: Value, eps: Value, *, log_input: bool, full: bool, reduction: str) -> Value:
    losses = m.exp(x) - target * x if log_input else x - target * m.log(x + eps)
    if full:
        stirling = target * m.log(target) - target + 0.5 * m.log(2 * math.pi * target)
        losses = losses + where(target <= 1, 0, stirling)
    return reduced(losses, reduction)


def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    reduction = chosen(size_average, reduce, reduction)
    return _poisson_nll_loss(*autocast.widened(input, target), eps, log_input=log_input, full=full, reduction=reduction)


@allowing_writes
@loss_formula
def _gaussian_nll_loss(x: Value, target: Value, var: Value, eps: Value, *, full: bool, reduction: str) -> Value:
    if var.shape != x.shape and var.shape == x.shape[:-1]:
        var = build.unsqueeze(var, var.ndim)
    fits = var.ndim == x.ndim and all(a in (1, b) for a, b in zip(var.shape, x.shape, strict=True))
    if not (fits or var.weak):
        raise ValueError(f"var of shape {var.shape} does not fit an input of shape {x.shape}")
    var = var.to(x.dtype)
    # As in PyTorch, the gradient ignores the bound.
    var = build.with_gradient(at_least(var, eps), lambda g, *_: [g], var, tangent="formula")
    losses = 0.5 * (m.log(var) + (x - target) * (x - target) / var)
    return reduced(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)


def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    message = "gaussian_nll_loss: var must not be negative"
    if not isinstance(var, int | float):
        var = deferred_checks.depend(var, deferred_checks.check_range(var < 0, 0, 1, message, ValueError))
    elif var < 0:
        raise ValueError(message)
    return _gaussian_nll_loss(input, target, var, eps, full=full, reduction=chosen(None, None, reduction))
