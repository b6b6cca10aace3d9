"""The sets that parameters and values must lie in."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from lazygrad.core.typeinfo import finfo
from lazygrad.ops import shapes
from lazygrad.ops.matrices.definite import cholesky_ex
from lazygrad.tensors.tensor import Tensor


class Constraint:
    is_discrete = False
    event_dim = 0

    def check(self, value: Tensor) -> Tensor:
        """Whether each event is in the set."""
        raise NotImplementedError(f"{type(self).__name__} has no check")


@dataclass(eq=False)
class interval(Constraint):
    lower_bound: Any
    upper_bound: Any

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value <= self.upper_bound)


class half_open_interval(interval):
    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value < self.upper_bound)


class integer_interval(interval):
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return super().check(value) & (value % 1 == 0)


@dataclass(eq=False)
class greater_than(Constraint):
    lower_bound: Any

    def check(self, value: Tensor) -> Tensor:
        return value > self.lower_bound


class greater_than_eq(greater_than):
    def check(self, value: Tensor) -> Tensor:
        return value >= self.lower_bound


@dataclass(eq=False)
class less_than(Constraint):
    upper_bound: Any

    def check(self, value: Tensor) -> Tensor:
        return value < self.upper_bound


class independent(Constraint):
    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        self.base_constraint, self.reinterpreted_batch_ndims = base_constraint, reinterpreted_batch_ndims
        self.is_discrete = base_constraint.is_discrete
        self.event_dim = base_constraint.event_dim + reinterpreted_batch_ndims

    def check(self, value: Tensor) -> Tensor:
        passed, count = self.base_constraint.check(value), self.reinterpreted_batch_ndims
        return passed.flatten(-count).all(-1) if count else passed


class _Real(Constraint):
    def check(self, value: Tensor) -> Tensor:
        return value == value


class _Simplex(Constraint):
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < 1e-6)


class _OneHot(_Simplex):
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return boolean.check(value).all(-1) & (value.sum(-1) == 1)


class _LowerCholesky(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return (value.triu(1) == 0).flatten(-2).all(-1) & (value.diagonal(0, -2, -1) > 0).all(-1)


class _PositiveDefinite(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return value.isclose(value.mT, atol=1e-6).flatten(-2).all(-1) & (cholesky_ex(value).info == 0)


class _CorrCholesky(_LowerCholesky):
    def check(self, value: Tensor) -> Tensor:
        slack = 10 * finfo(value.dtype).eps * value.shape[-1]
        return super().check(value) & ((value.detach().norm(dim=-1) - 1).abs() <= slack).all(-1)


@dataclass(eq=False)
class multinomial(Constraint):
    upper_bound: int
    is_discrete, event_dim = True, 1

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & (value.sum(-1) <= self.upper_bound)


class cat(Constraint):
    def __init__(self, cseq: Any, dim: int = 0, lengths: Any = None) -> None:
        self.cseq, self.dim, self.lengths = list(cseq), dim, list(lengths or [1] * len(cseq))
        self.is_discrete, self.event_dim = any(x.is_discrete for x in cseq), max(x.event_dim for x in cseq)

    def check(self, value: Tensor) -> Tensor:
        parts = zip(self.cseq, value.split(self.lengths, self.dim), strict=True)
        return shapes.cat([x.check(part) for x, part in parts], self.dim)


class stack(Constraint):
    def __init__(self, cseq: Any, dim: int = 0) -> None:
        self.cseq, self.dim, rank = list(cseq), dim, max(x.event_dim for x in cseq)
        self.is_discrete, self.event_dim = any(x.is_discrete for x in cseq), rank + (dim + rank < 0)

    def check(self, value: Tensor) -> Tensor:
        return shapes.stack(
            [x.check(part) for x, part in zip(self.cseq, value.unbind(self.dim), strict=True)], self.dim
        )


def dependent_property(fn: Any = None, **description: Any) -> Any:
    """A support that depends on the parameters."""
    return property if fn is None else property(fn)


real, corr_cholesky = _Real(), _CorrCholesky()
real_vector = independent(real, 1)
positive = greater_than(0.0)
nonnegative = greater_than_eq(0.0)
unit_interval = interval(0.0, 1.0)
boolean = integer_interval(0, 1)
nonnegative_integer = integer_interval(0, math.inf)
positive_integer = integer_interval(1, math.inf)
simplex, one_hot, lower_cholesky, positive_definite = _Simplex(), _OneHot(), _LowerCholesky(), _PositiveDefinite()
