"""Integrals, covariances and the sum that undoes a broadcast. Each is a few of the other operations."""

from __future__ import annotations

from typing import Any

from lazygrad.core.aliasing.views import as_complex, as_real
from lazygrad.core.arguments import axis, integers
from lazygrad.core.base import Tensor
from lazygrad.core.conversion import unchanged

__all__ = ["corrcoef", "cov", "cumulative_trapezoid", "trapezoid", "trapz", "_DerivedMethods"]


def _trapezoids(y: Tensor, x: Tensor | None, dx: float | None, dim: int) -> tuple[Tensor, int]:
    """The area over each interval, and the dimension that counts them."""
    if x is not None and dx is not None:
        raise TypeError("trapezoid takes x or dx, not both")
    y = y if y.dtype.is_inexact else y.long()  # the sum of two neighbours must not wrap
    along = axis(dim, y.ndim) - y.ndim
    count = max(y.shape[along] - 1, 0)
    heights = (y.narrow(along, 0, count) + y.narrow(along, y.shape[along] - count, count)) / 2
    if x is None:
        return heights * (1 if dx is None else dx), along
    if x.ndim == 1 and len(x) != y.shape[along]:
        raise RuntimeError(f"trapezoid: there must be one x for each of the {y.shape[along]} points, not {len(x)}")
    x = x.reshape(-1, *[1] * (-along - 1)) if x.ndim == 1 else x.reshape(*[1] * (y.ndim - x.ndim), *x.shape)
    return heights * x.diff(dim=along), along


def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    areas, along = _trapezoids(y, x, dx, dim)
    return areas.sum(along)


def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    areas, along = _trapezoids(y, x, dx, dim)
    return areas.cumsum(along)


def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariance matrix. Each row of `input` is a variable, and each column an observation."""
    if fweights is not None or aweights is not None:
        raise NotImplementedError("cov: `fweights` and `aweights` are not supported")
    if input.ndim > 2 or input.dtype.rank == 0:
        raise RuntimeError(f"cov: expected numbers in at most 2 dimensions, not {input.dtype.name}{list(input.shape)}")
    rows = input if input.ndim == 2 else input.reshape(1, -1)
    centred = rows - rows.sum(1, keepdim=True) / rows.shape[1]
    return (centred @ centred.T.conj() / float(max(rows.shape[1] - correction, 0))).squeeze()


def corrcoef(input: Tensor) -> Tensor:
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    deviation = covariance.diagonal().real.sqrt()
    ratio = covariance / deviation[:, None] / deviation
    return as_complex(as_real(ratio).clamp(-1, 1)) if ratio.dtype.is_complex else ratio.clamp(-1, 1)


def sum_to_size(self: Tensor, *size: Any) -> Tensor:
    shape = integers(*size)
    lead = self.ndim - len(shape)
    if lead < 0 or any(want not in (1, have) for want, have in zip(shape, self.shape[lead:], strict=True)):
        raise RuntimeError(f"sum_to_size: size {shape} is not expandable to size {tuple(self.shape)}")
    over = [d for d in range(self.ndim) if d < lead or shape[d - lead] != self.shape[d]]
    return self.sum(over, keepdim=True).reshape(shape) if over or not shape else unchanged(self)


trapz = trapezoid


class _DerivedMethods:
    corrcoef = corrcoef
    cov = cov
    sum_to_size = sum_to_size
