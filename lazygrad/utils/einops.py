"""The layers of einops as lazygrad's modules, in place of `einops.layers.torch`. Importing this needs einops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einops.layers import RearrangeMixin, ReduceMixin
from einops.layers._einmix import _EinmixMixin

from lazygrad.nn.modules.module import Module
from lazygrad.nn.parameter import Parameter
from lazygrad.ops.creation import empty
from lazygrad.ops.products import einsum
from lazygrad.tensors.tensor import Tensor

__all__ = ["EinMix", "Rearrange", "Reduce"]


class Rearrange(RearrangeMixin, Module):
    """`einops.rearrange` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return self._apply_recipe(input)


class Reduce(ReduceMixin, Module):
    """`einops.reduce` as a layer."""

    def forward(self, input: Tensor) -> Tensor:
        return self._apply_recipe(input)


class EinMix(_EinmixMixin, Module):
    """A linear layer whose axes are given by a pattern."""

    def forward(self, input: Tensor) -> Tensor:
        x = input if self.pre_rearrange is None else self.pre_rearrange(input)
        x = einsum(self.einsum_pattern, x, self.weight)
        x = x if self.bias is None else x + self.bias
        return x if self.post_rearrange is None else self.post_rearrange(x)

    def _create_parameters(self, weight_shape: Any, weight_bound: float, bias_shape: Any, bias_bound: float) -> None:
        self.weight = _uniform(weight_shape, weight_bound)
        self.bias = None if bias_shape is None else _uniform(bias_shape, bias_bound)

    def _create_rearrange_layers(self, before: Any, lengths_before: Any, after: Any, lengths_after: Any) -> None:
        self.pre_rearrange = None if before is None else Rearrange(before, **lengths_before)
        self.post_rearrange = None if after is None else Rearrange(after, **lengths_after)


def _uniform(shape: Sequence[int], bound: float) -> Parameter:
    return Parameter(empty(shape).uniform_(-bound, bound))
