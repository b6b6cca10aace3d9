"""A choice among classes as a vector, and the relaxed choices that gradients pass through."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lazygrad.distributions import constraints
from lazygrad.distributions.bernoulli import Bernoulli
from lazygrad.distributions.categorical import Categorical
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.parameters import open_uniform
from lazygrad.distributions.transforms import SigmoidTransform
from lazygrad.nn.functional import logsigmoid, one_hot
from lazygrad.tensors.tensor import Tensor


class _OfChoice(Distribution):
    def __init__(self, choice: Any, validate_args: bool | None) -> None:
        self._categorical = choice
        event = (choice._num_events,) if isinstance(choice, Categorical) else ()
        super().__init__(choice.batch_shape, event, validate_args)

    @property
    def probs(self) -> Tensor:
        return self._categorical.probs

    @property
    def logits(self) -> Tensor:
        return self._categorical.logits


class OneHotCategorical(_OfChoice):
    support, arg_constraints = constraints.one_hot, Categorical.arg_constraints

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

    def entropy(self) -> Tensor:
        return self._categorical.entropy()


class OneHotCategoricalStraightThrough(OneHotCategorical):
    has_rsample = True

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class RelaxedOneHotCategorical(_OfChoice):
    has_rsample, support = True, constraints.simplex
    arg_constraints = Categorical.arg_constraints

    def __init__(
        self,
        temperature: Any,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(Categorical(probs, logits, validate_args), validate_args)
        self.temperature = temperature

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = (-open_uniform(self._extended_shape(sample_shape), self.logits).log()).log()
        return ((self.logits - noise) / self.temperature).softmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        count, logs = self.event_shape[0], value.log()
        constant = math.lgamma(count) + (count - 1) * (logs.new_ones(()) * self.temperature).log()
        return ((self.logits - self.temperature * logs).log_softmax(-1) - logs).sum(-1) + constant


class RelaxedBernoulli(_OfChoice):
    has_rsample, support = True, constraints.unit_interval
    arg_constraints = Bernoulli.arg_constraints

    def __init__(
        self,
        temperature: Any,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(Bernoulli(probs, logits, validate_args), validate_args)
        self.temperature = temperature

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = open_uniform(self._extended_shape(sample_shape), self.logits).logit()
        return SigmoidTransform()((self.logits + noise) / self.temperature)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        x = SigmoidTransform().inv(value)
        gap, scale = self.logits - self.temperature * x, (x.new_ones(()) * self.temperature).log()
        return scale + logsigmoid(gap) + logsigmoid(-gap) - logsigmoid(x) - logsigmoid(-x)
