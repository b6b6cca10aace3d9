"""Attention with several heads: what the layer and the function of that name both compute."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from lazygrad.core.composite import composite
from lazygrad.core.conversion import in_order
from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.value import Value, constant, where
from lazygrad.nn import fast_path
from lazygrad.ops import shapes
from lazygrad.ops.neural import dropouts
from lazygrad.ops.neural.attention import scaled_dot_product_attention
from lazygrad.ops.neural.dense import linear
from lazygrad.ops.neural.padding import pad
from lazygrad.tensors.tensor import Tensor


@composite
def attention_bias(*masks: Value, dtype: DType) -> Value:
    """The sum of masks that are floats, or bools in which True forbids attention."""
    parts = [where(x, constant(-math.inf, dtype), 0) if x.dtype is dtypes.bool else x.to(dtype) for x in masks]
    return sum(parts[1:], parts[0])


def _check_mask(name: str, mask: Tensor, *allowed: tuple[int, ...]) -> None:
    if mask.dtype is not dtypes.bool and not mask.dtype.is_floating_point:
        raise AssertionError(f"{name} must be bool or floating point, not {mask.dtype.name}")
    if mask.shape not in allowed:
        error = RuntimeError if name == "attn_mask" else AssertionError
        raise error(f"{name} has shape {tuple(mask.shape)}, but should have {' or '.join(map(str, allowed))}")


class Attending:
    """The forward pass of attention, as a mixin. It reads the attributes that `MultiheadAttention` has."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        joined, bias = self.in_proj_weight, self.in_proj_bias
        if joined is not None and query is key is value:
            return list(linear(query, joined, bias).chunk(3, -1))
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if joined is None else joined.chunk(3)
        return list(map(linear, (query, key, value), weights, (None,) * 3 if bias is None else bias.chunk(3)))

    def _heads(self, x: Tensor) -> Tensor:
        """Split a projection into heads, as [batch, heads, length, head size]."""
        if x.ndim == 2:
            return x.view(1, x.shape[0], self.num_heads, self.head_dim).transpose(1, 2)
        x = x.view(*x.shape[:2], self.num_heads, self.head_dim)
        return x.transpose(1, 2) if self.batch_first else x.permute(1, 2, 0, 3)

    def _joined_heads(self, x: Tensor) -> Sequence[Tensor]:
        """The heads of q, k and v in fewer calls than `_heads` takes, for self-attention with the batch first."""
        joined = linear(x, self.in_proj_weight, self.in_proj_bias)
        return joined.view(*x.shape[:2], 3, self.num_heads, self.head_dim).permute(2, 0, 3, 1, 4).unbind(0)

    def _extended(self, x: Tensor, learned: Tensor | None) -> Tensor:
        """Keys or values, with the extra positions that `add_bias_kv` and `add_zero_attn` append."""
        if learned is not None:
            x = shapes.cat([x, self._heads(learned).expand(x.shape[0], -1, -1, -1).to(x.dtype)], 2)
        return pad(x, (0, 0, 0, 1)) if self.add_zero_attn else x

    def _bias(
        self, q: Tensor, keys: int, attn_mask: Tensor | None, padding: Tensor | None, batched: bool
    ) -> Tensor | None:
        batch, heads, queries, _ = q.shape
        masks = []
        if attn_mask is not None:
            _check_mask("attn_mask", attn_mask, (queries, keys), (batch * heads, queries, keys))
            masks.append(attn_mask if attn_mask.ndim == 2 else attn_mask.reshape(batch, heads, queries, keys))
        if padding is not None:
            _check_mask("key_padding_mask", padding, (batch, keys) if batched else (keys,))
            masks.append(padding.reshape(batch, 1, 1, keys))
        return attention_bias(*masks, dtype=q.dtype) if masks else None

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
        """`is_causal` promises that `attn_mask` is the causal mask. Weights that nothing reads are never computed."""
        masks = attn_mask, key_padding_mask
        is_fast = not self.training and query is key is value and self._takes_fast_path(query, *masks)
        if is_fast:
            refuse_overrides(self, "merge_masks")
        if is_causal and attn_mask is None and not is_fast:
            raise RuntimeError("is_causal is a hint about attn_mask, which must be given too")
        return self._attend(query, key, value, *masks, is_causal, is_fast, need_weights, average_attn_weights)

    def _takes_fast_path(self, x: Tensor, *masks: Tensor | None) -> bool:
        weights = self.in_proj_weight, self.in_proj_bias, self.out_proj.weight, self.out_proj.bias
        is_plain = self.bias_k is None and not self.add_zero_attn and fast_path.suits(self)
        return is_plain and all(m is None or m.dtype is dtypes.bool for m in masks) and fast_path.is_open(x, weights)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None,
        padding: Tensor | None,
        is_causal: bool,
        is_fast: bool,
        need_weights: bool = False,
        average_attn_weights: bool = True,
    ) -> tuple[Tensor, Tensor | None]:
        self._check_inputs(query, key, value)
        is_causal = bool(is_causal) and attn_mask is not None and padding is None and not need_weights
        q, k, v = self._joined_heads(query) if is_fast else map(self._heads, self._project(query, key, value))
        bias = None if is_causal else self._bias(q, k.shape[2], attn_mask, padding, query.ndim == 3)
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        if bias is not None and bias.shape[-1] < k.shape[2]:
            bias = pad(bias, (0, k.shape[2] - bias.shape[-1]))
        dropout, weights = self.dropout if self.training and not is_fast else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.transpose(2, 3)
            weights = dropouts.dropout((scores if bias is None else scores + bias).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if query.ndim == 3 else weights.squeeze(0)
        else:
            mixed = scaled_dot_product_attention(q, k, v, bias, dropout, is_causal)
            if is_fast and bias is not None:
                mixed = mixed.masked_fill((bias == -math.inf).all(-1, keepdim=True), math.nan)
        mixed = mixed.transpose(1, 2) if self.batch_first else mixed.permute(2, 0, 1, 3)
        output = linear(mixed.reshape(query.shape), self.out_proj.weight, self.out_proj.bias)
        is_transposed = self.batch_first and query.ndim == 3 and not is_fast  # PyTorch computes with the batch second
        return in_order(output, (1, 0, 2)) if is_transposed else output, weights

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        batch = 0 if self.batch_first else 1
        if not (
            query.ndim in (2, 3)
            and query.ndim == key.ndim
            and key.shape[:-1] == value.shape[:-1]
            and query.shape[-1] == self.embed_dim
        ):
            given = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
            raise AssertionError(f"query, key and value of shapes {given} do not fit embed_dim={self.embed_dim}")
        if query.ndim == 3 and query.shape[batch] != key.shape[batch]:
            raise RuntimeError(f"the query has a batch of {query.shape[batch]}, and the key of {key.shape[batch]}")


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if static_k is not None or static_v is not None:
        raise NotImplementedError("multi_head_attention_forward: `static_k` and `static_v` are not supported")
    if embed_dim_to_check % num_heads:
        raise AssertionError(f"embed_dim ({embed_dim_to_check}) must be divisible by num_heads ({num_heads})")
    vars(layer := Attending()).update(
        embed_dim=embed_dim_to_check,
        num_heads=num_heads,
        head_dim=embed_dim_to_check // num_heads,
        batch_first=False,
        in_proj_weight=None if use_separate_proj_weight else in_proj_weight,
        in_proj_bias=in_proj_bias,
        q_proj_weight=q_proj_weight,
        k_proj_weight=k_proj_weight,
        v_proj_weight=v_proj_weight,
        bias_k=bias_k,
        bias_v=bias_v,
        add_zero_attn=add_zero_attn,
        dropout=dropout_p,
        training=training,
        out_proj=SimpleNamespace(weight=out_proj_weight, bias=out_proj_bias),
    )
    return layer.forward(query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
