"""Indexing operations that are a few calls of the others."""

from __future__ import annotations

from lazygrad.core.arguments import axis
from lazygrad.core.base import Tensor
from lazygrad.core.unknown_layouts import unknown_batch_strides, unknown_gradient_sharing, unknown_gradient_strides
from lazygrad.graph import dtypes
from lazygrad.ops.creation import arange
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords

__all__ = ["index_reduce", "nonzero_static", "put", "_DerivedIndexingMethods"]


@unknown_gradient_sharing
@unknown_batch_strides
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if index.dtype is not dtypes.int64 or source.dtype is not input.dtype:
        raise RuntimeError(f"put: expected int64 indices and a source of {input.dtype.name}")
    if index.numel() != source.numel():
        raise IndexError(f"put: there are {index.numel()} indices for {source.numel()} elements")
    return input.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(input.shape)


@common_keywords
@unknown_gradient_strides
def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce not in ("prod", "mean", "amax", "amin"):
        raise RuntimeError(f"index_reduce: reduce must be 'prod', 'mean', 'amax' or 'amin', not {reduce!r}")
    at = axis(dim, input.ndim)
    wanted = [index.numel() if other == at else extent for other, extent in enumerate(input.shape or (1,))]
    if index.ndim > 1 or list(source.shape or (1,)) != wanted:
        raise RuntimeError(f"index_reduce: the source must have shape {wanted}, not {list(source.shape)}")
    places = index.long().reshape(index.numel(), *[1] * (len(wanted) - at - 1)).expand(wanted)
    result = input.reshape(input.shape or (1,)).scatter_reduce(
        at, places, source.reshape(wanted), reduce, include_self=include_self
    )
    return result.view(input.shape)


@common_keywords
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """As `nonzero`, cut or padded to `size` rows, so that it need not wait for their number."""
    if size < 0:
        raise RuntimeError(f"nonzero_static: size must not be negative, but is {size}")
    result = input.new_full((size, input.ndim), fill_value, dtype=dtypes.int64)
    if not (input.numel() and input.ndim and size):
        return result
    is_set = input.flatten() != 0
    row = (is_set.cumsum(0) - 1).clamp_max(size).where(is_set, size)  # an extra row takes the rest
    places = arange(len(row), device=input.device)
    offsets = row.new_full([size + 1], -1).scatter(0, row, places)[:size]
    rest = offsets
    for at in reversed(range(input.ndim)):
        result[:, at], rest = (rest % input.shape[at]).where(offsets >= 0, fill_value), rest // input.shape[at]
    return result


class _DerivedIndexingMethods:
    index_reduce, index_reduce_ = with_inplace(index_reduce)
    nonzero_static = nonzero_static
    put, put_ = with_inplace(put)
