"""Rotary position embeddings, with the linear and the Llama 3 way of stretching them."""

from __future__ import annotations

import math
from typing import NamedTuple

import lazygrad as torch
from lazygrad import Tensor
from lazygrad.models.config import MAX_SIZE, Fields

_FIELDS = {
    "default": [],
    "linear": ["factor"],
    "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
}
_COMMON = ["rope_type", "type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"]


class Rotation(NamedTuple):
    """Float32 tables that rotate each element of a head's first half with its partner in the second half."""

    cos: Tensor
    signed_sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """`x` is [batch, length, heads, head size]."""
        halves = x.unflatten(-1, (2, -1))
        return (halves * self.cos + halves.flip(-2) * self.signed_sin).flatten(-2).to(x.dtype)


class Rotary:
    """Makes the `Rotation` for some positions. It has no buffer, which would lose digits to `model.half()`."""

    def __init__(self, config: Fields, head_size: int, context: int) -> None:
        # transformers 4 has rope_theta beside rope_scaling, and version 5 has both in rope_parameters.
        rope = config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
        kind_field = "rope_type" if "rope_type" in rope.values else "type"
        rope.allow(kind_field, list(_FIELDS))
        rope.allow("partial_rotary_factor", [1])
        self.kind = rope.values.get(kind_field, "default")
        for name in sorted(rope.values.keys() - {*_COMMON, *_FIELDS[self.kind]}):
            rope.allow(name, [])
        if head_size % 2:
            raise ValueError(f"config: rotary embeddings need an even head_dim, not {head_size}")
        self.head_size = head_size
        self.theta = rope.positive("rope_theta", config.positive("rope_theta", 10000.0))
        self.factors = [rope.positive(name) for name in _FIELDS[self.kind]]
        original = "original_max_position_embeddings"
        self.original_context = config.size(original, rope.size(original, context))  # the top level prevails
        # With linear scaling, max_position_embeddings is the length from before the stretching.
        self.context = int(min(context * max(self.factors[0], 1), MAX_SIZE)) if self.kind == "linear" else context

    def __call__(self, positions: Tensor) -> Rotation:
        angles = positions.float()[:, :, None, None, None] * self._frequencies(positions.device)
        signs = torch.arange(-1, 2, 2, dtype=torch.float32, device=positions.device)[:, None]
        return Rotation(angles.cos(), angles.sin() * signs)

    def _frequencies(self, device: torch.device) -> Tensor:
        exponents = torch.arange(0, self.head_size, 2, dtype=torch.float32, device=device) / self.head_size
        frequencies = 1 / self.theta**exponents
        if self.kind == "linear":
            return frequencies / self.factors[0]
        if self.kind == "llama3":  # only the waves that turned few times within the original context are slowed
            factor, few, many = self.factors
            turns = frequencies * (self.original_context / math.tau)
            return torch.lerp(frequencies / factor, frequencies, ((turns - few) / (many - few)).clamp(0, 1))
        return frequencies
