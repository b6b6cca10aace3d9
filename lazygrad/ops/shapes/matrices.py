"""Diagonals and triangles of matrices."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Unpack

from lazygrad.core.aliasing.overlap import REPLACING
from lazygrad.core.aliasing.views import view
from lazygrad.core.arguments import distinct_axes
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build, dtypes
from lazygrad.graph.dtypes import Number
from lazygrad.graph.value import Shape, Value, result_type, where
from lazygrad.ops.creation import empty, ones
from lazygrad.ops.creation.options import Options, target
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.shapes.reshaping import ravel

__all__ = [
    "block_diag", "diag", "diag_embed", "diagflat", "diagonal", "tril", "tril_indices", "triu", "triu_indices",
    "_MatricesMethods",
]  # fmt: skip


def _matrix_last(dims: tuple[int, int], ndim: int) -> list[int]:
    """The order of axes that ends with the two dimensions."""
    pair = distinct_axes(dims, ndim)
    return [at for at in range(ndim) if at not in pair] + pair


def _offsets(shape: Shape) -> Value:
    """The diagonal on which each element of a matrix lies."""
    return build.positions(shape, len(shape) - 1) - build.positions(shape, len(shape) - 2)


@view
def _diagonal(x: Value, *, offset: int, dims: tuple[int, int]) -> Value:
    x = build.permute(x, _matrix_last(dims, x.ndim))
    top, left = min(max(-offset, 0), x.shape[-2]), min(max(offset, 0), x.shape[-1])
    length = min(x.shape[-2] - top, x.shape[-1] - left)
    top, left = (top, left) if length else (0, 0)
    return build.diagonal(build.narrow(build.narrow(x, x.ndim - 2, top, length), x.ndim - 1, left, length))


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return _diagonal(input, offset=operator.index(offset), dims=(dim1, dim2))


@composite
def _diag_embed(x: Value, *, offset: int, dims: tuple[int, int]) -> Value:
    if not x.ndim:
        raise IndexError("expected at least 1 dimension, but got a 0-dim tensor")
    row = build.unsqueeze(build.pad(x, [(max(offset, 0), max(-offset, 0))]), x.ndim - 1)
    square = where(_offsets((row.shape[-1],) * 2).eq(offset), row, False)
    return build.permute(square, build.inverse(_matrix_last(dims, square.ndim)))


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    return _diag_embed(input, offset=operator.index(offset), dims=(dim1, dim2))


@composite
def _diag(x: Value, *, offset: int) -> Value:
    if x.ndim not in (1, 2):
        raise RuntimeError(f"expected a vector or a matrix, but got shape {x.shape}")
    return (_diag_embed if x.ndim == 1 else _diagonal)(x, offset=offset, dims=(0, 1))


@common_keywords
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    return _diag(input, offset=operator.index(diagonal))


def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    return diag(ravel(input), offset)


def _matrix_offsets(x: Value) -> Value:
    if x.ndim < 2:
        raise RuntimeError(f"expected at least 2 dimensions, but got shape {x.shape}")
    return _offsets(x.shape[-2:])


@composite
def _tril(x: Value, diagonal: Value) -> Value:
    return where(_matrix_offsets(x) <= diagonal, x, False)


@composite
def _triu(x: Value, diagonal: Value) -> Value:
    return where(_matrix_offsets(x) >= diagonal, x, False)


@common_keywords
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    return _tril(input, operator.index(diagonal))


@common_keywords
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    return _triu(input, operator.index(diagonal))


def fill_diagonal_(self: Tensor, fill_value: Number, wrap: bool = False) -> Tensor:
    if wrap:
        raise NotImplementedError("fill_diagonal_: wrap=True is not supported")
    if self.ndim < 2 or (self.ndim > 2 and len(set(self.shape)) > 1):
        raise RuntimeError(f"fill_diagonal_: expected a matrix or equal dimensions, but got {tuple(self.shape)}")
    line = self
    while line.ndim > 1:
        line = diagonal(line)
    line.fill_(fill_value)
    return self


@composite
def _block_diag(*blocks: Value) -> Value:
    if any(x.ndim > 2 for x in blocks):
        raise RuntimeError(f"the blocks must have at most 2 dimensions, but have shapes {[x.shape for x in blocks]}")
    blocks = tuple(build.reshape(x, (1, 1, *x.shape)[-2:]) for x in blocks)
    rows, columns = ([0, *itertools.accumulate(x.shape[at] for x in blocks)] for at in (0, 1))
    result = build.full((rows.pop(), columns.pop()), 0, result_type(*blocks))
    for x, top, left in zip(blocks, rows, columns, strict=True):
        result = build.update(result, x, (top, left))
    return result


def block_diag(*tensors: Tensor) -> Tensor:
    return _block_diag(*tensors) if tensors else empty(1, 0)


def _indices(triangle: Callable[..., Tensor], shape: tuple[int, int], offset: int, options: Options) -> Tensor:
    to = target(f"{triangle.__name__}_indices", options, dtypes.int64)
    mask = triangle(ones(shape, dtype=dtypes.bool, device=to.device), offset)
    return to.finish(mask.nonzero().T.to(to.dtype).contiguous())


def tril_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    return _indices(tril, (row, col), offset, options)


def triu_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    return _indices(triu, (row, col), offset, options)


class _MatricesMethods:
    diagonal = diagonal
    diag_embed = diag_embed
    diag = diag
    diagflat = diagflat
    fill_diagonal_ = fill_diagonal_
    tril, tril_ = with_inplace(tril, REPLACING)
    triu, triu_ = with_inplace(triu, REPLACING)
