"""GPT-2."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import lazygrad as torch
import lazygrad.nn.functional as F
from lazygrad import Tensor, nn
from lazygrad.models.attention import CausalAttention
from lazygrad.models.base import LanguageModel
from lazygrad.models.config import Fields

_APPROXIMATIONS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu": "none"}
_ALLOWED: dict[str, list[Any]] = {
    "activation_function": list(_APPROXIMATIONS),
    "scale_attn_weights": [True],
    "scale_attn_by_inverse_layer_idx": [False],
}


class TransposedLinear(nn.Module):
    """A linear layer whose weight is [inputs, outputs], as in GPT-2's files."""

    def __init__(self, inputs: int, outputs: int, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(outputs, dtype=dtype))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)


def _norm(config: Fields, dtype: torch.dtype | None) -> nn.LayerNorm:
    return nn.LayerNorm(config.size("n_embd"), config.positive("layer_norm_epsilon", 1e-5), dtype=dtype)


class Attention(nn.Module):
    def __init__(self, config: Fields, layer: int, dtype: torch.dtype | None) -> None:
        super().__init__()
        width = config.size("n_embd")
        self.layer, self.heads, self.dropout = layer, config.size("n_head"), config.probability("attn_pdrop", 0.1)
        self.c_attn, self.c_proj = TransposedLinear(width, 3 * width, dtype), TransposedLinear(width, width, dtype)

    def forward(self, x: Tensor, attend: CausalAttention, drops: bool) -> Tensor:
        q, k, v = self.c_attn(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        return self.c_proj(attend(self.layer, q, k, v, self.dropout if drops else 0.0))


class MLP(nn.Module):
    def __init__(self, config: Fields, dtype: torch.dtype | None) -> None:
        super().__init__()
        width = config.size("n_embd")
        inner = config.size("n_inner", 4 * width)
        self.approximation = _APPROXIMATIONS[config.values.get("activation_function", "gelu_new")]
        self.c_fc, self.c_proj = TransposedLinear(width, inner, dtype), TransposedLinear(inner, width, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate=self.approximation))


class Block(nn.Module):
    def __init__(self, config: Fields, layer: int, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.dropout = config.probability("resid_pdrop", 0.1)
        self.ln_1, self.attn = _norm(config, dtype), Attention(config, layer, dtype)
        self.ln_2, self.mlp = _norm(config, dtype), MLP(config, dtype)

    def forward(self, x: Tensor, attend: CausalAttention, drops: bool) -> Tensor:
        x = x + F.dropout(self.attn(self.ln_1(x), attend, drops), self.dropout, drops)
        return x + F.dropout(self.mlp(self.ln_2(x)), self.dropout, drops)


class Decoder(nn.Module):
    def __init__(self, config: Fields, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.dropout = config.probability("embd_pdrop", 0.1)
        self.wte = nn.Embedding(config.size("vocab_size"), config.size("n_embd"), dtype=dtype)
        self.wpe = nn.Embedding(config.size("n_positions"), config.size("n_embd"), dtype=dtype)
        self.h = nn.ModuleList(Block(config, layer, dtype) for layer in range(config.size("n_layer")))
        self.ln_f = _norm(config, dtype)

    def forward(self, ids: Tensor, attend: CausalAttention, drops: bool) -> Tensor:
        x = F.dropout(self.wte(ids) + self.wpe(attend.positions), self.dropout, drops)
        for block in self.h:
            x = block(x, attend, drops)
        return self.ln_f(x)


class GPT2(LanguageModel):
    _architecture, _body, _table = "GPT2LMHeadModel", "transformer", "transformer.wte.weight"

    def __init__(self, config: Mapping[str, Any], dtype: torch.dtype | None) -> None:
        fields = Fields(config)
        fields.refuse_others(_ALLOWED)
        layers, width, heads = map(fields.size, ("n_layer", "n_embd", "n_head"))
        fields.check_multiple("n_embd", width, "n_head", heads)
        super().__init__(config, fields.size("vocab_size"), fields.size("n_positions"))
        self._cache_shape = layers, heads, width // heads
        self.transformer = Decoder(fields, dtype)
        self._add_output_layer(width, fields.flag("tie_word_embeddings", True), dtype)
