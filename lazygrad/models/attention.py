"""Causal attention over padded rows and a cache, as all layers of one forward pass share it."""

from __future__ import annotations

import lazygrad as torch
import lazygrad.nn.functional as F
from lazygrad import Tensor

Cache = list[tuple[Tensor, Tensor]]  # each layer's keys and values, as [batch, heads, capacity, head size]


class CausalAttention:
    """The masks and positions of one forward pass, and the attention that uses them.

    A token's slot is its column in the padded batch and in the cache. Its position leaves the padding out.
    """

    def __init__(self, ids: Tensor, padding: Tensor | None, cache: Cache | None, start: Tensor | None) -> None:
        self.cache, self.continues = cache, start is not None
        self.slots = keys = torch.arange(ids.shape[1], device=ids.device)
        if cache is not None and start is not None:
            self.slots = self.slots + start
            keys = torch.arange(cache[0][0].shape[2], device=ids.device)
        self.positions = self.slots[None]
        self.mask = keys <= self.slots[:, None] if self.continues or padding is not None else None
        if padding is not None:
            self.positions = (self.positions - padding[:, None]).clamp(min=0)
            self.mask = self.mask & (keys >= padding[:, None, None, None])

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """From [batch, length, heads, head size] to [batch, length, heads × head size]."""
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if self.cache is not None:
            k, v = map(self._remember, self.cache[layer], (k, v))
        mixed = F.scaled_dot_product_attention(q, k, v, self.mask, dropout, self.mask is None, enable_gqa=True)
        return mixed.transpose(1, 2).flatten(2)

    def _remember(self, stored: Tensor, new: Tensor) -> Tensor:
        """Write keys or values to the cache, and return those to attend to. A prompt attends only to its own."""
        if self.continues:
            return stored.index_copy_(2, self.slots, new.to(stored.dtype))
        stored[:, :, : new.shape[2]] = new
        return new
