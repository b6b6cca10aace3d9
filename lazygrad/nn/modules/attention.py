"""Attention with several heads, and its projections."""

from __future__ import annotations

from typing import Any

from lazygrad.core.aliasing.hidden_bases import unknown_base
from lazygrad.core.overriding.protocol import is_overridden
from lazygrad.nn import functional as F
from lazygrad.nn import init
from lazygrad.nn.modules.linear import NonDynamicallyQuantizableLinear
from lazygrad.nn.modules.module import Module
from lazygrad.nn.modules.utils import new_parameter
from lazygrad.nn.multi_head_attention import Attending
from lazygrad.tensors.tensor import Tensor

__all__ = ["MultiheadAttention"]

_UNKNOWN_BASE = unknown_base("MultiheadAttention with batch_first")


class MultiheadAttention(Attending, Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if embed_dim <= 0 or num_heads <= 0:
            raise ValueError(f"embed_dim and num_heads must be positive, not {embed_dim} and {num_heads}")
        if embed_dim % num_heads:
            raise AssertionError(f"embed_dim ({embed_dim}) must be divisible by num_heads ({num_heads})")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        self._qkv_same_embed_dim = joined = self.kdim == self.vdim == embed_dim
        for name, shape, wanted in (
            ("in_proj_weight", (3 * embed_dim, embed_dim), joined),
            ("q_proj_weight", (embed_dim, embed_dim), not joined),
            ("k_proj_weight", (embed_dim, self.kdim), not joined),
            ("v_proj_weight", (embed_dim, self.vdim), not joined),
            ("in_proj_bias", (3 * embed_dim,), bias),
            ("bias_k", (1, 1, embed_dim), add_bias_kv),
            ("bias_v", (1, 1, embed_dim), add_bias_kv),
        ):
            self.register_parameter(name, new_parameter(shape, device, dtype) if wanted else None)
        self.out_proj = NonDynamicallyQuantizableLinear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        projections = ["in_proj_weight"] if self._qkv_same_embed_dim else [f"{x}_proj_weight" for x in "qkv"]
        for fill, tensors in (
            (init.xavier_uniform_, [getattr(self, name) for name in projections]),
            (init.zeros_, [self.in_proj_bias, self.out_proj.bias]),
            (init.xavier_normal_, [self.bias_k, self.bias_v]),
        ):
            for x in tensors:
                if x is not None:
                    fill(x)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """If a tensor has a `__torch_function__`, it sees one call of `multi_head_attention_forward`."""
        masking, reporting = (key_padding_mask, need_weights, attn_mask), (average_attn_weights, is_causal)
        if not is_overridden((query, key, value, *self._parameters.values(), *self.out_proj._parameters.values())):
            results = super().forward(query, key, value, *masking, *reporting)
            if self.batch_first:
                results[0]._base_of = _UNKNOWN_BASE
            return results
        is_transposed = self.batch_first and query.ndim == 3
        if is_transposed:
            transposed = {id(x): x.transpose(0, 1) for x in {id(x): x for x in (query, key, value)}.values()}
            query, key, value = (transposed[id(x)] for x in (query, key, value))
        arguments: tuple[Any, ...] = (
            *(query, key, value, self.embed_dim, self.num_heads, self.in_proj_weight, self.in_proj_bias),
            *(self.bias_k, self.bias_v, self.add_zero_attn, self.dropout, self.out_proj.weight, self.out_proj.bias),
            *(self.training, *masking, self.in_proj_weight is None),
            *(self.q_proj_weight, self.k_proj_weight, self.v_proj_weight, None, None, *reporting),
        )
        output, weights = F.multi_head_attention_forward(*arguments)
        return output.transpose(0, 1) if is_transposed else output, weights
