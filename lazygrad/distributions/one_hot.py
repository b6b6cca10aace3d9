"""A choice among classes as a vector, and the relaxed choices that gradients pass through."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lazygrad.distributions import constraints
from lazygrad.distributions.bernoulli import Bernoulli
from lazygrad.distributions.categorical import Categorical
from lazygrad.distributions.combined import TransformedDistribution
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.parameters import open_uniform
from lazygrad.distributions.transforms import ExpTransform, SigmoidTransform
from lazygrad.nn.functional import logsigmoid, one_hot
from lazygrad.tensors.tensor import Tensor


class _OfChoice(Distribution):
    def __init__(self, choice: Any, validate_args: bool | None) -> None:
        self._categorical = choice
        event = (choice._num_events,) if isinstance(choice, Categorical) else ()
        Distribution.__init__(self, choice.batch_shape, event, validate_args)

    @property
    def probs(self) -> Tensor:
        return self._categorical.probs

    @property
    def logits(self) -> Tensor:
        return self._categorical.logits


class OneHotCategorical(_OfChoice):
    has_enumerate_support, support, arg_constraints = True, constraints.one_hot, Categorical.arg_constraints

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(Categorical(probs, logits, validate_args), validate_args)

    def _vectors(self, classes: Tensor) -> Tensor:
        return one_hot(classes, self.event_shape[0]).type_as(self.probs)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self._vectors(self._categorical.mode)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._vectors(self._categorical.sample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        return self._categorical.log_prob(value.argmax(-1))

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._for_batch(self._vectors(self._categorical.enumerate_support(False).flatten()), expand)

    def entropy(self) -> Tensor:
        return self._categorical.entropy()


class OneHotCategoricalStraightThrough(OneHotCategorical):
    has_rsample = True

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class _Unbounded(_OfChoice):
    """A relaxed choice before its last transform."""

    has_rsample = True

    def __init__(self, relaxed: Any) -> None:
        super().__init__(relaxed._categorical, False)
        self.temperature = relaxed.temperature

    def _log_temperature(self) -> Tensor:
        return (self.logits.new_ones(()) * self.temperature).log()


class ExpRelaxedCategorical(_Unbounded):
    support = constraints.independent(constraints.real, 1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = (-open_uniform(self._extended_shape(sample_shape), self.logits).log()).log()
        scores = (self.logits - noise) / self.temperature
        return scores - scores.logsumexp(-1, keepdim=True)

    def log_prob(self, value: Tensor) -> Tensor:
        count = self.event_shape[0]
        constant = math.lgamma(count) + (count - 1) * self._log_temperature()
        return (self.logits - self.temperature * value).log_softmax(-1).sum(-1) + constant


class LogitRelaxedBernoulli(_Unbounded):
    support = constraints.real

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = open_uniform(self._extended_shape(sample_shape), self.logits).logit()
        return (noise + self.logits) / self.temperature

    def log_prob(self, value: Tensor) -> Tensor:
        gap = self.logits - self.temperature * value
        return self._log_temperature() + logsigmoid(gap) + logsigmoid(-gap)


class RelaxedOneHotCategorical(_OfChoice, TransformedDistribution):
    has_rsample, support = True, constraints.simplex
    arg_constraints = Categorical.arg_constraints
    base_dist, transforms = property(ExpRelaxedCategorical), [ExpTransform()]

    def __init__(
        self,
        temperature: Any,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(Categorical(probs, logits, validate_args), validate_args)
        self.temperature = temperature


class RelaxedBernoulli(_OfChoice, TransformedDistribution):
    has_rsample, support = True, constraints.unit_interval
    arg_constraints = Bernoulli.arg_constraints
    base_dist, transforms = property(LogitRelaxedBernoulli), [SigmoidTransform()]

    def __init__(
        self,
        temperature: Any,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(Bernoulli(probs, logits, validate_args), validate_args)
        self.temperature = temperature
