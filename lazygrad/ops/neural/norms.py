"""The normalization layers. Their composites also return the statistics, so that the gradient can reuse them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lazygrad.core.aliasing.views import alias
from lazygrad.core.aliasing.writes import assign
from lazygrad.core.base import Tensor, mode
from lazygrad.core.composite import Composite, StateUpdate, allowing_writes, composite
from lazygrad.core.conversion import unchanged
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Operand, Shape, Value
from lazygrad.ops.neural.common import floating, frozen, on_axis, sum_over
from lazygrad.ops.pointwise.define import full_precision
from lazygrad.ops.reductions.sums import average, count

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "local_response_norm", "rms_norm"]


class _Standardized(NamedTuple):
    value: Value
    mean: Value
    rstd: Value
    variance: Value


def _projected(g: Value, unit: Value, over: Sequence[int]) -> tuple[Value, Value, Value]:
    """`g - mean(g) - unit * mean(g * unit)`, as in a normalization's gradient, and the sums of `g` and `g * unit`."""
    total, along = sum_over(g, over), sum_over(g * unit, over)
    return g - total / count(g, over) - unit * (along / count(g, over)), total, along


def _standardize(x: Value, over: Sequence[int], eps: Value) -> _Standardized:
    mean = average(x, over, keepdim=True)
    centered = x - mean
    variance = average(centered * centered, over, keepdim=True)
    rstd = m.rsqrt(variance + eps)

    def gradient(g: Value, _: Value, x: Value, mean: Value, rstd: Value) -> list[Value]:
        return [_projected(g, (x - mean) * rstd, over)[0] * rstd]

    return _Standardized(build.with_gradient(centered * rstd, gradient, x, mean, rstd), mean, rstd, variance)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _parameters(x: Value, shape: Shape, **given: Value | None) -> list[Value | None]:
    """Check and widen a layer's weights and statistics. Those for a half-precision input may be float32."""
    for name, value in given.items():
        if value is not None and value.shape != shape:
            raise RuntimeError(f"an input of shape {x.shape} needs a {name} of shape {shape}, but got {value.shape}")
        if value is not None and value.dtype not in (x.dtype, dtypes.widened(x.dtype)):
            raise RuntimeError(f"the input is {x.dtype.name}, but the {name} is {value.dtype.name}")
    return [None if value is None else value.wide() for value in given.values()]


def _per_channel(x: Value, **given: Value | None) -> list[Value | None]:
    if x.shape == (0,):  # PyTorch lets this through
        return [None if value is None else build.reduce(value.wide(), Op.ADD, [0]) for value in given.values()]
    if x.ndim < 2:
        raise RuntimeError(f"expected an input with a batch and channels, but got shape {x.shape}")
    return [None if value is None else on_axis(value, 1, x.ndim) for value in _parameters(x, x.shape[1:2], **given)]


def _last_axes(x: Value, shape: Shape) -> range:
    if not isinstance(shape, tuple):
        raise TypeError(f"normalized_shape must be a sequence of sizes, not {type(shape).__name__}")
    if not shape or x.shape[-len(shape) :] != shape:
        raise RuntimeError(f"the input's shape {x.shape} does not end in normalized_shape {tuple(shape)}")
    return range(x.ndim - len(shape), x.ndim)


@composite
def _layer_norm(x: Value, weight: Value | None, bias: Value | None, eps: Value, *, shape: Shape) -> tuple[Value, ...]:
    unit = _standardize(floating(x), _last_axes(x, shape), eps)
    return _affine(unit.value, *_parameters(x, shape, weight=weight, bias=bias)).to(x.dtype), unit.mean, unit.rstd


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return _layer_norm(*map(full_precision, (input, weight, bias)), eps, shape=frozen(normalized_shape))[0]


@composite
def _rms_norm(x: Value, weight: Value | None, eps: Operand | None, *, shape: Shape) -> tuple[Value, Value]:
    wide, over = floating(x), _last_axes(x, shape)
    if weight is not None and weight.shape != shape:
        raise RuntimeError(f"the weight's shape {weight.shape} is not normalized_shape {tuple(shape)}")
    rstd = m.rsqrt(
        average(wide * wide, over, keepdim=True) + (float(np.finfo(wide.dtype.numpy).eps) if eps is None else eps)
    )

    def gradient(g: Value, _: Value, x: Value, rstd: Value) -> list[Value]:
        unit = x * rstd
        return [(g - unit * average(g * unit, over, keepdim=True)) * rstd]

    return _affine(build.with_gradient(wide * rstd, gradient, wide, rstd), weight, None).to(x.dtype), rstd


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    return _rms_norm(full_precision(input), full_precision(weight), eps, shape=frozen(normalized_shape))[0]


@composite
def _group_norm(x: Value, weight: Value | None, bias: Value | None, eps: Value, *, groups: int) -> tuple[Value, ...]:
    weight, bias = _per_channel(x, weight=weight, bias=bias)
    if groups < 1 or x.shape[1] % groups:
        raise RuntimeError(f"the channels of shape {x.shape} cannot be divided into {groups} groups")
    if x.numel == groups:
        raise ValueError(f"expected more than 1 value per group, but got shape {x.shape}")
    grouped = build.reshape(floating(x), build.replaced(x.shape, 1, groups, x.shape[1] // groups))
    unit = _standardize(grouped, range(2, grouped.ndim), eps)
    return _affine(build.reshape(unit.value, x.shape), weight, bias).to(x.dtype), unit.mean, unit.rstd


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return _group_norm(*map(full_precision, (input, weight, bias)), eps, groups=num_groups)[0]


def _channel_affine(
    x: Value, unit: _Standardized, over: Sequence[int], weight: Value | None, bias: Value | None
) -> Value:
    """Batch norm's scale and shift. They are constant over the reduced axes, so two sums give all three gradients."""

    def gradient(g: Value, _: Value, x: Value, weight: Value, bias: Value, mean: Value, rstd: Value) -> list[Value]:
        rest, total, along = _projected(g, (x - mean) * rstd, over)
        return [rest * (rstd * weight), along, total]

    one = build.full((), 1, x.dtype)
    operands = (x, one if weight is None else weight, one if bias is None else bias, unit.mean, unit.rstd)
    return build.with_gradient(_affine(unit.value, weight, bias), gradient, *operands, tangent="formula")


def _moved(running: Value, observed: Value, momentum: Value) -> StateUpdate:
    """A running statistic after one more batch. `observed` may have a row for each instance."""
    others = [axis for axis in range(observed.ndim) if axis != 1]
    observed = build.reduce(observed, Op.ADD, others) / observed.shape[0]
    moved = running.wide() * (1 - momentum) + observed * momentum
    return StateUpdate(build.stop_gradient(moved.to(running.dtype)), running)


@composite
def _batch_norm(
    x: Value,
    running_mean: Value | None,
    running_var: Value | None,
    weight: Value | None,
    bias: Value | None,
    momentum: Value,
    eps: Value,
    *,
    per_instance: bool,
) -> tuple[Value | StateUpdate, ...]:
    """Gives the result, the batch's two statistics, and then the new running statistics if there are any."""
    weight, bias, *_ = _per_channel(x, weight=weight, bias=bias, running_mean=running_mean, running_var=running_var)
    wide, over = floating(x), [*([] if per_instance else [0]), *range(2, x.ndim)]
    size = count(x, over)
    if size == 1:
        raise ValueError(f"expected more than 1 value per channel when training, but got shape {x.shape}")
    unit = _standardize(wide, over, eps)
    if x.numel == 0:
        return _affine(wide, weight, bias).to(x.dtype), unit.mean, unit.rstd
    results = (_channel_affine(wide, unit, over, weight, bias).to(x.dtype), unit.mean, unit.rstd)
    if running_mean is None or running_var is None:
        return results
    unbiased = unit.variance * (size / (size - 1))
    return *results, _moved(running_mean, unit.mean, momentum), _moved(running_var, unbiased, momentum)


_instance_norm = allowing_writes(Composite(_batch_norm.formula, "instance_norm"))


@allowing_writes
@composite
def _batch_norm_eval(
    x: Value, mean: Value | None, variance: Value | None, weight: Value | None, bias: Value | None, eps: Value
) -> Value:
    mean, variance, weight, bias = _per_channel(x, running_mean=mean, running_var=variance, weight=weight, bias=bias)
    if mean is None or variance is None:
        raise RuntimeError("running_mean and running_var must be given in evaluation mode")
    return _affine(floating(x) - mean, _affine(m.rsqrt(variance + eps), weight, None), bias).to(x.dtype)


def _keep_running(results: Sequence[Tensor], *running: Tensor | None) -> Tensor:
    """Write the new statistics without history. As in PyTorch, that does not count as a change for `backward`."""
    if (running[0] is None) != (running[1] is None):
        raise ValueError("running_mean and running_var must both be given, or neither")
    for old, new in zip(running, results[3:], strict=False):
        if old is not None:
            target = alias(old)
            target._counts_writes = False
            assign(target, new.detach())
    return results[0]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"batch_norm: eps must be positive, but is {eps}")
    if not training:
        return _batch_norm_eval(input, running_mean, running_var, weight, bias, eps)
    results = _batch_norm(input, running_mean, running_var, weight, bias, momentum, eps, per_instance=False)
    return _keep_running(results, running_mean, running_var)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return _batch_norm_eval(input, running_mean, running_var, weight, bias, eps).contiguous()
    results = _instance_norm(input, running_mean, running_var, weight, bias, momentum, eps, per_instance=True)
    y = _keep_running(results, running_mean, running_var)
    if mode.levels and running_mean is not None and running_var is not None:
        return mode.levels[-1].hide_layout([running_mean, running_var], y)  # PyTorch's has items if they have
    return y


@allowing_writes
@composite
def _local_response_norm(x: Value, alpha: Value, beta: Value, k: Value, *, size: int) -> Value:
    if x.ndim < 3 or size < 1:
        raise ValueError(f"expected 3 or more dimensions and a positive size, but got shape {x.shape} and {size}")
    wide = floating(x)
    squares = build.pad(wide * wide, [(size // 2, (size - 1) // 2), *[(0, 0)] * (x.ndim - 2)])
    mean = build.reduce(build.window(squares, 1, size, 1), Op.ADD, [x.ndim]) / size
    return (wide / m.power(mean * alpha + k, beta)).to(x.dtype)


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    y = _local_response_norm(full_precision(input), alpha, beta, k, size=size)
    return y if input.numel() else unchanged(input)
