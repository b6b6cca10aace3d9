"""Transforms onto vectors and matrices of a certain form, those that are made from others, and a few rarer ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.distributions import constraints
from lazygrad.distributions.parameters import sum_rightmost
from lazygrad.distributions.transforms.basic import (
    AffineTransform,
    ComposeTransform,
    SigmoidTransform,
    Transform,
    cached,
)
from lazygrad.linalg import cholesky
from lazygrad.nn.functional import logsigmoid, pad
from lazygrad.ops.creation import arange
from lazygrad.ops.shapes import cat, stack, tril_indices
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "AbsTransform", "CatTransform", "CorrCholeskyTransform", "CumulativeDistributionTransform", "IndependentTransform",
    "LowerCholeskyTransform", "PositiveDefiniteTransform", "PowerTransform", "ReshapeTransform", "SoftmaxTransform",
    "StackTransform", "StickBreakingTransform", "identity_transform",
]  # fmt: skip


class PowerTransform(Transform):
    bijective, domain, codomain = True, constraints.positive, constraints.positive

    def __init__(self, exponent: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.exponent = exponent

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (y / x * self.exponent).abs().log()

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return AffineTransform(self.exponent, 1).forward_shape(shape)

    inverse_shape = forward_shape


class AbsTransform(Transform):
    codomain = constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class SoftmaxTransform(Transform):
    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class StickBreakingTransform(Transform):
    """Each element is the logit of the share that it takes of what is left. Zeros give equal parts."""

    bijective, domain, codomain = True, constraints.real_vector, constraints.simplex

    def _offsets(self, x: Tensor) -> Tensor:
        return arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()

    def _call(self, x: Tensor) -> Tensor:
        shares = SigmoidTransform()(x - self._offsets(x))
        return pad(shares, (0, 1), value=1) * pad((1 - shares).cumprod(-1), (1, 0), value=1)

    def _inverse(self, y: Tensor) -> Tensor:
        left = y[..., 1:].flip(-1).cumsum(-1).flip(-1)
        return y[..., :-1].log() - left.log() + self._offsets(left)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (logsigmoid(self._offsets(x) - x) + y[..., :-1].log()).sum(-1)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return (*shape[:-1], shape[-1] + 1)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return (*shape[:-1], shape[-1] - 1)


class LowerCholeskyTransform(Transform):
    domain, codomain = constraints.independent(constraints.real, 2), constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + x.diagonal(0, -2, -1).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + y.diagonal(0, -2, -1).log().diag_embed()


class PositiveDefiniteTransform(Transform):
    domain, codomain = constraints.independent(constraints.real, 2), constraints.positive_definite

    def _call(self, x: Tensor) -> Tensor:
        factor = LowerCholeskyTransform()(x)
        return factor @ factor.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return LowerCholeskyTransform().inv(cholesky(y))


class CorrCholeskyTransform(Transform):
    """From the inverse tanh of partial correlations, row by row, the Cholesky factor of a correlation matrix."""

    bijective, domain, codomain = True, constraints.real_vector, constraints.corr_cholesky

    def _below(self, matrix: Tensor) -> Any:
        return (..., *tril_indices(matrix.shape[-2], matrix.shape[-1], -1, device=matrix.device))

    def _room(self, y: Tensor) -> Tensor:
        """For each element, the squared length of its row from there on."""
        return y.square().flip(-1).cumsum(-1).flip(-1)[self._below(y)]

    def _call(self, x: Tensor) -> Tensor:
        partial = x.new_zeros(self.forward_shape(x.shape))
        partial[self._below(partial)] = x.tanh()
        room = pad((1 - partial[..., :-1] ** 2).sqrt().cumprod(-1), (1, 0), value=1)
        return (partial + x.new_ones(partial.shape[-1]).diag()) * room

    def _inverse(self, y: Tensor) -> Tensor:
        return (y[self._below(y)] / self._room(y).sqrt()).atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self._room(y).log() / 2 + logsigmoid(2 * x) + logsigmoid(-2 * x) + math.log(4)).sum(-1)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        side = (1 + math.isqrt(1 + 8 * shape[-1])) // 2
        if side * (side - 1) != 2 * shape[-1]:
            raise ValueError(f"{shape[-1]} elements do not fill a triangle")
        return (*shape[:-1], side, side)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return (*shape[:-2], shape[-1] * (shape[-1] - 1) // 2)


class IndependentTransform(Transform):
    def __init__(self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.base_transform = base_transform.with_cache(cache_size)
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self.domain = constraints.independent(base_transform.domain, reinterpreted_batch_ndims)
        self.codomain = constraints.independent(base_transform.codomain, reinterpreted_batch_ndims)
        self.bijective = base_transform.bijective

    def _call(self, x: Tensor) -> Tensor:
        return self.base_transform(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.base_transform.inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return sum_rightmost(self.base_transform.log_abs_det_jacobian(x, y), self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self.base_transform.forward_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self.base_transform.inverse_shape(shape)


class ReshapeTransform(Transform):
    bijective = True

    def __init__(self, in_shape: Sequence[int], out_shape: Sequence[int], cache_size: int = 0) -> None:
        if math.prod(in_shape) != math.prod(out_shape):
            raise ValueError(f"shapes {tuple(in_shape)} and {tuple(out_shape)} have different numbers of elements")
        super().__init__(cache_size)
        self.in_shape, self.out_shape = tuple(in_shape), tuple(out_shape)
        self.domain, self.codomain = (constraints.independent(constraints.real, len(x)) for x in (in_shape, out_shape))

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(x.shape[: x.ndim - len(self.in_shape)])

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return (*shape[: len(shape) - len(self.in_shape)], *self.out_shape)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return (*shape[: len(shape) - len(self.out_shape)], *self.in_shape)


class CatTransform(Transform):
    """Applies a transform to each stretch of one dimension."""

    def __init__(self, tseq: Sequence[Transform], dim: int = 0, lengths: Any = None, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.transforms, self.dim, self.lengths = cached(tseq, cache_size), dim, list(lengths or [1] * len(tseq))
        self.bijective = all(part.bijective for part in tseq)
        self.domain = constraints.cat([part.domain for part in tseq], dim, self.lengths)
        self.codomain = constraints.cat([part.codomain for part in tseq], dim, self.lengths)

    def _parts(self, *tensors: Tensor) -> Any:
        return zip(self.transforms, *(x.split(self.lengths, self.dim) for x in tensors), strict=True)

    def _call(self, x: Tensor) -> Tensor:
        return cat([f(part) for f, part in self._parts(x)], self.dim)

    def _inverse(self, y: Tensor) -> Tensor:
        return cat([f.inv(part) for f, part in self._parts(y)], self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Any:
        rank, dim = self.event_dim, self.dim % x.ndim
        logs = [sum_rightmost(f.log_abs_det_jacobian(a, b), rank - f.event_dim) for f, a, b in self._parts(x, y)]
        return cat(logs, dim) if dim < x.ndim - rank else sum(logs)


class StackTransform(Transform):
    """Applies a transform to each slice along one dimension."""

    def __init__(self, tseq: Sequence[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        refuse_overrides(self, "_slice")
        self.transforms, self.dim = cached(tseq, cache_size), dim
        self.bijective = all(part.bijective for part in tseq)
        self.domain = constraints.stack([part.domain for part in tseq], dim)
        self.codomain = constraints.stack([part.codomain for part in tseq], dim)

    def _parts(self, *tensors: Tensor) -> Any:
        return zip(self.transforms, *(x.unbind(self.dim) for x in tensors), strict=True)

    def _call(self, x: Tensor) -> Tensor:
        return stack([f(part) for f, part in self._parts(x)], self.dim)

    def _inverse(self, y: Tensor) -> Tensor:
        return stack([f.inv(part) for f, part in self._parts(y)], self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return stack([f.log_abs_det_jacobian(a, b) for f, a, b in self._parts(x, y)], self.dim)


class CumulativeDistributionTransform(Transform):
    bijective, codomain = True, constraints.unit_interval

    def __init__(self, distribution: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution, self.domain = distribution, distribution.support

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)


identity_transform = ComposeTransform([])
