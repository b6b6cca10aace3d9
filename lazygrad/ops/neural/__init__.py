"""The formulas of neural network layers. `nn.functional` has them all; these few also stand at the top level."""

# ruff: noqa: F403, F405
from lazygrad.ops.neural.activations import *
from lazygrad.ops.neural.adaptive import *
from lazygrad.ops.neural.convolution import *
from lazygrad.ops.neural.dense import *
from lazygrad.ops.neural.directions import *
from lazygrad.ops.neural.dropouts import dropout_with_train as dropout
from lazygrad.ops.neural.native import *
from lazygrad.ops.neural.norms import *
from lazygrad.ops.neural.pooling import *
from lazygrad.ops.neural.rearranging import *

__all__ = [
    "adaptive_avg_pool1d", "avg_pool1d", "bilinear", "celu", "celu_", "constant_pad_nd", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cosine_similarity", "dropout", "grid_sampler",
    "grid_sampler_2d", "grid_sampler_3d", "group_norm", "hardshrink", "layer_norm", "max_pool1d", "max_pool2d",
    "max_pool3d", "native_batch_norm", "native_group_norm", "native_layer_norm", "pairwise_distance", "pixel_shuffle",
    "pixel_unshuffle", "prelu", "relu", "relu_", "rms_norm", "selu", "selu_", "threshold", "threshold_",
]  # fmt: skip


class _Methods(_ActivationsMethods): ...
