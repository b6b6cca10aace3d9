"""Diagonals and triangles of matrices."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING

from lazygrad.graph import build
from lazygrad.graph.value import Shape, Value, where
from lazygrad.tensors.composite import composite
from lazygrad.tensors.ops.keywords import common_keywords
from lazygrad.tensors.ops.shapes.permuting import distinct_axes
from lazygrad.tensors.ops.shapes.reshaping import ravel
from lazygrad.tensors.views import view

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor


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
