"""The Transformer, its encoder and decoder, and their layers."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

from lazygrad.core.autocast import narrowed
from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.graph import dtypes
from lazygrad.nn import fast_path, init
from lazygrad.nn import functional as F
from lazygrad.nn.modules.activation import GELU, ReLU
from lazygrad.nn.modules.attention import MultiheadAttention
from lazygrad.nn.modules.container import ModuleList
from lazygrad.nn.modules.dropout import Dropout
from lazygrad.nn.modules.linear import Linear
from lazygrad.nn.modules.module import Module
from lazygrad.nn.modules.normalization import LayerNorm
from lazygrad.nn.multi_head_attention import attention_bias
from lazygrad.ops import creation
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "Transformer", "TransformerDecoder", "TransformerDecoderLayer", "TransformerEncoder", "TransformerEncoderLayer",
]  # fmt: skip

Mask = Tensor | None
Activation = str | Callable[[Tensor], Tensor]


def _attend(attention: Module, x: Tensor, source: Tensor, mask: Mask, padding: Mask, causal: bool) -> Tensor:
    masks = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": causal}
    return attention(x, source, source, need_weights=False, **masks)[0]


def _additive(mask: Mask, x: Tensor) -> Mask:
    return attention_bias(mask, dtype=x.dtype) if mask is not None and mask.dtype is dtypes.bool else mask


class _Layer(Module):
    _attentions: tuple[str, ...]
    activation_relu_or_gelu = 0  # 1 for ReLU and 2 for GELU, which are what the fast path has

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if isinstance(activation, str) and activation not in ("relu", "gelu"):
            raise RuntimeError(f"activation should be 'relu', 'gelu' or a function, not '{activation}'")
        shared = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            self.add_module(name, MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **shared))
        self.linear1 = Linear(d_model, dim_feedforward, **shared)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **shared)
        blocks = range(1, len(self._attentions) + 2)
        for number in blocks:
            self.add_module(f"norm{number}", LayerNorm(d_model, layer_norm_eps, **shared))
        for number in blocks:
            self.add_module(f"dropout{number}", Dropout(dropout))
        self.norm_first = norm_first
        self.activation = getattr(F, activation) if isinstance(activation, str) else activation
        for code, (function, layer) in enumerate([(F.relu, ReLU), (F.gelu, GELU)], 1):
            if self.activation is function or isinstance(self.activation, layer):
                self.activation_relu_or_gelu = code

    def _residual(
        self, x: Tensor, norm: Callable[[Tensor], Tensor], block: Callable[..., Tensor], *arguments: Any
    ) -> Tensor:
        return x + block(norm(x), *arguments) if self.norm_first else norm(x + block(x, *arguments))

    # The blocks have PyTorch's names, because subclasses override them.
    def _sa_block(self, x: Tensor, attn_mask: Mask, key_padding_mask: Mask, is_causal: bool = False) -> Tensor:
        return self.dropout1(_attend(self.self_attn, x, x, attn_mask, key_padding_mask, is_causal))

    def _ff_block(self, x: Tensor) -> Tensor:
        last_dropout = self.dropout2 if len(self._attentions) == 1 else self.dropout3
        return last_dropout(self.linear2(self.dropout(self.activation(self.linear1(x)))))


def _has_forward_hooks(layer: Module) -> bool:
    parts = [layer]
    for part in parts:  # the list grows as it is walked, which is several times faster than `modules()`
        if part._forward_hooks or part._forward_pre_hooks:
            return True
        if children := part._modules:
            parts += [x for x in children.values() if x is not None and x not in parts]
    return False


class TransformerEncoderLayer(_Layer):
    _attentions = ("self_attn",)

    def forward(
        self, src: Tensor, src_mask: Mask = None, src_key_padding_mask: Mask = None, is_causal: bool = False
    ) -> Tensor:
        if not self.training and self._allows_fast_path(src) and not _has_forward_hooks(self):
            refuse_overrides(self.self_attn, "merge_masks")
            return self._infer(src, fast_path.as_bool(src_mask), fast_path.as_bool(src_key_padding_mask), is_causal)
        x = self._residual(src, self.norm1, self._sa_block, src_mask, src_key_padding_mask, is_causal)
        return self._residual(x, self.norm2, self._ff_block)

    def _suits_fast_path(self) -> bool:
        if not (self.activation_relu_or_gelu and fast_path.suits(self.self_attn)):
            return False
        return getattr(self.norm1, "eps", None) == getattr(self.norm2, "eps", None)

    def _allows_fast_path(self, x: Tensor) -> bool:
        if not self._suits_fast_path():
            return False
        attention = self.self_attn
        parts = attention.out_proj, self.norm1, self.norm2, self.linear1, self.linear2
        weights = [getattr(part, name, None) for part in parts for name in ("weight", "bias")]
        is_whole = type(None) not in map(type, weights)
        return is_whole and fast_path.is_open(x, [attention.in_proj_weight, attention.in_proj_bias, *weights])

    def _infer(self, x: Tensor, mask: Mask, padding: Mask, is_causal: bool) -> Tensor:
        """The layer on the fast path, which calls none of its parts."""

        def norm(part: Any) -> Callable[[Tensor], Tensor]:
            return lambda x: F.layer_norm(x, x.shape[-1:], part.weight, part.bias, part.eps)

        def feed_forward(x: Tensor) -> Tensor:
            x = F.linear(x, self.linear1.weight, self.linear1.bias)
            x = F.gelu(x) if self.activation_relu_or_gelu == 2 else F.relu(x)
            return F.linear(x, self.linear2.weight, self.linear2.bias)

        attend = self.self_attn._attend
        x = self._residual(x, norm(self.norm1), lambda x: attend(x, x, x, mask, padding, is_causal, is_fast=True)[0])
        return narrowed(self._residual(x, norm(self.norm2), feed_forward))[0]


class TransformerDecoderLayer(_Layer):
    _attentions = ("self_attn", "multihead_attn")

    def _mha_block(
        self, x: Tensor, mem: Tensor, attn_mask: Mask, key_padding_mask: Mask, is_causal: bool = False
    ) -> Tensor:
        return self.dropout2(_attend(self.multihead_attn, x, mem, attn_mask, key_padding_mask, is_causal))

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x = self._residual(tgt, self.norm1, self._sa_block, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        x = self._residual(
            x, self.norm2, self._mha_block, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        return self._residual(x, self.norm3, self._ff_block)


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        super().__init__()
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _run(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        return x

    def _normalized(self, x: Tensor) -> Tensor:
        return x if self.norm is None else self.norm(x)

    def _has_own_attention(self) -> bool:
        """Whether the layers' attention is the program's own code, which may rely on PyTorch's form of the masks."""
        first = next(iter(self.layers), None)
        return not (
            isinstance(first, _Layer)
            and type(first).forward in (TransformerEncoderLayer.forward, TransformerDecoderLayer.forward)
            and type(first)._sa_block is _Layer._sa_block
            and type(first.self_attn).forward is MultiheadAttention.forward
        )

    def _is_causal(self, mask: Mask, hint: bool | None) -> bool:
        """Whether the mask is causal. Without a hint it reads the mask, but only for the program's own attention."""
        if hint is not None or mask is None or not self._has_own_attention():
            return bool(hint)
        if mask.ndim != 2:
            return False
        causal = creation.full(mask.shape, -math.inf, device=mask.device).triu(1).to(mask.dtype)
        return mask.shape[0] == mask.shape[1] and bool((mask == causal).all())


class TransformerEncoder(_Stack):
    use_nested_tensor, mask_check = False, True  # for a module that was pickled without them

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        """With `enable_nested_tensor`, the fast path gives zeros at padded positions, before `norm`."""
        super().__init__(encoder_layer, num_layers, norm)
        self.enable_nested_tensor, self.mask_check = enable_nested_tensor, mask_check
        is_suitable = isinstance(encoder_layer, TransformerEncoderLayer) and not encoder_layer.norm_first
        self.use_nested_tensor = enable_nested_tensor and is_suitable and encoder_layer._suits_fast_path()

    def forward(
        self, src: Tensor, mask: Mask = None, src_key_padding_mask: Mask = None, is_causal: bool | None = None
    ) -> Tensor:
        padding, dropped = src_key_padding_mask, None
        if padding is not None and mask is None and self._drops_padding(src, padding):
            padding, dropped = fast_path.dropped_places(padding, self.mask_check)
            src = src.masked_fill(dropped[..., None], 0)  # or a NaN there would reach the other places
        if (mask is not None or padding is not None) and self._has_own_attention():
            mask, padding = (_additive(x, src) for x in (mask, padding))
        x = self._run(src, src_mask=mask, src_key_padding_mask=padding, is_causal=self._is_causal(mask, is_causal))
        return self._normalized(x if dropped is None else x.masked_fill(dropped[..., None], 0))

    def _drops_padding(self, x: Tensor, padding: Tensor) -> bool:
        first = next(iter(self.layers), None) if self.use_nested_tensor else None
        if not isinstance(first, TransformerEncoderLayer) or first.training or padding.shape != x.shape[:2]:
            return False
        return (padding.dtype is dtypes.bool or padding.is_floating_point()) and first._allows_fast_path(x)


class TransformerDecoder(_Stack):
    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x = self._run(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=self._is_causal(tgt_mask, tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )
        return self._normalized(x)


class Transformer(Module):
    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = F.relu,
        custom_encoder: Any = None,
        custom_decoder: Any = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        settings = (d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first)

        def stack(kind: Any, layer: Any, count: int) -> Module:
            norm = LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)
            return kind(layer(*settings, bias, device, dtype), count, norm)

        if custom_encoder is None:
            custom_encoder = stack(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        if custom_decoder is None:
            custom_decoder = stack(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for x in self.parameters():
            if x.ndim > 1:
                init.xavier_uniform_(x)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        if not src.shape[-1] == tgt.shape[-1] == self.d_model:
            raise RuntimeError(f"src {tuple(src.shape)} and tgt {tuple(tgt.shape)} must end in d_model={self.d_model}")
        memory = self.encoder(src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal)
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Any = None, dtype: Any = None) -> Tensor:
        """The causal mask: minus infinity above the diagonal, and 0 elsewhere."""
        return creation.full((sz, sz), -math.inf, device=device, dtype=dtype).triu(1)
