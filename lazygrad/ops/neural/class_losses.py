"""Losses on a score for each class: cross entropy, negative log-likelihood and the multi-class margin."""

from __future__ import annotations

import math

from lazygrad.core import autocast, deferred_checks
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.composite import allowing_writes, composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, result_type, where
from lazygrad.ops.neural.common import check_same_dtype, floating, on_axis, sum_over, take
from lazygrad.ops.neural.reduction import chosen, reduced, total

__all__ = ["cross_entropy", "multi_margin_loss", "nll_loss"]


def _class_axis(x: Value | TensorBase) -> int:
    return 1 if x.ndim > 1 else 0


def _check_scores(x: Value, weight: Value | None) -> None:
    if x.ndim == 0:
        raise ValueError("the input must have a dimension of classes")
    classes = x.shape[_class_axis(x)]
    if weight is not None and weight.shape != (classes,):
        raise RuntimeError(f"expected a weight for each of the {classes} classes, but got shape {weight.shape}")


def _classes(x: Value, target: Value) -> Value:
    """The target, with an axis of size one where the scores have their classes."""
    axis = _class_axis(x)
    if x.ndim > 1 and target.ndim and x.shape[0] != target.shape[0]:
        raise ValueError(f"the input of shape {x.shape} and the target of shape {target.shape} differ in batch size")
    if target.shape != build.replaced(x.shape, axis) and not (x.ndim == 1 and target.shape == (1,)):
        raise RuntimeError(f"an input of shape {x.shape} does not fit a target of shape {target.shape}")
    if target.dtype not in (dtypes.int64, dtypes.uint8):
        raise RuntimeError(f"a target of class indices must be int64, not {target.dtype.name}")
    return build.reshape(target.to(dtypes.int64), build.replaced(x.shape, axis, 1))


def _is_target(x: Value, classes: Value) -> Value:
    return build.positions(x.shape, _class_axis(x)).eq(classes)


def _picked(x: Value, classes: Value) -> Value:
    """The target's score. Its gradient is a comparison, which fuses where a scatter would not."""
    score = build.gather(x, build.along(classes, _class_axis(x))).wide()
    return build.with_gradient(score, lambda g, y, x, classes: [where(_is_target(x, classes), g, 0)], x, classes)


def _weighted(losses: Value, classes: Value, weight: Value | None) -> Value:
    return losses if weight is None else losses * take(weight.wide(), 0, classes)


def _reduced_rows(x: Value, losses: Value, reduction: str, weights: Value | None = None) -> Value:
    return reduced(build.reshape(losses, build.replaced(x.shape, _class_axis(x))), reduction, weights)


def _target_weights(losses: Value, classes: Value, weight: Value | None, ignored: Value) -> Value:
    return where(classes.ne(ignored), _weighted(build.full(classes.shape, 1, losses.dtype), classes, weight), 0)


def _reduced_targets(
    x: Value, losses: Value, classes: Value, weight: Value | None, ignored: Value, reduction: str
) -> Value:
    weights = _target_weights(losses, classes, weight, ignored)
    return _reduced_rows(x, where(classes.ne(ignored), losses, 0), reduction, weights).to(x.dtype)


def _with_targets_checked(
    loss: Tensor, name: str, x: Tensor, target: Tensor, ignored: int | None, error: type[Exception]
) -> Tensor:
    classes = x.shape[_class_axis(x)] if x.ndim else 1
    doubt = deferred_checks.check_range(target, 0, classes, f"{name}: a target is out of bounds", error, ignored)
    return deferred_checks.depend(loss, doubt)


def _probabilities(x: Value, peak: Value, rest: Value) -> Value:
    return m.fast_exp(x.wide() - peak - rest)


class _Softmax:
    """A log-softmax as `x - peak - rest`, where `peak` is the maximum and `rest` is `logsumexp(x - peak)`.

    Their sum would round the rest away beside a huge peak. Any shift would do as the peak, so it has no gradient.
    """

    def __init__(self, x: Value) -> None:
        self.x, self.axis = x, _class_axis(x)
        self.peak = build.stop_gradient(build.reduce(floating(x), Op.MAX, [self.axis], keepdim=True))
        rest = m.log(sum_over(m.fast_exp(x.wide() - self.peak), [self.axis]))
        self.rest = build.with_gradient(rest, lambda g, y, x, peak: [g * _probabilities(x, peak, y)], x, self.peak)

    def surprise(self, classes: Value, scores: Value) -> Value:
        """Minus the log-probability of one class in each row. `scores` are the elements of `x` at `classes`."""

        def gradient(g: Value, _: Value, x: Value, peak: Value, rest: Value, classes: Value) -> list[Value]:
            # With `g` factored out, an infinite one would not give the NaN that it gives in PyTorch.
            return [_probabilities(x, peak, rest) * g - where(_is_target(x, classes), g, 0)]

        return build.with_gradient(self.peak - scores + self.rest, gradient, self.x, self.peak, self.rest, classes)

    def expected_surprise(self, shares: Value | None) -> Value:
        """The sum of minus the log-probability over all classes, each times its share if there are `shares`."""
        axis = self.axis

        def gradient(g: Value, _: Value, x: Value, peak: Value, rest: Value) -> list[Value]:
            return [_probabilities(x, peak, rest) * sum_over(g, [axis]) - g]

        each = build.with_gradient(self.peak - self.x.wide() + self.rest, gradient, self.x, self.peak, self.rest)
        return sum_over(each if shares is None else each * shares, [axis])


@allowing_writes
@composite
def _cross_entropy(
    x: Value, target: Value, weight: Value | None, ignored: Value, smoothing: Value | None, *, reduction: str
) -> tuple[Value, Value, Value]:
    _check_scores(x, weight)
    check_same_dtype(input=x, weight=weight)
    classes = _classes(x, target)
    scores, softmax = _picked(x, classes), _Softmax(x)  # in this order, the gradient can overwrite the logits
    losses = _weighted(softmax.surprise(classes, scores), classes, weight)
    if smoothing is not None:
        spread = softmax.expected_surprise(None if weight is None else on_axis(weight.wide(), softmax.axis, x.ndim))
        losses = losses * (1 - smoothing) + spread * (smoothing / x.shape[softmax.axis])
    loss = _reduced_targets(x, losses, classes, weight, ignored, reduction)
    if smoothing is not None and weight is not None and reduction == "mean":  # PyTorch's first term can be 0 / 0
        loss = loss + where(total(_target_weights(losses, classes, weight, ignored)).eq(0), math.nan, 0).to(loss.dtype)
    return loss, softmax.peak, softmax.rest


@allowing_writes
@composite
def _soft_cross_entropy(
    x: Value, target: Value, weight: Value | None, smoothing: Value | None, *, reduction: str
) -> tuple[Value, Value, Value]:
    _check_scores(x, weight)
    if not target.dtype.is_floating_point:
        raise RuntimeError(f"a target of class probabilities must be floating-point, not {target.dtype.name}")
    softmax, shares = _Softmax(x), target.wide()
    if smoothing is not None:
        shares = shares * (1 - smoothing) + smoothing / x.shape[softmax.axis]
    if weight is not None:
        shares = shares * on_axis(weight.wide(), softmax.axis, x.ndim)
    loss = _reduced_rows(x, softmax.expected_surprise(shares), reduction)
    return loss.to(result_type(x, target, x if weight is None else weight)), softmax.peak, softmax.rest


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    if label_smoothing > 1:
        raise RuntimeError(f"cross_entropy: label_smoothing must be between 0 and 1, but is {label_smoothing}")
    smoothing, reduction = label_smoothing if label_smoothing > 0 else None, chosen(size_average, reduce, reduction)
    input, target, weight = autocast.widened(input, target, weight)
    if input.shape == target.shape:
        if ignore_index >= 0:
            raise RuntimeError("cross_entropy: ignore_index does not apply to a target of class probabilities")
        return _soft_cross_entropy(input, target, weight, smoothing, reduction=reduction)[0]
    loss = _cross_entropy(input, target, weight, ignore_index, smoothing, reduction=reduction)[0]
    return _with_targets_checked(loss, "cross_entropy", input, target, ignore_index, IndexError)


@composite
def _nll_loss(x: Value, target: Value, weight: Value | None, ignored: Value, *, reduction: str) -> Value:
    _check_scores(x, weight)
    check_same_dtype(input=x, weight=weight)
    classes = _classes(x, target)
    losses = _weighted(-floating(_picked(x, classes)), classes, weight)
    return _reduced_targets(x, losses, classes, weight, ignored, reduction)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    operands = autocast.widened(input, target, weight)
    loss = _nll_loss(*operands, ignore_index, reduction=chosen(size_average, reduce, reduction))
    return _with_targets_checked(loss, "nll_loss", input, target, ignore_index, IndexError)


@composite
def _multi_margin_loss(
    x: Value, target: Value, weight: Value | None, margin: Value, *, p: int, reduction: str
) -> Value:
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}")
    rows = build.reshape(x, (1, 1, *x.shape)[-2:])
    if x.ndim > 2 or rows.shape[1] == 0 or target.ndim > 1 or target.numel != rows.shape[0]:
        raise RuntimeError(f"an input of shape {x.shape} does not fit a target of shape {target.shape}")
    if weight is not None and weight.ndim != 1:
        raise ValueError(f"the weight must be one-dimensional, but has shape {weight.shape}")
    _check_scores(rows, weight)
    classes = _classes(rows, build.reshape(target, [target.numel]))
    shortfall = margin - _picked(rows, classes) + floating(rows)
    shortfall = where((shortfall > 0) & ~_is_target(rows, classes), shortfall, 0)
    losses = _weighted(sum_over(shortfall if p == 1 else shortfall * shortfall, [1]), classes, weight)
    return reduced(build.reshape(losses / rows.shape[1], target.shape), reduction).to(x.dtype)


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    operands = autocast.widened(input, target, weight)
    loss = _multi_margin_loss(*operands, margin, p=p, reduction=chosen(size_average, reduce, reduction))
    return _with_targets_checked(loss, "multi_margin_loss", input, target, None, RuntimeError)
