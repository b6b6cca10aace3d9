"""The formulas of neural network layers. `nn.functional` has them all; these few also stand at the top level."""

from lazygrad.ops.neural import activations
from lazygrad.ops.neural.activations import (
    celu,
    celu_,
    hardshrink,
    prelu,
    relu,
    relu_,
    selu,
    selu_,
    threshold,
    threshold_,
)
from lazygrad.ops.neural.adaptive import adaptive_avg_pool1d
from lazygrad.ops.neural.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from lazygrad.ops.neural.dense import bilinear
from lazygrad.ops.neural.directions import cosine_similarity, pairwise_distance
from lazygrad.ops.neural.dropouts import dropout_with_train as dropout
from lazygrad.ops.neural.norms import group_norm, layer_norm, rms_norm
from lazygrad.ops.neural.pooling import avg_pool1d, max_pool1d, max_pool2d, max_pool3d
from lazygrad.ops.neural.rearranging import pixel_shuffle, pixel_unshuffle

__all__ = [
    "adaptive_avg_pool1d",
    "avg_pool1d",
    "bilinear",
    "celu",
    "celu_",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cosine_similarity",
    "dropout",
    "group_norm",
    "hardshrink",
    "layer_norm",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "pairwise_distance",
    "pixel_shuffle",
    "pixel_unshuffle",
    "prelu",
    "relu",
    "relu_",
    "rms_norm",
    "selu",
    "selu_",
    "threshold",
    "threshold_",
]


class NeuralMethods:
    hardshrink = activations.hardshrink
    prelu = activations.prelu
    relu = activations.relu
    relu_ = activations.relu_
