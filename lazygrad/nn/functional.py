"""The layers as functions, with no state of their own."""

from __future__ import annotations

import warnings
from typing import Any

from lazygrad.core.overriding.entries import publish_functions
from lazygrad.graph.dtypes import DType, widened
from lazygrad.nn.ctc import ctc_loss
from lazygrad.nn.derived import (
    alpha_dropout,
    channel_shuffle,
    feature_alpha_dropout,
    lp_pool1d,
    lp_pool2d,
    lp_pool3d,
    multilabel_soft_margin_loss,
    pdist,
    rrelu,
    soft_margin_loss,
    triplet_margin_with_distance_loss,
    upsample_bilinear,
    upsample_nearest,
)
from lazygrad.nn.multi_head_attention import multi_head_attention_forward
from lazygrad.ops import reductions
from lazygrad.ops.creation import empty_like, zeros_like
from lazygrad.ops.neural.activations import (
    celu,
    celu_,
    elu,
    elu_,
    gelu,
    glu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    hardtanh_,
    leaky_relu,
    leaky_relu_,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    relu_,
    selu,
    selu_,
    silu,
    softplus,
    softshrink,
    softsign,
    tanhshrink,
    threshold,
    threshold_,
)
from lazygrad.ops.neural.adaptive import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
)
from lazygrad.ops.neural.attention import scaled_dot_product_attention
from lazygrad.ops.neural.bags import embedding_bag
from lazygrad.ops.neural.class_losses import cross_entropy, multi_margin_loss, nll_loss
from lazygrad.ops.neural.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from lazygrad.ops.neural.dense import bilinear, embedding, linear, one_hot
from lazygrad.ops.neural.directions import cosine_similarity, normalize, pairwise_distance
from lazygrad.ops.neural.dropouts import dropout, dropout1d, dropout2d, dropout3d
from lazygrad.ops.neural.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    gaussian_nll_loss,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    poisson_nll_loss,
    smooth_l1_loss,
)
from lazygrad.ops.neural.margin_losses import (
    cosine_embedding_loss,
    hinge_embedding_loss,
    margin_ranking_loss,
    triplet_margin_loss,
)
from lazygrad.ops.neural.norms import batch_norm, group_norm, instance_norm, layer_norm, local_response_norm, rms_norm
from lazygrad.ops.neural.padding import pad
from lazygrad.ops.neural.pooling import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from lazygrad.ops.neural.rearranging import fold, pixel_shuffle, pixel_unshuffle, unfold
from lazygrad.ops.neural.resampling import interpolate
from lazygrad.ops.neural.unpooling import max_unpool1d, max_unpool2d, max_unpool3d
from lazygrad.ops.neural.warping import affine_grid, grid_sample
from lazygrad.ops.pointwise import sigmoid, tanh
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "affine_grid",
    "alpha_dropout",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "bilinear",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "celu",
    "celu_",
    "channel_shuffle",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_embedding_loss",
    "cosine_similarity",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "elu",
    "elu_",
    "embedding",
    "embedding_bag",
    "feature_alpha_dropout",
    "fold",
    "gaussian_nll_loss",
    "gelu",
    "glu",
    "grid_sample",
    "group_norm",
    "gumbel_softmax",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "hardtanh_",
    "hinge_embedding_loss",
    "huber_loss",
    "instance_norm",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "leaky_relu_",
    "linear",
    "local_response_norm",
    "log_softmax",
    "logsigmoid",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "margin_ranking_loss",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "mish",
    "mse_loss",
    "multi_head_attention_forward",
    "multi_margin_loss",
    "multilabel_soft_margin_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "pairwise_distance",
    "pdist",
    "pixel_shuffle",
    "pixel_unshuffle",
    "poisson_nll_loss",
    "prelu",
    "relu",
    "relu6",
    "relu_",
    "rms_norm",
    "rrelu",
    "scaled_dot_product_attention",
    "selu",
    "selu_",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "soft_margin_loss",
    "softmax",
    "softmin",
    "softplus",
    "softshrink",
    "softsign",
    "tanh",
    "tanhshrink",
    "threshold",
    "threshold_",
    "triplet_margin_loss",
    "triplet_margin_with_distance_loss",
    "unfold",
    "upsample",
    "upsample_bilinear",
    "upsample_nearest",
]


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
    noise = empty_like(logits, dtype=widened(logits.dtype)).exponential_().log().to(logits.dtype)
    soft = softmax((logits - noise) / tau, dim)
    if not hard:
        return soft
    return zeros_like(soft).scatter(dim, soft.argmax(dim, keepdim=True), 1.0) + (soft - soft.detach())


def upsample(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None
) -> Tensor:
    """The older name of `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


publish_functions(globals(), "nn.functional", __all__)
