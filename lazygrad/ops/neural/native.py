"""The top-level forms of some layers, with the argument orders and extra results of PyTorch's kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.base import Tensor
from lazygrad.core.unknown_layouts import unknown_batch_strides, unknown_gradient_strides
from lazygrad.graph import dtypes
from lazygrad.ops.neural import norms
from lazygrad.ops.neural.padding import pad as padded
from lazygrad.ops.neural.warping import grid_sample

__all__ = [
    "constant_pad_nd", "grid_sampler", "grid_sampler_2d", "grid_sampler_3d", "native_batch_norm", "native_group_norm",
    "native_layer_norm",
]  # fmt: skip


def constant_pad_nd(input: Tensor, pad: Sequence[int], value: float = 0) -> Tensor:
    return padded(input, pad, value=value)


def grid_sampler(
    input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    mode, padding = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return grid_sample(input, grid, mode[interpolation_mode], padding[padding_mode], align_corners)


grid_sampler_2d = grid_sampler_3d = grid_sampler


def _statistics(x: Tensor, over: Sequence[int], eps: float, *parameters: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean and the reciprocal deviation, in the parameters' dtype."""
    dtype = next((y.dtype for y in parameters if y is not None), x.dtype)
    x = x.to(dtypes.widened(x.dtype))
    mean = x.mean(over, keepdim=True)
    return mean.to(dtype), ((x - mean).square().mean(over, keepdim=True) + eps).rsqrt().to(dtype)


@unknown_batch_strides
def native_layer_norm(input: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    result = norms.layer_norm(input, normalized_shape, weight, bias, eps)
    mean, scale = _statistics(input.detach(), tuple(range(-len(normalized_shape), 0)), eps, weight, bias)
    return result, mean if input.numel() else mean.nan_to_num(), scale


@unknown_gradient_strides
@unknown_batch_strides
def native_group_norm(
    input: Tensor, weight: Any, bias: Any, N: int, C: int, HxW: int, group: int, eps: float
) -> tuple[Tensor, ...]:
    result = norms.group_norm(input.reshape(N, C, HxW), group, weight, bias, eps).view(input.shape)
    statistics = _statistics(input.reshape(N, group, C // group * HxW), [2], eps, weight, bias)
    return result, *(x.view(N, group) for x in statistics)


@unknown_batch_strides
def native_batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    result = norms.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    if not training:
        return result, input.new_empty(0), input.new_empty(0)
    return result, *(
        x.flatten() for x in _statistics(input.detach(), [0, *range(2, input.ndim)], eps, weight, running_mean)
    )
