"""The normal distribution of vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lazygrad.core.deferred_checks import check_now
from lazygrad.distributions import constraints
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.parameters import lazy_property
from lazygrad.linalg import LinAlgError, cholesky_ex
from lazygrad.ops.matrices.triangular import upper_inverse
from lazygrad.ops.random import randn
from lazygrad.ops.shapes import broadcast_shapes
from lazygrad.tensors.tensor import Tensor


def given_matrix(name: str, *forms: Tensor | None) -> Tensor:
    """The one of a covariance, a precision and a scale that is not None."""
    given = [x for x in forms if x is not None]
    if len(given) != 1 or given[0].ndim < 2:
        raise ValueError(f"{name} takes one matrix: a covariance, a precision or a scale")
    return given[0]


class MultivariateNormal(Distribution):
    has_rsample, support = True, constraints.real_vector
    arg_constraints = {
        "loc": constraints.real_vector,
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        matrix = given_matrix("MultivariateNormal", covariance_matrix, precision_matrix, scale_tril)
        if not loc.ndim or matrix.shape[-2:] != (loc.shape[-1],) * 2:
            raise ValueError("MultivariateNormal takes a vector and a matrix of its size")
        batch = broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        self.loc = loc.expand(*batch, -1)
        super().__init__(batch, loc.shape[-1:], validate_args)
        if scale_tril is None:
            given = "covariance_matrix" if precision_matrix is None else "precision_matrix"
            setattr(self, given, self._for_each(matrix))  # made again from the factor, its gradient would be symmetric
            # The factor of a precision that is taken from the last row up is the transposed inverse of the scale.
            factor, failure = cholesky_ex(matrix if precision_matrix is None else matrix.flip(-2, -1))
            is_valid = (failure == 0).all() & (matrix.isclose(matrix.mT, atol=1e-6) if self._validate_args else True)
            error = ValueError if self._validate_args else LinAlgError  # which programs catch, to add jitter
            self._argument_checks += (
                check_now(is_valid, "MultivariateNormal: a matrix is not positive definite", error),
            )
            matrix = factor if precision_matrix is None else upper_inverse(factor.flip(-2, -1)).mT
        else:
            self._require(constraints.lower_cholesky.check(matrix), "scale_tril is not a Cholesky factor")
        self._factor = matrix  # without the batch dimensions that only `loc` has

    def _for_each(self, matrix: Tensor) -> Tensor:
        return matrix.expand(*self.batch_shape, -1, -1)

    @lazy_property
    def _whitening(self) -> Tensor:
        return upper_inverse(self._factor.tril().mT).mT

    def _half_log_det(self) -> Tensor:
        return self._factor.diagonal(0, -2, -1).log().sum(-1)

    @property
    def scale_tril(self) -> Tensor:
        return self._for_each(self._factor)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        return self._for_each(self._factor @ self._factor.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        return self._for_each(self._whitening.mT @ self._whitening)

    @property
    def mean(self) -> Tensor:
        return self.loc

    mode = mean

    @property
    def variance(self) -> Tensor:
        return self.scale_tril.square().sum(-1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = randn(*self._extended_shape(sample_shape), 1, dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + (self._factor @ noise)[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._validate_sample(value)
        squares = (self._whitening @ (value - self.loc)[..., None]).square().sum((-2, -1))
        return -(squares + self.event_shape[0] * math.log(math.tau)) / 2 - self._half_log_det()

    def entropy(self) -> Tensor:
        return (self.event_shape[0] * (1 + math.log(math.tau)) / 2 + self._half_log_det()).expand(self.batch_shape)
