"""Llama, Qwen2 and Qwen3: one decoder, which differs only in its biases and in norms on queries and keys."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import lazygrad as torch
import lazygrad.nn.functional as F
from lazygrad import Tensor, nn
from lazygrad.models.attention import CausalAttention
from lazygrad.models.base import LanguageModel
from lazygrad.models.config import Fields
from lazygrad.models.rotary import Rotary, Rotation

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_ALLOWED: dict[str, list[Any]] = {
    "hidden_act": ["silu", "swish"],
    "use_sliding_window": [False],
    "partial_rotary_factor": [1],
    "rope_interleaved": [False],
    "use_mrope": [False],
    "use_bidirectional_attention": [False],
    "dual_chunk_attention_config": [],
    "attention_chunk_size": [],
}


@dataclass(frozen=True)
class Design:
    vocab_size: int
    context: int
    layers: int
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    dropout: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    padding_token: int | None
    dtype: torch.dtype | None

    def linear(self, inputs: int, outputs: int, bias: bool) -> nn.Linear:
        return nn.Linear(inputs, outputs, bias, dtype=self.dtype)

    def norm(self, size: int) -> nn.RMSNorm:
        return nn.RMSNorm(size, self.eps, dtype=self.dtype)


def _refuse_unsupported(config: Fields, family: str) -> None:
    config.refuse_others(_ALLOWED)
    if family == "llama":  # Qwen's files give a window even where use_sliding_window turns it off
        config.allow("sliding_window", [])
    kinds = config.values.get("layer_types", [])
    for kind in kinds if isinstance(kinds, list | tuple) else [kinds]:
        Fields({"layer_types": kind}).allow("layer_types", ["full_attention"])


def _design(config: Fields, family: str, dtype: torch.dtype | None) -> Design:
    vocab_size, width, heads = map(config.size, ("vocab_size", "hidden_size", "num_attention_heads"))
    kv_heads = config.size("num_key_value_heads", heads)
    config.check_multiple("num_attention_heads", heads, "num_key_value_heads", kv_heads)
    if family != "qwen3" and "head_dim" not in config.values:
        config.check_multiple("hidden_size", width, "num_attention_heads", heads)
    attention_bias = family != "qwen2" and config.flag("attention_bias", False)
    return Design(
        vocab_size=vocab_size,
        context=config.size("max_position_embeddings", 2048 if family == "llama" else 32768),
        layers=config.size("num_hidden_layers"),
        width=width,
        inner_width=config.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=config.size("head_dim", 128 if family == "qwen3" else width // heads),
        eps=config.positive("rms_norm_eps", 1e-6),
        dropout=config.probability("attention_dropout", 0),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.flag("mlp_bias", False),
        head_norms=family == "qwen3",
        padding_token=next((token for token in config.tokens("pad_token_id") if 0 <= token < vocab_size), None),
        dtype=dtype,
    )


class Attention(nn.Module):
    def __init__(self, design: Design, layer: int) -> None:
        super().__init__()
        self.layer, self.head_size, self.dropout = layer, design.head_size, design.dropout
        q_width, kv_width = design.heads * design.head_size, design.kv_heads * design.head_size
        self.q_proj = design.linear(design.width, q_width, design.qkv_bias)
        self.k_proj = design.linear(design.width, kv_width, design.qkv_bias)
        self.v_proj = design.linear(design.width, kv_width, design.qkv_bias)
        self.o_proj = design.linear(q_width, design.width, design.output_bias)
        self.q_norm = design.norm(design.head_size) if design.head_norms else None
        self.k_norm = design.norm(design.head_size) if design.head_norms else None

    def forward(self, x: Tensor, rotate: Rotation, attend: CausalAttention, drops: bool) -> Tensor:
        q, k, v = (linear(x).unflatten(-1, (-1, self.head_size)) for linear in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        return self.o_proj(attend(self.layer, rotate(q), rotate(k), v, self.dropout if drops else 0.0))


class GatedMLP(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        self.gate_proj = design.linear(design.width, design.inner_width, design.mlp_bias)
        self.up_proj = design.linear(design.width, design.inner_width, design.mlp_bias)
        self.down_proj = design.linear(design.inner_width, design.width, design.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, design: Design, layer: int) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(design, layer), GatedMLP(design)
        self.input_layernorm, self.post_attention_layernorm = design.norm(design.width), design.norm(design.width)

    def forward(self, x: Tensor, rotate: Rotation, attend: CausalAttention, drops: bool) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), rotate, attend, drops)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(nn.Module):
    def __init__(self, design: Design, rotary: Rotary) -> None:
        super().__init__()
        self.rotary = rotary
        self.embed_tokens = nn.Embedding(design.vocab_size, design.width, design.padding_token, dtype=design.dtype)
        self.layers = nn.ModuleList(Block(design, layer) for layer in range(design.layers))
        self.norm = design.norm(design.width)

    def forward(self, ids: Tensor, attend: CausalAttention, drops: bool) -> Tensor:
        x, rotate = self.embed_tokens(ids), self.rotary(attend.positions)
        for block in self.layers:
            x = block(x, rotate, attend, drops)
        return self.norm(x)


class Llama(LanguageModel):
    _body, _table = "model", "model.embed_tokens.weight"

    def __init__(self, config: Mapping[str, Any], dtype: torch.dtype | None) -> None:
        fields, family = Fields(config), config["model_type"]
        _refuse_unsupported(fields, family)
        design = _design(fields, family, dtype)
        rotary = Rotary(fields, design.head_size, design.context)
        super().__init__(config, design.vocab_size, rotary.context)
        self._architecture = ARCHITECTURES[family]
        self._cache_shape = design.layers, design.kv_heads, design.head_size
        self.model = Decoder(design, rotary)
        self._add_output_layer(design.width, fields.flag("tie_word_embeddings", False), dtype)
