"""The functions of `nn.functional` that are a few calls of other operations."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lazygrad.core import autocast
from lazygrad.core.deferred_checks import check_range, depend
from lazygrad.core.layout.layouts import nearest_format
from lazygrad.core.layout.strides import geometry_of
from lazygrad.core.unknown_layouts import unknown_gradient_strides
from lazygrad.graph import dtypes
from lazygrad.ops.neural import pooling
from lazygrad.ops.neural.activations import leaky_relu, logsigmoid
from lazygrad.ops.neural.class_losses import cross_entropy
from lazygrad.ops.neural.common import named, per_axis
from lazygrad.ops.neural.dense import linear
from lazygrad.ops.neural.directions import pairwise_distance
from lazygrad.ops.neural.dropouts import check_probability
from lazygrad.ops.neural.reduction import chosen
from lazygrad.ops.neural.resampling import interpolate
from lazygrad.ops.products.distances import pair_distances
from lazygrad.ops.random import rand
from lazygrad.tensors.tensor import Tensor

_SELU_FLOOR = -1.7580993408473766


def reduced(losses: Tensor, reduction: str) -> Tensor:
    return losses.mean() if reduction == "mean" else losses.sum() if reduction == "sum" else losses


@unknown_gradient_strides
def _alpha_dropout(x: Tensor, p: float, training: bool, inplace: bool, shape: tuple[int, ...]) -> Tensor:
    """A dropped element takes SELU's lowest value, and then the mean and variance are restored."""
    check_probability(p)
    if not training or p == 0:
        return x
    scale = 0 if p == 1 else ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
    kept = (rand(shape, device=x.device) >= p).to(x.dtype)
    result = (x * kept + (1 - p - kept) * _SELU_FLOOR) * scale
    return x.copy_(result) if inplace else result


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    return _alpha_dropout(input, p, training, inplace, input.shape)


def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    return _alpha_dropout(input, p, training, inplace, input.shape[:2] + (1,) * (input.ndim - 2))


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    if not lower <= upper:
        raise RuntimeError(f"rrelu: lower ({lower}) must not be above upper ({upper})")
    if not training:
        result = leaky_relu(input, (lower + upper) / 2, inplace)
        return result if inplace else result.contiguous()
    slopes = input.new_empty(input.shape).uniform_(lower, upper).masked_fill(input > 0, 1)
    return input.mul_(slopes) if inplace else (input * slopes).contiguous()


def _lp_pool(rank: int, average: Callable[..., Tensor], maximum: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def lp_pool(
        input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
    ) -> Tensor:
        if math.isinf(norm_type):
            sign = math.copysign(1, norm_type)
            return maximum(input.abs() * sign, kernel_size, stride, ceil_mode=ceil_mode) * sign
        count = math.prod(per_axis("kernel_size", kernel_size, rank))
        total = average(input**norm_type, kernel_size, stride, 0, ceil_mode) * count
        return total.where(total != 0, 0) ** (1 / norm_type)  # `where` stops the root's infinite gradient at 0

    return named(lp_pool, f"lp_pool{rank}d")


lp_pool1d = _lp_pool(1, pooling.avg_pool1d, pooling.max_pool1d)
lp_pool2d = _lp_pool(2, pooling.avg_pool2d, pooling.max_pool2d)
lp_pool3d = _lp_pool(3, pooling.avg_pool3d, pooling.max_pool3d)


@unknown_gradient_strides
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    if input.ndim < 3 or groups < 1 or input.shape[1] % groups:
        raise RuntimeError(f"channel_shuffle: shape {tuple(input.shape)} has no channels in {groups} equal groups")
    layout = nearest_format(geometry_of(input))
    return (
        input.unflatten(1, (groups, input.shape[1] // groups)).transpose(1, 2).flatten(1, 2).clone(memory_format=layout)
    )


def pdist(input: Tensor, p: float = 2) -> Tensor:
    if input.ndim != 2 or p < 0:
        raise RuntimeError(f"pdist: expected a matrix and p >= 0, but got shape {tuple(input.shape)} and p={p}")
    (input,) = autocast.widened(input, on="gpu")
    return pair_distances(input, p=float(p))


def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return interpolate(input, size, scale_factor, "nearest")


def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return interpolate(input, size, scale_factor, "bilinear", True)


@unknown_gradient_strides
def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    input, target = autocast.widened(input, target)
    return reduced(-logsigmoid(input * target), chosen(size_average, reduce, reduction)).to(input.dtype)


@unknown_gradient_strides
def multilabel_soft_margin_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    losses = -((1 - target) * logsigmoid(-input) + target * logsigmoid(input))  # `target - 1` wraps in uint8
    (losses,) = autocast.widened(losses if weight is None else losses * weight, on="gpu")
    return reduced(losses.mean(-1), chosen(size_average, reduce, reduction))


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    if margin <= 0:
        raise ValueError(f"margin must be greater than 0, not {margin}")
    if not anchor.ndim == positive.ndim == negative.ndim:
        raise RuntimeError("the anchor, the positive and the negative must have one number of dimensions")
    distance = distance_function or pairwise_distance
    apart = distance(anchor, negative).minimum(distance(positive, negative)) if swap else distance(anchor, negative)
    return reduced((distance(anchor, positive) - apart + margin).clamp_min(0), chosen(None, None, reduction))


def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """Each row of `target` lists classes, up to its first negative element."""
    (input,) = autocast.widened(input)
    scores, labels = (x.reshape(1, -1) if x.ndim < 2 else x for x in (input, target))
    if input.ndim > 2 or labels.shape != scores.shape or not scores.shape[1] or target.dtype is not dtypes.int64:
        raise RuntimeError(f"multilabel_margin_loss: scores of shape {tuple(input.shape)} need int64 classes of it too")
    doubt = check_range(labels, -1, scores.shape[1], "multilabel_margin_loss: a class is out of range", RuntimeError)
    is_listed, labels = (labels < 0).cumsum(1) == 0, depend(labels, doubt).clamp(0, scores.shape[1] - 1)
    is_other = labels.new_zeros(labels.shape).scatter_add(1, labels, is_listed.long()) == 0
    margins = (1 - scores.gather(1, labels)[:, :, None] + scores[:, None]).relu()
    losses = margins.where(is_listed[:, :, None] & is_other[:, None], 0).sum((1, 2)) / scores.shape[1]
    return reduced(losses.view(input.shape[:-1]), chosen(size_average, reduce, reduction))


@unknown_gradient_strides
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """The cross entropy of a linear layer's output. `options` only tunes PyTorch's use of memory."""
    if input.ndim not in (1, 2) or linear_weight.ndim < 2:
        raise RuntimeError("linear_cross_entropy needs an input of 1 or 2 dimensions, and a weight of at least 2")
    bias = None if linear_bias is None else linear_bias.flatten()
    logits = linear(input, linear_weight.flatten(0, -2), bias).unflatten(-1, linear_weight.shape[:-1])
    ignored = -100 if ignore_index is None else ignore_index
    return cross_entropy(logits, target, weight, None, ignored, None, reduction, label_smoothing)
