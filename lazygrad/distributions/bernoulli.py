"""A coin flip."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from lazygrad.distributions.distribution import Distribution, logits_to_probs, probs_or_logits, probs_to_logits
from lazygrad.nn.functional import binary_cross_entropy_with_logits
from lazygrad.tensors.ops.shapes import broadcast_tensors
from lazygrad.tensors.tensor import Tensor


class Bernoulli(Distribution):
    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = probs_or_logits(probs, logits)
        super().__init__(given.shape, validate_args=validate_args)
        if probs is None:
            self.logits = given
            self._require(~given.isnan(), "a logit is NaN")
        else:
            self.probs = given
            self._require((given >= 0) & (given <= 1), "a probability is outside [0, 1]")

    @cached_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits, is_binary=True)

    @cached_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, is_binary=True)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.probs.detach().expand(self._extended_shape(sample_shape)).bernoulli()

    def log_prob(self, value: Tensor) -> Tensor:
        self._require((value == 0) | (value == 1), "a value is neither 0 nor 1")
        logits, value = broadcast_tensors(self.logits, value)
        return -binary_cross_entropy_with_logits(logits, value, reduction="none")

    def entropy(self) -> Tensor:
        return binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none")
