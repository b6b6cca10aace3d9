"""Distributions that are made from others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.autograd import no_grad
from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.distributions import constraints
from lazygrad.distributions.categorical import Categorical
from lazygrad.distributions.distribution import Distribution, Independent
from lazygrad.distributions.normal import Normal
from lazygrad.distributions.parameters import sum_rightmost
from lazygrad.distributions.transforms import ComposeTransform, ExpTransform, Transform
from lazygrad.tensors.tensor import Tensor


class TransformedDistribution(Distribution):
    def __init__(
        self, base_distribution: Any, transforms: Transform | Sequence[Transform], validate_args: bool | None = None
    ) -> None:
        self.transforms = [transforms] if isinstance(transforms, Transform) else list(transforms)
        whole, base = ComposeTransform(self.transforms), base_distribution
        shape = tuple(whole.forward_shape(base._extended_shape()))
        if (needed := tuple(whole.inverse_shape(shape))) != base._extended_shape():
            base = base.expand(needed[: len(needed) - len(base.event_shape)])
        joined = whole.event_dim - len(base.event_shape)
        self.base_dist: Any = Independent(base, joined) if joined > 0 else base
        self.has_rsample = base.has_rsample
        kept = len(shape) - len(self.base_dist.event_shape) - whole._rank_change
        super().__init__(shape[:kept], shape[kept:], validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return ComposeTransform(self.transforms).codomain if self.transforms else self.base_dist.support

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with no_grad():
            return ComposeTransform(self.transforms)(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        volume: Any = 0
        rank = len(self.event_shape)
        for part in reversed(self.transforms):
            after, value = value, part.inv(value)
            rank -= part._rank_change
            volume = volume + sum_rightmost(part.log_abs_det_jacobian(value, after), rank - part.event_dim)
        return self.base_dist.log_prob(value) - volume


class LogNormal(TransformedDistribution):
    arg_constraints = Normal.arg_constraints

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, validate_args), ExpTransform(), validate_args)
        self.loc, self.scale = self.base_dist.loc, self.base_dist.scale

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale**2 / 2).exp()

    @property
    def variance(self) -> Tensor:
        return (self.scale**2).expm1() * self.mean**2

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc


class MixtureSameFamily(Distribution):
    """A mixture whose components lie along the last batch dimension of `component_distribution`."""

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Any, validate_args: bool | None = None
    ) -> None:
        refuse_overrides(self, "_pad", "_pad_mixture_dimensions")
        batch = component_distribution.batch_shape
        if not isinstance(mixture_distribution, Categorical) or batch[-1:] != (mixture_distribution._num_events,):
            raise ValueError(f"MixtureSameFamily needs a Categorical over the last of the batch {tuple(batch)}")
        self.mixture_distribution, self.component_distribution = mixture_distribution, component_distribution
        super().__init__(batch[:-1], component_distribution.event_shape, validate_args)
        self._dim = -1 - len(self.event_shape)

    def _over_events(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape, *[1] * len(self.event_shape))

    def _averaged(self, x: Tensor) -> Tensor:
        return (self._over_events(self.mixture_distribution.probs) * x).sum(self._dim)

    @property
    def mean(self) -> Tensor:
        return self._averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        parts = self.component_distribution
        return self._averaged(parts.variance + (parts.mean - self.mean.unsqueeze(self._dim)) ** 2)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        chosen = self._over_events(self.mixture_distribution.expand(self.batch_shape).sample(sample_shape)[..., None])
        return self.component_distribution.sample(sample_shape).take_along_dim(chosen, self._dim).squeeze(self._dim)

    def log_prob(self, value: Tensor) -> Tensor:
        each = self.component_distribution.log_prob(value.unsqueeze(self._dim))
        return (each + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)
