"""Distributions of correlated vectors, and of the matrices that describe them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.distributions import constraints
from lazygrad.distributions.combined import TransformedDistribution
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.gamma import Gamma
from lazygrad.distributions.multivariate_normal import MultivariateNormal, given_matrix
from lazygrad.distributions.normal import Normal
from lazygrad.distributions.parameters import broadcast_all
from lazygrad.distributions.transforms import StickBreakingTransform
from lazygrad.linalg import cholesky, solve_triangular
from lazygrad.ops.creation import arange
from lazygrad.ops.shapes import broadcast_shapes
from lazygrad.tensors.tensor import Tensor


def _half_log_det(factor: Tensor) -> Tensor:
    return factor.diagonal(0, -2, -1).log().sum(-1)


def _bartlett_factor(freedoms: Tensor) -> Tensor:
    """A lower triangle with normal draws below its diagonal, and chi draws of these degrees of freedom on it."""
    noise = freedoms.new_empty(*freedoms.shape, freedoms.shape[-1]).normal_().tril(-1)
    return noise + Gamma(freedoms / 2, 0.5, False).rsample().sqrt().diag_embed()


class LogisticNormal(TransformedDistribution):
    arg_constraints = Normal.arg_constraints

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        base = Normal(loc, scale, validate_args)
        base = base if base.batch_shape else base.expand([1])
        super().__init__(base, StickBreakingTransform(), validate_args)
        self.loc, self.scale = base.loc, base.scale


class LowRankMultivariateNormal(Distribution):
    """A normal distribution whose covariance is `cov_factor @ cov_factor.mT` plus a diagonal."""

    has_rsample, support = True, constraints.real_vector
    arg_constraints = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }

    def __init__(self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None) -> None:
        if not loc.ndim or cov_factor.shape[-2:-1] != loc.shape[-1:] or cov_diag.shape[-1:] != loc.shape[-1:]:
            raise ValueError("cov_factor needs a row, and cov_diag an element, for each element of the vector loc")
        shape = broadcast_shapes(loc.shape, cov_factor.shape[:-1], cov_diag.shape)
        self.loc, self.cov_diag, self.cov_factor = (
            loc.expand(shape),
            cov_diag.expand(shape),
            cov_factor.expand(*shape, -1),
        )
        super().__init__(shape[:-1], shape[-1:], validate_args)

    def _woodbury(self) -> tuple[Tensor, Tensor]:
        """The matrix whose Gram matrix the precision lacks of its diagonal one, and half the covariance's log-det."""
        scaled = self.cov_factor.mT / self.cov_diag[..., None, :]
        small = cholesky(scaled @ self.cov_factor + scaled.new_ones(scaled.shape[-2]).diag())
        return solve_triangular(small, scaled, upper=False), _half_log_det(small) + self.cov_diag.log().sum(-1) / 2

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        return self.cov_factor.square().sum(-1) + self.cov_diag

    @property
    def covariance_matrix(self) -> Tensor:
        return self.cov_factor @ self.cov_factor.mT + self.cov_diag.diag_embed()

    @property
    def scale_tril(self) -> Tensor:
        return cholesky(self.covariance_matrix)

    @property
    def precision_matrix(self) -> Tensor:
        correction = self._woodbury()[0]
        return (1 / self.cov_diag).diag_embed() - correction.mT @ correction

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        common = self.cov_factor @ self.loc.new_empty(*shape[:-1], self.cov_factor.shape[-1], 1).normal_()
        return self.loc + common[..., 0] + self.cov_diag.sqrt() * self.loc.new_empty(shape).normal_()

    def log_prob(self, value: Tensor) -> Tensor:
        gap, (correction, volume) = self._validate_sample(value) - self.loc, self._woodbury()
        squares = (gap**2 / self.cov_diag).sum(-1) - (correction @ gap[..., None]).square().sum((-2, -1))
        return -(squares + self.event_shape[0] * math.log(math.tau)) / 2 - volume

    def entropy(self) -> Tensor:
        return self.event_shape[0] * (1 + math.log(math.tau)) / 2 + self._woodbury()[1]


class Wishart(Distribution):
    """The sum of the outer products of `df` normal vectors."""

    has_rsample, support = True, constraints.positive_definite

    def __init__(
        self,
        df: Any,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        matrix = given_matrix("Wishart", covariance_matrix, precision_matrix, scale_tril)
        self.df = broadcast_all(df, matrix.new_zeros(matrix.shape[:-2]))[0]
        centre = matrix.new_zeros(*self.df.shape, matrix.shape[-1])
        self._normal = MultivariateNormal(centre, covariance_matrix, precision_matrix, scale_tril, validate_args)
        super().__init__(self.df.shape, matrix.shape[-2:], validate_args)
        self.scale_tril, self.covariance_matrix = self._normal.scale_tril, self._normal.covariance_matrix

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        matrices = dict.fromkeys(["covariance_matrix", "precision_matrix"], constraints.positive_definite)
        freedoms = constraints.greater_than(self.event_shape[0] - 1)
        return {**matrices, "scale_tril": constraints.lower_cholesky, "df": freedoms}

    @property
    def precision_matrix(self) -> Tensor:
        return self._normal.precision_matrix

    @property
    def mean(self) -> Tensor:
        return self.df[..., None, None] * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        each = self._normal.variance
        return self.df[..., None, None] * (self.covariance_matrix**2 + each[..., None] * each[..., None, :])

    def _freedoms(self) -> Tensor:
        return self.df[..., None] - arange(self.event_shape[0], device=self.df.device)

    def _log_normalizer(self) -> Tensor:
        size = self.event_shape[0]
        return self.df * (size * math.log(2) / 2 + _half_log_det(self.scale_tril)) + (self.df / 2).mvlgamma(size)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        refuse_overrides(self, "_bartlett_sampling")
        factor = self.scale_tril @ _bartlett_factor(self._freedoms().expand(self._extended_shape(sample_shape)[:-1]))
        return factor @ factor.mT

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        spread = (self.precision_matrix * value).sum((-2, -1))
        return ((self.df - self.event_shape[0] - 1) * value.slogdet()[1] - spread) / 2 - self._log_normalizer()

    def entropy(self) -> Tensor:
        size = self.event_shape[0]
        mean_log_det = ((self._freedoms() / 2).digamma() + math.log(2)).sum(-1) + 2 * _half_log_det(self.scale_tril)
        return self._log_normalizer() + (self.df * size - (self.df - size - 1) * mean_log_det) / 2


class LKJCholesky(Distribution):
    """The Cholesky factor of a correlation matrix whose density is its determinant to `concentration - 1`."""

    support, arg_constraints = constraints.corr_cholesky, {"concentration": constraints.positive}

    def __init__(self, dim: int, concentration: Any = 1.0, validate_args: bool | None = None) -> None:
        if dim < 2:
            raise ValueError(f"dim must be at least 2, not {dim}")
        self.dim, (self.concentration,) = dim, broadcast_all(concentration)
        super().__init__(self.concentration.shape, (dim, dim), validate_args)

    def _freedoms(self) -> Tensor:
        return 2 * self.concentration[..., None] + arange(self.dim - 1, -1, -1, device=self.concentration.device)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        factor = _bartlett_factor(self._freedoms().detach().expand(self._extended_shape(sample_shape)[:-1]))
        return factor / factor.norm(dim=-1, keepdim=True)

    def log_prob(self, value: Tensor) -> Tensor:
        freedoms = self._freedoms()
        volume = (freedoms / 2).lgamma().sum(-1) - self.dim * (freedoms[..., 0] / 2).lgamma()
        logs = ((freedoms - 2) * self._validate_sample(value).diagonal(0, -2, -1).log()).sum(-1)
        return logs - volume - self.dim * (self.dim - 1) / 4 * math.log(math.pi)
