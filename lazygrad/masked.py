"""Reductions and normalizations of the elements of a dense tensor that a mask selects."""

from __future__ import annotations

import math
from typing import Any

from lazygrad.core.arguments import axes
from lazygrad.graph import dtypes
from lazygrad.ops.reductions.norms import vector_norm
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "amax", "amin", "argmax", "argmin", "cumprod", "cumsum", "log_softmax", "logaddexp", "logsumexp", "mean", "median",
    "norm", "normalize", "prod", "softmax", "softmin", "std", "sum", "var",
]  # fmt: skip


def _filled(x: Tensor, mask: Tensor | None, neutral: Any) -> Tensor:
    return x if mask is None else x.where(mask.bool().expand(x.shape), x.new_full((), neutral))


def _count(x: Tensor, dim: Any, keepdim: bool, mask: Tensor | None) -> Tensor:
    return sum(x.new_ones(x.shape, dtype=dtypes.int64), dim, keepdim=keepdim, mask=mask)


def sum(input: Tensor, dim: Any = None, *, keepdim: bool = False, dtype: Any = None, mask: Any = None) -> Tensor:
    return _filled(input, mask, 0).sum(axes(dim, input.ndim), keepdim, dtype=dtype)


def prod(input: Tensor, dim: Any = None, *, keepdim: bool = False, dtype: Any = None, mask: Any = None) -> Tensor:
    result = _filled(input, mask, 1).to(dtype or (input.dtype if input.dtype.is_inexact else dtypes.int64))
    for at in reversed(axes(dim, input.ndim)):
        result = result.prod(at, keepdim)
    return result.clone() if result is input and isinstance(dim, int) else result


def _extreme(name: str, neutral: str) -> Any:
    def reduce(input: Tensor, dim: Any = None, *, keepdim: bool = False, dtype: Any = None, mask: Any = None) -> Tensor:
        over = dim if name.startswith("arg") else axes(dim, input.ndim)
        x = _filled(input, mask, getattr(input.dtype, neutral))
        return getattr(x, name)(over, keepdim).to(dtype or input.dtype)

    reduce.__name__ = reduce.__qualname__ = name
    return reduce


amax, argmax, logsumexp = (_extreme(name, "lowest") for name in ("amax", "argmax", "logsumexp"))
amin, argmin = (_extreme(name, "highest") for name in ("amin", "argmin"))


def cumsum(input: Tensor, dim: int, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return _filled(input, mask, 0).cumsum(dim, dtype=dtype or input.dtype)


def cumprod(input: Tensor, dim: int, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return _filled(input, mask, 1).cumprod(dim, dtype=dtype or input.dtype)


def mean(input: Tensor, dim: Any = None, *, keepdim: bool = False, dtype: Any = None, mask: Any = None) -> Tensor:
    if not (dtype or input.dtype).is_inexact:
        raise ValueError(f"masked.mean needs a floating-point or complex dtype, not {(dtype or input.dtype).name}")
    return sum(input, dim, keepdim=keepdim, dtype=dtype, mask=mask) / _count(input, dim, keepdim, mask)


def median(input: Tensor, dim: int = -1, *, keepdim: bool = False, dtype: Any = None, mask: Any = None) -> Tensor:
    if input.is_floating_point():
        return _filled(input, mask, math.nan).nanmedian(dim, keepdim).values
    if (result := median(input.float(), dim, keepdim=keepdim, mask=mask)).isnan().any():
        raise ValueError("masked.median: a row of integers has no element left")
    return result.to(dtype or input.dtype)


def logaddexp(
    input: Tensor, other: Tensor, *, dtype: Any = None, input_mask: Any = None, other_mask: Any = None
) -> Tensor:
    a, b = _filled(input, input_mask, input.dtype.lowest), _filled(other, other_mask, other.dtype.lowest)
    return a.logaddexp(b).to(dtype or input.dtype)


def norm(
    input: Tensor, ord: float = 2.0, dim: Any = None, *, keepdim: bool = False, dtype: Any = None, mask: Any = None
) -> Tensor:
    x = _filled(input, mask, math.inf if ord == -math.inf else 0)
    return vector_norm(x, ord, axes(dim, x.ndim), keepdim, dtype=dtype)


def normalize(
    input: Tensor, ord: float, dim: int, *, eps: float = 1e-12, dtype: Any = None, mask: Any = None
) -> Tensor:
    length = norm(input, ord, dim, keepdim=True, dtype=dtype, mask=mask)
    return _filled(input, mask, 0) / length.maximum(length.new_full((), eps))


def var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    if unbiased is not None and correction is not None:
        raise AssertionError("give only one of unbiased and correction")
    lost = correction if correction is not None else int(unbiased is None or unbiased)
    dtype = dtype or (input.dtype if input.dtype.is_inexact else dtypes.float32)
    deviations = input - sum(input, dim, keepdim=True, dtype=dtype, mask=mask) / _count(input, dim, True, mask)
    squares = sum(deviations * deviations.conj(), dim, keepdim=keepdim, mask=mask)
    return (squares / (_count(input, dim, keepdim, mask) - lost).clamp_min(0)).to(dtype)


def std(input: Tensor, dim: Any = None, unbiased: bool | None = None, **options: Any) -> Tensor:
    return var(input, dim, unbiased, **options).sqrt()


def softmax(input: Tensor, dim: int, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return _filled(input, mask, input.dtype.lowest).softmax(dim, dtype)


def log_softmax(input: Tensor, dim: int, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return _filled(input, mask, input.dtype.lowest).log_softmax(dim, dtype)


def softmin(input: Tensor, dim: int, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return softmax(-input, dim, dtype=dtype, mask=mask)
