"""Chooses the next tokens from their logits, on the device."""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

import lazygrad as torch
from lazygrad import Tensor

_DIGIT_BITS = 4  # of a threshold that one pass over the vocabulary finds
_COLDEST = 1e-30  # a lower temperature could round to 0 in float32


class Sampler(NamedTuple):
    """The sampling settings. They are tensors, so that new values compile nothing, and None turns one off."""

    temperature: Tensor | None = None
    top_k: Tensor | None = None
    top_p: Tensor | None = None

    @staticmethod
    def of(temperature: float, top_k: int | None, top_p: float | None, device: torch.device) -> Sampler:
        if not (isinstance(temperature, numbers.Real) and 0 <= temperature < math.inf):
            raise ValueError(f"temperature must be 0 or a positive number, not {temperature!r}")
        if top_k is not None and not (isinstance(top_k, numbers.Integral) and top_k >= 1):
            raise ValueError(f"top_k must be a positive integer or None, not {top_k!r}")
        if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < top_p <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1, or None, not {top_p!r}")
        if temperature == 0:
            return Sampler()
        settings = max(temperature, _COLDEST), top_k, None if top_p == 1 else top_p
        return Sampler(*(x and torch.tensor(float(x), dtype=torch.float32, device=device) for x in settings))

    def __call__(self, logits: Tensor) -> Tensor:
        """From [batch, vocabulary] to [batch, 1]."""
        if self.temperature is None:
            return logits.argmax(-1, keepdim=True)
        return torch.multinomial(self.weights(logits), 1)

    def weights(self, logits: Tensor) -> Tensor:
        """Unnormalized probabilities after top-k and top-p. Tokens that tie with the last one kept are kept too."""
        keys, bits = _ordered_bits(logits)
        wide = logits.float()
        weights = ((wide - wide.amax(-1, keepdim=True)) / self.temperature).exp()
        if self.top_k is not None:
            weights = weights * (keys >= _threshold(keys, bits, torch.ones_like(weights), self.top_k))
        if self.top_p is not None:
            # The likeliest token weighs 1, so it is kept however small top_p is.
            needed = (self.top_p * weights.sum(-1, keepdim=True)).clamp(min=0.5)
            weights = weights * (keys >= _threshold(keys, bits, weights, needed))
        return weights


def _ordered_bits(x: Tensor) -> tuple[Tensor, int]:
    """Integers in the order of the floats, and how many bits they have."""
    raw, bits = (x.view(torch.int16).int(), 16) if x.itemsize == 2 else (x.float().view(torch.int32), 32)
    return torch.where(raw < 0, -(raw & (2 ** (bits - 1) - 1)), raw), bits


def _threshold(keys: Tensor, bits: int, weights: Tensor, needed: Tensor) -> Tensor:
    """In each row, the greatest key such that the tokens at or above it weigh `needed` together.

    It is found digit by digit, which costs far less than sorting a vocabulary.
    """
    found = torch.full((len(keys), 1), -(2 ** (bits - 1)), device=keys.device)
    digits = torch.arange(1, 2**_DIGIT_BITS, device=keys.device)
    for shift in reversed(range(0, bits, _DIGIT_BITS)):
        trials = (found + digits * 2**shift).int()
        above = torch.where(keys[:, None] >= trials[:, :, None], weights[:, None], 0).sum(-1)
        found = found + (above >= needed).sum(-1, keepdim=True) * 2**shift
    return found.int()
