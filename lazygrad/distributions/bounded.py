"""Distributions on a circle, on the unit interval, and beyond a threshold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lazygrad.autograd import no_grad
from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.distributions import constraints
from lazygrad.distributions.bernoulli import Bernoulli
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.one_hot import _OfChoice
from lazygrad.distributions.parameters import broadcast_all, open_uniform
from lazygrad.special import i0e, i1e
from lazygrad.tensors.tensor import Tensor

_TRIES = 20  # each passes with a chance of at least 0.65, so all fail less than once in a billion draws


class VonMises(Distribution):
    """A bell curve of angles."""

    support, arg_constraints = constraints.real, {"loc": constraints.real, "concentration": constraints.positive}

    def __init__(self, loc: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self.loc, self.concentration = broadcast_all(loc, concentration)
        super().__init__(self.loc.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        """The circular variance."""
        return 1 - i1e(self.concentration) / i0e(self.concentration)

    def log_prob(self, value: Tensor) -> Tensor:
        half = (self._validate_sample(value) - self.loc) / 2
        return -2 * self.concentration * half.sin() ** 2 - (math.tau * i0e(self.concentration)).log()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Rejection from a wrapped Cauchy distribution, as by Best and Fisher, in a form where nothing cancels."""
        with no_grad():
            k, shape = self.concentration[..., None], (*self._extended_shape(sample_shape), _TRIES)
            root = (1 + 4 * k**2).sqrt()
            level = (1 + 1 / (root + 2 * k)) / 2
            width = (level / (level + 2 * k)).sqrt()
            angle = 2 * (width * (math.pi * (open_uniform(shape, k) - 0.5)).tan()).atan()
            height = level + 2 * k * (angle / 2).sin() ** 2
            first = (open_uniform(shape, k).log() <= height.log() + 1 - height).int().argmax(-1, keepdim=True)
            return (angle.gather(-1, first)[..., 0] + self.loc + math.pi) % math.tau - math.pi


class ContinuousBernoulli(_OfChoice):
    """An exponential density on the unit interval, whose rate is `logits`. Near a rate of 0 it takes series."""

    has_rsample, support, arg_constraints = True, constraints.unit_interval, Bernoulli.arg_constraints

    def __init__(
        self, probs: Any = None, logits: Any = None, lims: Any = (0.499, 0.501), validate_args: bool | None = None
    ) -> None:
        refuse_overrides(self, "_outside_unstable_region", "_cut_probs", "_cont_bern_log_norm")
        super().__init__(Bernoulli(probs, logits, validate_args), validate_args)

    def _by_rate(self, near: Any, far: Any, edge: float = 0.2) -> Tensor:
        is_near = self.logits.abs() < (edge if self.logits.itemsize < 8 else edge / 20)
        return near(self.logits).where(is_near, far(self.logits.masked_fill(is_near, 1)))

    def _log_normalizer(self) -> Tensor:
        return self._by_rate(
            lambda t: t / 2 + t**2 / 24 - t**4 / 2880, lambda t: t.relu() + ((-t.abs()).expm1() / -t.abs()).log()
        )

    @property
    def mean(self) -> Tensor:
        return self._by_rate(lambda t: 0.5 + t / 12 - t**3 / 720, lambda t: 0.5 + 0.5 / (t / 2).tanh() - 1 / t)

    @property
    def variance(self) -> Tensor:
        return self._by_rate(
            lambda t: 1 / 12 - t**2 / 240 + t**4 / 6048, lambda t: t**-2 - (2 * (t / 2).sinh()) ** -2, 0.5
        )

    def log_prob(self, value: Tensor) -> Tensor:
        return self._validate_sample(value) * self.logits - self._log_normalizer()

    def entropy(self) -> Tensor:
        return self._log_normalizer() - self.mean * self.logits

    def cdf(self, value: Tensor) -> Tensor:
        x = self._validate_sample(value).clamp(0, 1)
        return self._by_rate(lambda t: x + t * x * (x - 1) / 2, lambda t: (t * x).expm1() / t.expm1(), 1e-4)

    def icdf(self, value: Tensor) -> Tensor:
        u = value
        return self._by_rate(lambda t: u - t * u * (u - 1) / 2, lambda t: (u * t.expm1()).log1p() / t, 1e-4)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(open_uniform(self._extended_shape(sample_shape), self.logits))


class GeneralizedPareto(Distribution):
    """The excess over `loc`. A `concentration` of 0 gives an exponential, and a negative one an upper bound."""

    has_rsample = True
    arg_constraints = {"loc": constraints.real, "scale": constraints.positive, "concentration": constraints.real}

    def __init__(self, loc: Any, scale: Any, concentration: Any, validate_args: bool | None = None) -> None:
        refuse_overrides(self, "_z")
        self.loc, self.scale, self.concentration = broadcast_all(loc, scale, concentration)
        super().__init__(self.loc.shape, validate_args=validate_args)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.interval(
            self.loc, (self.loc - self.scale / self.concentration).where(self.concentration < 0, math.inf)
        )

    def _bent(self, function: Any, x: Tensor) -> Tensor:
        """`function(concentration * x) / concentration`, with its limit at 0."""
        is_zero = self.concentration == 0
        shape = self.concentration.masked_fill(is_zero, 1)
        return x.where(is_zero, function(shape * x.where(~is_zero, 0)) / shape)

    def log_survival_function(self, value: Tensor) -> Tensor:
        return -self._bent(Tensor.log1p, (self._validate_sample(value) - self.loc) / self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        return (1 + self.concentration) * self.log_survival_function(value) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        refuse_overrides(self, "log_cdf")
        return -self.log_survival_function(value).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * self._bent(Tensor.expm1, -(-value).log1p())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(open_uniform(self._extended_shape(sample_shape), self.loc))

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def mean(self) -> Tensor:
        exists = self.concentration < 1
        return (self.loc + self.scale / (1 - self.concentration.where(exists, 0))).where(exists, math.nan)

    @property
    def variance(self) -> Tensor:
        shape = self.concentration.where(exists := self.concentration < 0.5, 0)
        return ((self.scale / (1 - shape)) ** 2 / (1 - 2 * shape)).where(exists, math.nan)

    def entropy(self) -> Tensor:
        return self.scale.log() + self.concentration + 1
