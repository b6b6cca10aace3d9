"""Folds a batch norm's running statistics into the layer before it."""

from __future__ import annotations

import copy
from typing import Any

from lazygrad.nn.parameter import Parameter

__all__ = ["fuse_conv_bn_eval", "fuse_linear_bn_eval"]


def fuse_conv_bn_eval(conv: Any, bn: Any, transpose: bool = False) -> Any:
    if conv.training or bn.training or bn.running_var is None:
        raise AssertionError("a layer is fused only in eval mode, with a batch norm that has running statistics")
    scale = (bn.running_var + bn.eps).rsqrt() * (1 if bn.weight is None else bn.weight)
    shift = ((0 if conv.bias is None else conv.bias) - bn.running_mean) * scale + (0 if bn.bias is None else bn.bias)
    fused, weight = copy.deepcopy(conv), conv.weight
    scaled = weight * scale.view(-1, *[1] * (weight.ndim - 1 - transpose))
    fused.weight = Parameter(scaled.to(weight.dtype), weight.requires_grad)
    fused.bias = Parameter(shift.to(weight.dtype), conv.bias is not None and conv.bias.requires_grad)
    return fused


def fuse_linear_bn_eval(linear: Any, bn: Any) -> Any:
    return fuse_conv_bn_eval(linear, bn)
