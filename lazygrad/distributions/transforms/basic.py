"""Invertible functions of a random variable, with the logarithms of their Jacobians."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any

from lazygrad.core.typeinfo import finfo
from lazygrad.distributions import constraints
from lazygrad.distributions.constraints import Constraint
from lazygrad.distributions.parameters import sum_rightmost
from lazygrad.nn.functional import logsigmoid, softplus
from lazygrad.ops.shapes import broadcast_shapes
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "AffineTransform", "ComposeTransform", "ExpTransform", "SigmoidTransform", "SoftplusTransform", "TanhTransform",
    "Transform",
]  # fmt: skip


class Transform:
    """Subclasses define `_call`, `_inverse` and `log_abs_det_jacobian`. With a cache, the last pair is remembered."""

    bijective = False
    domain: Constraint = constraints.real
    codomain: Constraint = constraints.real

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"cache_size must be 0 or 1, not {cache_size}")
        self._cache_size, self._cached_x_y = cache_size, (None, None)

    @property
    def event_dim(self) -> int:
        return self.domain.event_dim

    @property
    def inv(self) -> Transform:
        return _InverseTransform(self)

    def with_cache(self, cache_size: int = 1) -> Transform:
        """This transform with a cache of that size, which the transforms that it is made of get too."""
        if cache_size == self._cache_size:
            return self
        result = copy.copy(self)
        Transform.__init__(result, cache_size)
        for name, x in vars(self).items():
            if isinstance(x, Transform):
                vars(result)[name] = x.with_cache(cache_size)
            elif isinstance(x, list) and all(isinstance(part, Transform) for part in x):
                vars(result)[name] = cached(x, cache_size)
        return result

    @property
    def _rank_change(self) -> int:
        """How many more dimensions an event has afterwards."""
        return self.codomain.event_dim - self.domain.event_dim

    def __call__(self, x: Tensor) -> Tensor:
        return self._paired(x, 0, self._call)

    def _paired(self, given: Tensor, side: int, function: Any) -> Any:
        if given is self._cached_x_y[side]:
            return self._cached_x_y[1 - side]
        result = function(given)
        if self._cache_size:
            self._cached_x_y = (result, given) if side else (given, result)  # type: ignore[assignment]
        return result

    def _call(self, x: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no _call")

    def _inverse(self, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no _inverse")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} has no log_abs_det_jacobian")

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return shape

    inverse_shape = forward_shape


def cached(parts: Sequence[Transform], cache_size: int) -> list[Transform]:
    """The parts of a transform with that cache. If it has none, they keep their own."""
    return [part.with_cache(cache_size) if cache_size else part for part in parts]


class _InverseTransform(Transform):
    def __init__(self, original: Transform) -> None:
        super().__init__()
        self._inv, self.bijective = original, original.bijective
        self.domain, self.codomain = original.codomain, original.domain

    @property
    def inv(self) -> Transform:
        return self._inv

    def _call(self, x: Tensor) -> Tensor:
        return self._inv._paired(x, 1, self._inv._inverse)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._inv.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self._inv.inverse_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self._inv.forward_shape(shape)


def _of_rank(constraint: constraints.Constraint, event_dim: int) -> constraints.Constraint:
    added = event_dim - constraint.event_dim
    return constraints.independent(constraint, added) if added else constraint


class ComposeTransform(Transform):
    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts, self.bijective = cached(parts, cache_size), all(part.bijective for part in parts)
        rank = change = 0
        for part in parts:
            rank, change = max(rank, part.event_dim - change), change + part._rank_change
        if parts:
            first, last = parts[0].domain, parts[-1].codomain
            self.domain = _of_rank(first, rank)
            self.codomain = _of_rank(last, rank + change)

    def _call(self, x: Tensor) -> Tensor:
        for part in self.parts:
            x = part(x)
        return x

    def _inverse(self, y: Tensor) -> Tensor:
        for part in reversed(self.parts):
            y = part.inv(y)
        return y

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        total, rank = sum_rightmost(x.new_zeros(x.shape), self.event_dim), self.event_dim
        for part in self.parts:
            before, x = x, part(x)
            total = total + sum_rightmost(part.log_abs_det_jacobian(before, x), rank - part.event_dim)
            rank += part._rank_change
        return total

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        for part in self.parts:
            shape = part.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        for part in reversed(self.parts):
            shape = part.inverse_shape(shape)
        return shape


class AffineTransform(Transform):
    bijective = True

    def __init__(self, loc: Any, scale: Any, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = constraints.independent(constraints.real, event_dim)

    def _call(self, x: Tensor) -> Tensor:
        return x * self.scale + self.loc

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return sum_rightmost((x.new_ones(x.shape) * self.scale).abs().log(), self.event_dim)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return broadcast_shapes(shape, *(getattr(x, "shape", ()) for x in (self.loc, self.scale)))

    inverse_shape = forward_shape


class ExpTransform(Transform):
    bijective, codomain = True, constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class SigmoidTransform(Transform):
    bijective, codomain = True, constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return x.sigmoid().clamp(finfo(x.dtype).tiny, 1 - finfo(x.dtype).eps)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.clamp(finfo(y.dtype).tiny, 1 - finfo(y.dtype).eps).logit()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x) + logsigmoid(-x)


class SoftplusTransform(Transform):
    bijective, codomain = True, constraints.positive

    def _call(self, x: Tensor) -> Tensor:
        return softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x)


class TanhTransform(Transform):
    bijective, codomain = True, constraints.interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(2 * x) + logsigmoid(-2 * x) + math.log(4)
