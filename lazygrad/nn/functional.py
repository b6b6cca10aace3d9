"""The layers as functions, with no state of their own."""

# ruff: noqa: F401, F403, F405, I001
from __future__ import annotations

import warnings
from types import FunctionType
from typing import Any

from lazygrad.core.overriding import entries
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.nn.ctc import ctc_loss
from lazygrad.nn.derived import (
    alpha_dropout, channel_shuffle, feature_alpha_dropout, lp_pool1d, lp_pool2d, lp_pool3d, linear_cross_entropy,
    multilabel_margin_loss, multilabel_soft_margin_loss, pdist, rrelu, soft_margin_loss,
    triplet_margin_with_distance_loss, upsample_bilinear, upsample_nearest,
)  # fmt: skip
from lazygrad.nn.multi_head_attention import multi_head_attention_forward
from lazygrad.ops import creation, exports, reductions
from lazygrad.ops.neural.activations import *
from lazygrad.ops.neural.adaptive import *
from lazygrad.ops.neural.attention import scaled_dot_product_attention
from lazygrad.ops.neural.bags import *
from lazygrad.ops.neural.class_losses import *
from lazygrad.ops.neural.convolution import *
from lazygrad.ops.neural.dense import *
from lazygrad.ops.neural.directions import *
from lazygrad.ops.neural.dropouts import *
from lazygrad.ops.neural.fractional import *
from lazygrad.ops.neural.losses import *
from lazygrad.ops.neural.margin_losses import *
from lazygrad.ops.neural.norms import *
from lazygrad.ops.neural.padding import *
from lazygrad.ops.neural.pooling import *
from lazygrad.ops.neural.rearranging import *
from lazygrad.ops.neural.resampling import *
from lazygrad.ops.neural.unpooling import *
from lazygrad.ops.neural.warping import *
from lazygrad.ops.pointwise import sigmoid, tanh
from lazygrad.ops.products.grouped import grouped_mm
from lazygrad.tensors.tensor import Tensor


def _implicit_dim(input: Tensor, stacklevel: int) -> int:
    warnings.warn("an implicit dimension for softmax is deprecated: pass dim", stacklevel=stacklevel)
    return 0 if input.ndim in (0, 1, 3) else 1


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    return reductions.softmax(input, _implicit_dim(input, _stacklevel) if dim is None else dim, dtype)


def log_softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    return reductions.log_softmax(input, _implicit_dim(input, _stacklevel) if dim is None else dim, dtype)


def softmin(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None) -> Tensor:
    return softmax(-input, dim, _stacklevel + 1, dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """A relaxed draw. A `hard` one is one-hot, with the relaxed one's gradient. As in PyTorch, `eps` has no effect."""
    noise = creation.empty_like(logits, dtype=dtypes.widened(logits.dtype)).exponential_().log().to(logits.dtype)
    soft = softmax((logits - noise) / tau, dim)
    if not hard:
        return soft
    return creation.zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) + (soft - soft.detach())


def upsample(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None
) -> Tensor:
    """The older name of `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


exports.export_all(globals(), FunctionType)
entries.publish_functions(globals(), "nn.functional")
