"""Gradient clipping, and other functions of a model's parameters."""

from lazygrad.nn.utils import parametrizations, parametrize, prune, rnn, stateless
from lazygrad.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from lazygrad.nn.utils.convert_parameters import parameters_to_vector, skip_init, vector_to_parameters
from lazygrad.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval
from lazygrad.nn.utils.normalized_weights import remove_spectral_norm, remove_weight_norm, spectral_norm, weight_norm

clip_grad_norm = clip_grad_norm_  # its older name

__all__ = [
    "clip_grad_norm", "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "fuse_conv_bn_eval",
    "fuse_linear_bn_eval", "get_total_norm", "parameters_to_vector", "parametrizations", "parametrize",
    "prune", "remove_spectral_norm", "remove_weight_norm", "rnn", "skip_init", "spectral_norm", "stateless",
    "vector_to_parameters", "weight_norm",
]  # fmt: skip
