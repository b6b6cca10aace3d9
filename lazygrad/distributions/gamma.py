"""The gamma distribution, and those that are drawn from it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lazygrad.core.base import mode
from lazygrad.core.typeinfo import finfo
from lazygrad.distributions import constraints
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.parameters import broadcast_all
from lazygrad.ops.random import randn
from lazygrad.ops.random.rejection import standard_gamma
from lazygrad.ops.shapes import stack
from lazygrad.tensors.tensor import Tensor

_NODES, _NODES_PER_UNIT, _FIRST_NODE = 256, 16, -12


def _slope(alpha: Tensor, x: Tensor) -> Tensor:
    """The derivative of a gamma draw by its concentration, at a fixed quantile (implicit reparameterization).

    That is the integral of `(log t - digamma(alpha)) * density(t) / density(x)` from `x` to infinity, or minus that
    from 0 to `x`. The side without the bulk is summed by the trapezoid rule, in `log |log(t / x)|`.
    """
    alpha, x = alpha[..., None], x[..., None]
    centre = x.log() - alpha.digamma()
    side = (centre > 0) * 2 - 1
    # Above a small draw the density stays level and then drops sharply, where `t` is about 40. Otherwise it is a bell.
    drop = (40 / (x - alpha).abs().maximum(x)).log1p() / 8
    width = drop.where((side > 0) & (x < 25), 1 / ((alpha - x).abs() + x.sqrt()))
    steps = x.new_ones(_NODES).cumsum(0) / _NODES_PER_UNIT + _FIRST_NODE
    distance = width * steps.exp()
    u = side * distance
    density = (alpha * u - x * u.expm1()).exp()
    return (x * side * (centre + u) * density * distance).sum(-1) / _NODES_PER_UNIT


def _draw_gamma(alpha: Tensor) -> Tensor:
    x = standard_gamma(alpha).clamp_min(finfo(alpha.dtype).tiny)
    is_tracked = mode.levels or (mode.grad and alpha._is_tracked)
    return x + (alpha - alpha.detach()) * _slope(alpha.detach(), x) if is_tracked else x


class Gamma(Distribution):
    has_rsample, support = True, constraints.nonnegative
    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}

    def __init__(self, concentration: Tensor | float, rate: Tensor | float, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = broadcast_all(concentration, rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def variance(self) -> Tensor:
        return self.mean / self.rate

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        x = _draw_gamma(self.concentration.expand(self._extended_shape(sample_shape))) / self.rate
        return x.clamp_min(finfo(x.dtype).tiny)  # zero has no finite density

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(broadcast_all(value, self.rate)[0])
        alpha = self.concentration
        return alpha * self.rate.log() + (alpha - 1).xlogy(value) - self.rate * value - alpha.lgamma()

    def entropy(self) -> Tensor:
        alpha = self.concentration
        return alpha + alpha.lgamma() + (1 - alpha) * alpha.digamma() - self.rate.log()


class Dirichlet(Distribution):
    has_rsample, support = True, constraints.simplex
    arg_constraints = {"concentration": constraints.positive}

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if not concentration.ndim:
            raise ValueError("Dirichlet: `concentration` must have at least one dimension")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdim=True)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self.concentration.sum(-1, keepdim=True) + 1)

    def _log_normalizer(self) -> Tensor:
        return self.concentration.lgamma().sum(-1) - self.concentration.sum(-1).lgamma()

    def _mean_log(self) -> Tensor:
        return self.concentration.digamma() - self.concentration.sum(-1, keepdim=True).digamma()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Normalized gamma draws. They are taken as logarithms, since those of a small concentration underflow."""
        alpha = self.concentration.expand(self._extended_shape(sample_shape))
        logs = _draw_gamma(alpha + 1).log() - alpha.new_empty(alpha.shape).exponential_() / alpha
        return logs.softmax(-1).clamp(finfo(alpha.dtype).tiny, 1 - finfo(alpha.dtype).eps / 2)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        return (self.concentration - 1).xlogy(value).sum(-1) - self._log_normalizer()

    def entropy(self) -> Tensor:
        return self._log_normalizer() - ((self.concentration - 1) * self._mean_log()).sum(-1)


class Beta(Distribution):
    has_rsample, support = True, constraints.unit_interval
    arg_constraints = {"concentration1": constraints.positive, "concentration0": constraints.positive}

    def __init__(
        self, concentration1: Tensor | float, concentration0: Tensor | float, validate_args: bool | None = None
    ) -> None:
        both = broadcast_all(concentration1, concentration0)
        self._dirichlet = Dirichlet(stack(both, -1), validate_args)
        super().__init__(both[0].shape, validate_args=validate_args)

    @property
    def concentration1(self) -> Tensor:
        return self._dirichlet.concentration[..., 0]

    @property
    def concentration0(self) -> Tensor:
        return self._dirichlet.concentration[..., 1]

    @property
    def mean(self) -> Tensor:
        return self._dirichlet.mean[..., 0]

    @property
    def variance(self) -> Tensor:
        return self._dirichlet.variance[..., 0]

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._dirichlet.rsample(sample_shape)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        return self._dirichlet.log_prob(stack([value, 1 - value], -1))

    def entropy(self) -> Tensor:
        return self._dirichlet.entropy()


class StudentT(Distribution):
    has_rsample, support = True, constraints.real
    arg_constraints = {"df": constraints.positive, "loc": constraints.real, "scale": constraints.positive}

    def __init__(
        self,
        df: Tensor | float,
        loc: Tensor | float = 0.0,
        scale: Tensor | float = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        self.df, self.loc, self.scale = broadcast_all(df, loc, scale)
        super().__init__(self.df.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc.masked_fill(self.df <= 1, math.nan)

    @property
    def variance(self) -> Tensor:
        finite = self.scale**2 * self.df / (self.df - 2).where(self.df > 2, 1)
        return finite.masked_fill(self.df <= 2, math.inf).masked_fill(self.df <= 1, math.nan)

    def _log_normalizer(self) -> Tensor:
        return self.scale.log() + (math.pi * self.df).log() / 2 + (self.df / 2).lgamma() - ((self.df + 1) / 2).lgamma()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        half = (self.df / 2).expand(self._extended_shape(sample_shape))
        noise = randn(half.shape, dtype=half.dtype, device=half.device)
        return self.loc + self.scale * (noise * (half / _draw_gamma(half)).sqrt())

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        z = (value - self.loc) / self.scale
        return -(self.df + 1) / 2 * (z**2 / self.df).log1p() - self._log_normalizer()

    def entropy(self) -> Tensor:
        return (self.df + 1) / 2 * (((self.df + 1) / 2).digamma() - (self.df / 2).digamma()) + self._log_normalizer()
