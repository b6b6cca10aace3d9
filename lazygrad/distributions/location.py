"""Distributions that shift or scale one standard shape, and are drawn by inverting its distribution function."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from lazygrad.core.typeinfo import finfo
from lazygrad.distributions import constraints
from lazygrad.distributions.combined import TransformedDistribution
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.parameters import broadcast_all, open_uniform
from lazygrad.distributions.transforms import AffineTransform, ExpTransform, Transform
from lazygrad.distributions.uniform import Uniform
from lazygrad.tensors.tensor import Tensor

_EULER = 0.5772156649015329


class _Moments(NamedTuple):
    mean: float
    variance: float
    entropy: float


class _Located(Distribution):
    has_rsample, support = True, constraints.real
    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    _moments: _Moments  # at a `loc` of 0 and a `scale` of 1

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        self.loc, self.scale = broadcast_all(loc, scale)
        Distribution.__init__(self, self.loc.shape, validate_args=validate_args)

    def _standard(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        return (value - self.loc) / self.scale

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * self._moments.mean

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale**2 * self._moments.variance

    def entropy(self) -> Tensor:
        return self.scale.log() + self._moments.entropy

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(open_uniform(self._extended_shape(sample_shape), self.loc))


class Laplace(_Located):
    _moments = _Moments(0, 2, 1 + math.log(2))

    def log_prob(self, value: Tensor) -> Tensor:
        return -self._standard(value).abs() - (2 * self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        z = self._standard(value)
        return (1 - z.sign() * (-z.abs()).expm1()) / 2

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc - self.scale * (value - 0.5).sign() * (2 * value.minimum(1 - value)).log()


class Gumbel(_Located, TransformedDistribution):
    """A `TransformedDistribution` as in PyTorch, but computed by direct formulas, which are shorter."""

    _moments = _Moments(_EULER, math.pi**2 / 6, 1 + _EULER)
    sample = Distribution.sample

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        super().__init__(loc, scale, validate_args)
        self._negated_scale = -self.scale

    @functools.cached_property
    def _negated_scale(self) -> Tensor:
        """What the transforms use, which a later write to `scale` does not change. A file may lack it."""
        return -self.scale

    @property
    def base_dist(self) -> Uniform:
        limits, ones = finfo(self.loc.dtype), self.loc.new_ones(self.batch_shape)
        return Uniform(ones * limits.tiny, ones * (1 - limits.eps), self._validate_args)

    @property
    def transforms(self) -> list[Transform]:  # type: ignore[override]
        last = AffineTransform(self.loc, self._negated_scale)
        return [ExpTransform().inv, AffineTransform(0, -1), ExpTransform().inv, last]

    def log_prob(self, value: Tensor) -> Tensor:
        z = self._standard(value)
        return -z - (-z).exp() - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return (-((self._validate_sample(value) - self.loc) / self._negated_scale).exp()).exp()

    def icdf(self, value: Tensor) -> Tensor:
        limits = finfo(self.loc.dtype)  # which keep the ends finite, as in PyTorch
        return self.loc + self._negated_scale * (-(value * (1 - limits.eps) + limits.tiny).log()).log()


class Cauchy(_Located):
    _moments = _Moments(math.nan, math.inf, math.log(4 * math.pi))

    @property
    def mean(self) -> Tensor:
        return self.loc.new_full(self.batch_shape, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.loc.new_full(self.batch_shape, math.inf)

    def log_prob(self, value: Tensor) -> Tensor:
        return -(self._standard(value) ** 2).log1p() - (math.pi * self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        return self._standard(value).atan() / math.pi + 0.5

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * (math.pi * (value - 0.5)).tan()


class Exponential(Distribution):
    has_rsample, support = True, constraints.nonnegative
    arg_constraints = {"rate": constraints.positive}

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def variance(self) -> Tensor:
        return self.mean**2

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(open_uniform(self._extended_shape(sample_shape), self.rate))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        return self.rate.log() - self.rate * value

    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * value).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return -(-value).log1p() / self.rate
