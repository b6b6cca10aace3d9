"""What every language model offers: logits, a cache, and saving."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import lazygrad as torch
import lazygrad.nn.functional as F
from lazygrad import Tensor, nn
from lazygrad.models import files, quantization, weights
from lazygrad.models.attention import Cache, CausalAttention
from lazygrad.models.config import Fields


class LanguageModel(nn.Module):
    """Maps token ids to the logits of each next token. `from_pretrained` and `from_config` make one."""

    _architecture: str  # the class that transformers has for it
    _body: str  # the attribute that holds everything but the output layer
    _table: str  # the name of the token embeddings
    _cache_shape: tuple[int, int, int]  # layers, heads, head size

    def __init__(self, config: Mapping[str, Any], vocab_size: int, context_length: int) -> None:
        super().__init__()
        self.config = copy.deepcopy(dict(config))
        self.vocab_size, self.context_length = vocab_size, context_length
        self.stop_tokens = Fields(config).tokens("eos_token_id")
        self._generation_config: dict[str, Any] = {}
        self._jitted: dict[Callable[..., Any], Callable[..., Any]] = {}  # traces live as long as their model

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_jitted": {}}

    def _add_output_layer(self, width: int, tied: bool, dtype: torch.dtype | None) -> None:
        self.lm_head = None if tied else nn.Linear(width, self.vocab_size, bias=False, dtype=dtype)

    @property
    def _embeddings(self) -> nn.Module:
        return self.get_submodule(self._table.removesuffix(".weight"))

    def _lazygrad_linear_weights(self) -> list[Tensor]:
        """The weights that it multiplies by outside any linear layer, for `quantize`."""
        return list(self._embeddings.parameters()) if self.lm_head is None else []

    @property
    def device(self) -> torch.device:
        return self._embeddings.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self._embeddings.weight.dtype

    def forward(
        self,
        ids: Tensor,
        *,
        left_padding: Tensor | None = None,
        cache: Cache | None = None,
        start: Tensor | None = None,
        last_only: bool = False,
        column: Tensor | None = None,
    ) -> Tensor:
        """From ids of shape [batch, length] to logits of shape [batch, length, vocab_size].

        `left_padding` counts the filler tokens at the start of each row. With a `cache`, the ids begin a text, or go
        on from column `start`. `last_only` gives the logits of the last column alone, and `column` those of that one.
        """
        self._check_arguments(ids, left_padding, cache, start, column)
        attention = CausalAttention(ids, left_padding, cache, start)
        hidden = getattr(self, self._body)(ids, attention, self.training and cache is None)
        hidden = hidden if column is None else hidden.index_select(1, column[None])
        hidden = hidden[:, -1:] if last_only else hidden
        return F.linear(hidden, self._embeddings.weight) if self.lm_head is None else self.lm_head(hidden)

    def _check_arguments(
        self, ids: Tensor, padding: Tensor | None, cache: Cache | None, start: Tensor | None, column: Tensor | None
    ) -> None:
        if not isinstance(ids, Tensor):
            raise TypeError(f"ids must be a tensor, not {type(ids).__name__}")
        if ids.ndim != 2 or not ids.numel():
            raise ValueError(f"ids must have the shape [batch, length] and some tokens, not {list(ids.shape)}")
        batch, length = ids.shape
        if length > self.context_length:
            raise ValueError(f"{length} tokens are more than the model's context of {self.context_length}")
        for name, x, shape in ("left_padding", padding, (batch,)), ("start", start, ()), ("column", column, ()):
            if x is not None and not (isinstance(x, Tensor) and x.shape == shape and x.dtype.rank == 1):
                raise ValueError(f"{name} must be a tensor of integers with the shape {list(shape)}")
        if cache is None and start is not None:
            raise ValueError("start is a column of the cache, but no cache was given")
        if cache is not None:
            rows, _, capacity, _ = cache[0][0].shape
            if rows != batch or capacity < length:
                raise ValueError(f"ids of shape {list(ids.shape)} do not fit a cache for {[rows, capacity]}")

    def new_cache(self, batch: int, length: int) -> Cache:
        """Room for the keys and values of `length` tokens in each row, which calls fill in place."""
        if length > self.context_length:
            raise ValueError(f"a cache of {length} tokens is longer than the model's context of {self.context_length}")
        layers, heads, size = self._cache_shape
        device = self.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else self.dtype

        def empty() -> Tensor:
            return torch.zeros(batch, heads, length, size, dtype=dtype, device=device)

        return [(empty(), empty()) for _ in range(layers)]

    def save_pretrained(self, folder: files.Location) -> None:
        """Write the weights and the configuration, for `from_pretrained` and for transformers.

        If writing fails, the folder keeps the model that it had.
        """
        folder, dtype = Path(folder).expanduser(), self.dtype.name
        config = self.config | {"architectures": [self._architecture], "dtype": dtype, "torch_dtype": dtype}
        config |= quantization.config_entry(self)
        generation = self._generation_config | {"eos_token_id": list(self.stop_tokens) or None}
        generation.pop("_from_model_config", None)  # with it, transformers prefers config.json's stop tokens
        with files.drafting(folder) as draft:
            files.write_json(draft / files.CONFIG, config)
            files.write_json(draft / files.GENERATION_CONFIG, generation)
            weights.write(self.state_dict(), draft)
        weights.remove_shards(folder)
