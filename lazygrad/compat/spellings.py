"""Operations that lazygrad has, under the second names and argument orders that the top of `torch` gives them."""

# ruff: noqa: F401
from __future__ import annotations

from typing import Any

import lazygrad
from lazygrad.core.overriding.entries import publish_functions
from lazygrad.nn import functional as F
from lazygrad.nn.functional import channel_shuffle, pdist
from lazygrad.tensors.tensor import Tensor

# Methods that PyTorch has as functions too.
_METHODS = """
    abs_ acos_ asin_ atan_ ceil_ clamp_ clamp_max_ clamp_min_ clip_ cos_ cosh_ detach_ erf_ erfc_ exp_ exp2_ expm1_
    fill_ floor_ frac_ get_device index_put_ is_signed log_ log10_ log1p_ log2_ nan_to_num_ neg_
    reciprocal_ round_ rsqrt_ sigmoid_ sin_ sinh_ sqrt_ square_ tan_ tanh_ trunc_ zero_
"""
globals().update({name: getattr(Tensor, name) for name in _METHODS.split()})


def batch_norm(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def _grouped_mm(input: Tensor, mat2: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    return F.grouped_mm(input, mat2, offs=offs, bias=bias, out_dtype=out_dtype)


def embedding(weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False) -> Tensor:
    return F.embedding(indices, weight, None if padding_idx < 0 else padding_idx, scale_grad_by_freq=scale_grad_by_freq)


def range(start: float, end: float, step: float = 1, *, dtype: Any = None, **options: Any) -> Tensor:
    """As `arange`, with the end."""
    beyond = start + (int((end - start) / step) + 0.5) * step
    return lazygrad.arange(start, beyond, step, dtype=lazygrad.float64, **options).to(
        dtype or lazygrad.get_default_dtype()
    )


publish_functions(globals(), "", [*_METHODS.split(), "batch_norm", "embedding"], "torch")
