"""Powers and exponentials of matrices."""

from __future__ import annotations

import math

from lazygrad.core.autocast import without_autocast
from lazygrad.core.base import Tensor
from lazygrad.core.layout.layouts import contiguous_format
from lazygrad.core.physical import physical, suspended
from lazygrad.core.unknown_layouts import unknown_gradient_strides
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.matrices import embedding, rules
from lazygrad.ops.matrices.solve import inv

__all__ = ["matrix_exp", "matrix_power", "_PowersMethods"]


@common_keywords
def matrix_power(input: Tensor, n: int) -> Tensor:
    if input.ndim < 2 or input.shape[-1] != input.shape[-2]:
        raise RuntimeError(f"matrix_power: expected square matrices, but got shape {tuple(input.shape)}")
    if n < 0:
        return inv(input) if n == -1 else matrix_power(inv(input), -n)
    if n < 2:
        copy = input.clone(memory_format=contiguous_format)
        return copy if n else copy.copy_(rules.identity(input, input.shape[-1]))
    half = matrix_power(input, n // 2)
    return half @ half @ input if n % 2 else half @ half


@without_autocast()
@unknown_gradient_strides
def matrix_exp(input: Tensor) -> Tensor:
    """The matrix exponential, by scaling, Taylor's series and squaring. It reads the norm from the device."""
    if input.dtype.is_half:
        return matrix_exp(input.float()).to(input.dtype)
    rules.check_matrix("matrix_exp", input)
    if input.dtype.is_complex:
        return embedding.from_paired_rows(matrix_exp(embedding.embedded(input))[..., ::2]).contiguous()
    if not input.numel():
        return input.clone()
    norms = input.detach().abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = norms.log2().ceil().nan_to_num(0, 0, 0).clamp_min(0)
    small, one = input * (-halvings).exp2(), rules.identity(input, input.shape[-1])
    result = one
    for order in range(11 if input.itemsize == 4 else 19, 0, -1):
        result = one + small @ result / order
    with suspended():
        most = math.ceil(physical(halvings).max())
    for done in range(most):
        result = (result @ result.where(halvings > done, one)).realize()
    return result.contiguous()


class _PowersMethods:
    matrix_exp = matrix_exp
    matrix_power = matrix_power
