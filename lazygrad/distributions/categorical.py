"""A choice among classes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lazygrad.distributions import constraints
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.parameters import lazy_property, logits_to_probs, probs_or_logits, probs_to_logits
from lazygrad.tensors.faults import check_range, depend
from lazygrad.tensors.ops.shapes import broadcast_tensors
from lazygrad.tensors.tensor import Tensor
from lazygrad.tensors.typeinfo import finfo


class Categorical(Distribution):
    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        given = probs_or_logits(probs, logits)
        if not given.ndim:
            raise ValueError("Categorical: `probs` or `logits` must have at least one dimension")
        super().__init__(given.shape[:-1], validate_args=validate_args)
        self._num_events = given.shape[-1]
        if probs is None:
            self.logits = given.log_softmax(-1)
            self._require(~self.logits.isnan(), "a logit is NaN or +inf, or a whole row is -inf")
        else:
            self.probs = given / given.sum(-1, keepdim=True)
            self._require(self.probs >= 0, "a probability is negative or NaN, or a whole row is zero")

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = self.probs.reshape(-1, self._num_events).multinomial(math.prod(sample_shape), replacement=True)
        return draws.T.reshape(self._extended_shape(sample_shape))

    def _validate_sample(self, value: Tensor) -> Tensor:
        """Integers need only one check of their range, which the host can often decide."""
        if not self._validate_args or value.is_floating_point():
            return super()._validate_sample(value)
        message = f"{type(self).__name__}: a value is outside the support"
        return depend(value, check_range(value, 0, self._num_events, message, ValueError))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        index, logits = broadcast_tensors(value.long().unsqueeze(-1), self.logits)
        return logits.gather(-1, index[..., :1]).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.logits.clamp(min=finfo(self.logits.dtype).min) * self.probs).sum(-1)
