"""Distributions of positive numbers that are a function of a gamma, a normal, a Cauchy or a uniform draw."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lazygrad.distributions import constraints
from lazygrad.distributions.combined import TransformedDistribution
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.gamma import Gamma
from lazygrad.distributions.location import _EULER, Cauchy, Exponential
from lazygrad.distributions.normal import Normal
from lazygrad.distributions.parameters import broadcast_all, open_uniform
from lazygrad.distributions.transforms import AbsTransform, AffineTransform, ExpTransform, PowerTransform
from lazygrad.distributions.uniform import Uniform
from lazygrad.tensors.tensor import Tensor


def _positive(*names: str) -> dict[str, constraints.Constraint]:
    return dict.fromkeys(names, constraints.positive)


def _beyond(x: Tensor, bound: float, finite: Any, otherwise: float = math.inf) -> Tensor:
    """A moment that exists only where `x` exceeds the bound. `finite` never sees other values, so no NaN is made."""
    return finite(x.where(x > bound, bound + 1)).masked_fill(x <= bound, otherwise)


class Chi2(Gamma):
    arg_constraints = _positive("df")

    def __init__(self, df: Any, validate_args: bool | None = None) -> None:
        super().__init__(df / 2, 0.5, validate_args)
        self._require(self.concentration > 0, "`df` is outside its range")

    @property
    def df(self) -> Tensor:
        return self.concentration * 2


class InverseGamma(TransformedDistribution):
    arg_constraints = _positive("concentration", "rate")

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = broadcast_all(concentration, rate)
        super().__init__(Gamma(self.concentration, self.rate, False), PowerTransform(-1), validate_args)

    @property
    def mean(self) -> Tensor:
        return _beyond(self.concentration, 1, lambda a: self.rate / (a - 1))

    @property
    def mode(self) -> Tensor:
        return self.rate / (self.concentration + 1)

    @property
    def variance(self) -> Tensor:
        return _beyond(self.concentration, 2, lambda a: (self.rate / (a - 1)) ** 2 / (a - 2))

    def entropy(self) -> Tensor:
        a = self.concentration
        return a + self.rate.log() + a.lgamma() - (a + 1) * a.digamma()


class FisherSnedecor(Distribution):
    has_rsample, support, arg_constraints = True, constraints.positive, _positive("df1", "df2")

    def __init__(self, df1: Any, df2: Any, validate_args: bool | None = None) -> None:
        self.df1, self.df2 = broadcast_all(df1, df2)
        super().__init__(self.df1.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return _beyond(self.df2, 2, lambda n: n / (n - 2), math.nan)

    @property
    def variance(self) -> Tensor:
        return _beyond(self.df2, 4, lambda n: 2 * (n / (n - 2)) ** 2 * (1 + (n - 2) / self.df1) / (n - 4), math.nan)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        above, below = (Gamma(n / 2, n / 2, False).rsample(sample_shape) for n in (self.df1, self.df2))
        return above / below

    def log_prob(self, value: Tensor) -> Tensor:
        value, a, b = self._validate_sample(value), self.df1 / 2, self.df2 / 2
        odds = value * a / b
        return (a + b).lgamma() - a.lgamma() - b.lgamma() + a * odds.log() - (a + b) * odds.log1p() - value.log()


class _Folded(TransformedDistribution):
    """The size of a draw from a distribution that is symmetric about zero."""

    support, arg_constraints = constraints.nonnegative, _positive("scale")
    _whole: Any

    def __init__(self, scale: Any, validate_args: bool | None = None) -> None:
        (self.scale,) = broadcast_all(scale)
        super().__init__(self._whole(0, self.scale, False), AbsTransform(), validate_args)

    @property
    def mode(self) -> Tensor:
        return self.scale.new_zeros(self.batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.base_dist.log_prob(self._validate_sample(value)) + math.log(2)).where(value >= 0, -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        return self.base_dist.cdf(self._validate_sample(value)) * 2 - 1

    def icdf(self, value: Tensor) -> Tensor:
        return self.base_dist.icdf((value + 1) / 2)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Folded):
    _whole = Normal

    @property
    def mean(self) -> Tensor:
        return self.scale * math.sqrt(2 / math.pi)

    @property
    def variance(self) -> Tensor:
        return self.scale**2 * (1 - 2 / math.pi)


class HalfCauchy(_Folded):
    _whole = Cauchy

    @property
    def mean(self) -> Tensor:
        return self.scale.new_full(self.batch_shape, math.inf)

    variance = mean


class Weibull(TransformedDistribution):
    """As in PyTorch, it keeps the reciprocal of its concentration, which a later write to that does not change."""

    support, arg_constraints = constraints.positive, _positive("scale", "concentration")

    def __init__(self, scale: Any, concentration: Any, validate_args: bool | None = None) -> None:
        self.scale, self.concentration = broadcast_all(scale, concentration)
        self.concentration_reciprocal = 1 / self.concentration
        steps = [PowerTransform(self.concentration_reciprocal), AffineTransform(0, self.scale)]
        super().__init__(Exponential(self.scale.new_ones(self.scale.shape), False), steps, validate_args)

    def _moment(self, order: int) -> Tensor:
        return self.scale**order * (1 + order * self.concentration_reciprocal).lgamma().exp()

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self._moment(1) ** 2

    def cdf(self, value: Tensor) -> Tensor:
        return -(-((self._validate_sample(value) / self.scale) ** (1 / self.concentration_reciprocal))).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self.scale * (-(-value).log1p()) ** self.concentration_reciprocal

    def entropy(self) -> Tensor:
        return 1 + _EULER * (1 - self.concentration_reciprocal) + (self.scale * self.concentration_reciprocal).log()


class Pareto(TransformedDistribution):
    arg_constraints = _positive("alpha", "scale")

    def __init__(self, scale: Any, alpha: Any, validate_args: bool | None = None) -> None:
        self.scale, self.alpha = broadcast_all(scale, alpha)
        super().__init__(
            Exponential(self.alpha, False), [ExpTransform(), AffineTransform(0, self.scale)], validate_args
        )

    @property
    def support(self) -> constraints.Constraint:
        return constraints.greater_than_eq(self.scale)

    @property
    def mean(self) -> Tensor:
        return _beyond(self.alpha, 1, lambda a: self.scale * a / (a - 1))

    @property
    def variance(self) -> Tensor:
        return _beyond(self.alpha, 2, lambda a: (self.scale / (a - 1)) ** 2 * a / (a - 2))

    def cdf(self, value: Tensor) -> Tensor:
        return 1 - (self.scale / self._validate_sample(value)) ** self.alpha

    def icdf(self, value: Tensor) -> Tensor:
        return self.scale * (1 - value) ** (-1 / self.alpha)

    def entropy(self) -> Tensor:
        return 1 + 1 / self.alpha + (self.scale / self.alpha).log()


class Kumaraswamy(TransformedDistribution):
    has_rsample, support = True, constraints.unit_interval
    arg_constraints = _positive("concentration1", "concentration0")

    def __init__(self, concentration1: Any, concentration0: Any, validate_args: bool | None = None) -> None:
        self.concentration1, self.concentration0 = broadcast_all(concentration1, concentration0)
        ones = self.concentration0.new_ones(self.concentration0.shape)
        steps = PowerTransform(1 / self.concentration0), AffineTransform(1, -1), PowerTransform(1 / self.concentration1)
        super().__init__(Uniform(ones * 0, ones, False), steps, validate_args)

    def _exponents(self) -> tuple[Tensor, Tensor]:
        """The two concentrations as the transforms have them. A later write to an argument does not change those."""
        steps: Any = self.transforms
        return 1 / steps[2].exponent.expand(self.batch_shape), 1 / steps[0].exponent

    def _moment(self, order: int) -> Tensor:
        a, b = 1 + order / self.concentration1, self.concentration0
        return b * (a.lgamma() + b.lgamma() - (a + b).lgamma()).exp()

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self.mean**2

    sample = Distribution.sample

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.icdf(open_uniform(self._extended_shape(sample_shape), self.concentration1))

    def log_prob(self, value: Tensor) -> Tensor:
        value, (a, b) = self._validate_sample(value), self._exponents()
        return (a * b).log() + (a - 1).xlogy(value) + (b - 1).xlogy(1 - value**a)

    def cdf(self, value: Tensor) -> Tensor:
        a, b = self._exponents()
        return 1 - (1 - self._validate_sample(value) ** a) ** b

    def icdf(self, value: Tensor) -> Tensor:
        a, b = self._exponents()
        return (-((-value).log1p() / b).expm1()) ** (1 / a)

    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return 1 - 1 / b + (1 - 1 / a) * ((b + 1).digamma() + _EULER) - (a * b).log()
