"""Distributions of counts."""

from __future__ import annotations

from collections.abc import Sequence

from lazygrad.distributions import constraints
from lazygrad.distributions.bernoulli import Bernoulli
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.parameters import broadcast_all, probs_or_logits
from lazygrad.nn.functional import logsigmoid
from lazygrad.ops.random import poisson
from lazygrad.ops.random.rejection import standard_gamma
from lazygrad.tensors.tensor import Tensor


class Poisson(Distribution):
    support = constraints.nonnegative_integer
    arg_constraints = {"rate": constraints.nonnegative}

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.rate

    variance = mean

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return poisson(self.rate.expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        return value.xlogy(self.rate) - self.rate - (value + 1).lgamma()


class NegativeBinomial(Distribution):
    """The successes before `total_count` failures."""

    support = constraints.nonnegative_integer
    arg_constraints = {
        "total_count": constraints.nonnegative,
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": constraints.real,
    }
    probs, logits = Bernoulli.probs, Bernoulli.logits

    def __init__(
        self,
        total_count: Tensor | float,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        beside = [total_count] if isinstance(total_count, Tensor) and total_count.is_floating_point() else []
        count, given = broadcast_all(total_count, probs_or_logits(probs, logits, *beside))
        setattr(self, "logits" if probs is None else "probs", given)
        self.total_count = count.type_as(given)
        super().__init__(given.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.logits.exp()

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 + self.logits.exp())

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return poisson(standard_gamma(self.total_count.expand(self._extended_shape(sample_shape))) * self.logits.exp())

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        count = self.total_count
        ways = ((count + value).lgamma() - (value + 1).lgamma() - count.lgamma()).masked_fill(count + value == 0, 0)
        return ways + count * logsigmoid(-self.logits) + value * logsigmoid(self.logits)
