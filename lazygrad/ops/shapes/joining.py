"""Joins several tensors into one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from lazygrad.core.arguments import axis, check_tensors, integers
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.core.layout.geometry import row_major
from lazygrad.graph import build, dtypes
from lazygrad.graph.value import Value
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.shapes.broadcasting import meshgrid
from lazygrad.ops.shapes.joining_many import join_many
from lazygrad.ops.shapes.reshaping import atleast_1d, atleast_2d, atleast_3d, reshape

__all__ = [
    "cartesian_prod", "cat", "column_stack", "combinations", "concat", "concatenate", "dstack", "hstack", "row_stack",
    "stack", "unravel_index", "vstack",
]  # fmt: skip


def _promoted(parts: Sequence[Value | None]) -> list[Value]:
    tensors = [x for x in parts if x is not None and not x.weak]
    if len(tensors) < len(parts):
        raise TypeError("expected a sequence of tensors only")
    dtype = functools.reduce(dtypes.promote_types, (x.dtype for x in tensors))
    return [x.to(dtype) for x in tensors]


@composite
def _cat(*given: Value, dim: int) -> Value:
    if not given:
        raise ValueError("expected a non-empty list of tensors")
    parts = _promoted(given)
    if not all(x.ndim for x in parts):
        raise RuntimeError("a zero-dimensional tensor cannot be concatenated")
    # As in PyTorch, an empty vector joins a tensor of any shape.
    like = next((x.shape for x in parts if x.shape != (0,)), None)
    at, like = (0, (0,)) if like is None else (axis(dim, len(like)), like)
    parts = [build.reshape(x, build.replaced(like, at, 0)) if x.shape == (0,) else x for x in parts]
    for position, x in enumerate(parts):
        if x.ndim != len(like) or build.replaced(x.shape, at) != build.replaced(like, at):
            raise RuntimeError(f"shapes {like} and {x.shape} (tensor {position}) must match except in dimension {at}")
    return build.concat(parts, at)


@composite
def _stack(*given: Value, dim: int) -> Value:
    if not given:
        raise RuntimeError("expected a non-empty list of tensors")
    parts = _promoted(given)
    at = axis(dim, parts[0].ndim + 1)
    for position, x in enumerate(parts):
        if x.shape != parts[0].shape:
            raise RuntimeError(f"shapes {parts[0].shape} and {x.shape} (tensor {position}) must be equal")
    return build.concat([build.unsqueeze(x, at) for x in parts], at)


def _listed(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"expected a list or tuple of tensors, not {type(tensors).__name__}")
    return tensors


@common_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    many = join_many(_listed(tensors), dim, stacks=False)
    return _cat(*tensors, dim=dim) if many is None else many


@common_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    many = join_many(_listed(tensors), dim, stacks=True)
    return _stack(*tensors, dim=dim) if many is None else many


def _some(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    if not _listed(tensors):
        raise RuntimeError("expected a non-empty list of tensors")
    return tensors


@common_keywords
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    parts = atleast_1d(_some(tensors))
    return cat(parts, int(parts[0].ndim > 1))


@common_keywords
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(atleast_2d(_some(tensors)), 0)


@common_keywords
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    return cat(atleast_3d(_some(tensors)), 2)


@common_keywords
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([x if x.ndim > 1 else reshape(x, x.shape.numel(), 1) for x in _some(tensors)], 1)


def cartesian_prod(*tensors: Tensor) -> Tensor:
    check_tensors("cartesian_prod", *tensors)
    if any(x.ndim != 1 for x in _some(tensors)):
        raise RuntimeError(f"cartesian_prod: expected vectors, but got shapes {[tuple(x.shape) for x in tensors]}")
    return stack([x.flatten() for x in meshgrid(*tensors, indexing="ij")], 1) if tensors[1:] else tensors[0]


def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    if input.ndim != 1 or r < 0:
        raise RuntimeError(f"combinations: expected a vector and r >= 0, but got shape {tuple(input.shape)} and r={r}")
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    places = input.new_tensor(list(choose(range(len(input)), r)), dtype=dtypes.int64)
    return input[places.view(-1)].view(len(places), r) if r else input.new_empty(0)


def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    sizes = integers(shape)
    if indices.dtype.rank != 1:
        raise TypeError(f"unravel_index: the indices must be integers, not {indices.dtype.name}")
    if min(sizes, default=0) < 0:
        raise ValueError(f"unravel_index: the shape {sizes} has a negative size")
    steps, extents = (indices.new_tensor(x, dtype=dtypes.int64) for x in (row_major(sizes), sizes))
    return (indices.unsqueeze(-1) // steps % extents).unbind(-1)


concat, concatenate, row_stack = cat, cat, vstack
