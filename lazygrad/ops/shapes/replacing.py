"""Copies of a tensor in which a part, or the whole, is replaced."""

from __future__ import annotations

from collections.abc import Callable

from lazygrad.core.arguments import axis
from lazygrad.core.base import Tensor, mode
from lazygrad.core.layout.strides import geometry_of
from lazygrad.core.layout.unknown import is_unknown
from lazygrad.core.unknown_layouts import unknown_batch_strides, unknown_gradient_sharing

__all__ = ["diagonal_scatter", "fill", "select_scatter", "slice_scatter", "_ReplacingMethods"]


@unknown_gradient_sharing
@unknown_batch_strides
def _replaced(name: str, input: Tensor, src: Tensor, part_of: Callable[[Tensor], Tensor]) -> Tensor:
    layout = geometry_of(input)
    has_gaps = not (layout.is_dense or layout.may_overlap or mode.levels or is_unknown(input))  # PyTorch keeps them
    result = input.new_empty_strided(*layout).copy_(input) if has_gaps else input.clone()
    part = part_of(result)
    if part.shape != src.shape:
        raise RuntimeError(f"{name}: src has shape {tuple(src.shape)}, and its place has {tuple(part.shape)}")
    part.copy_(src)
    return result


def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    return _replaced("select_scatter", input, src, lambda x: x.select(dim, index))


def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    place = (*[slice(None)] * axis(dim, input.ndim), slice(start, end, step))
    return _replaced("slice_scatter", input, src, lambda x: x[place])


def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return _replaced("diagonal_scatter", input, src, lambda x: x.diagonal(offset, dim1, dim2))


@unknown_batch_strides
def fill(input: Tensor, value: Tensor | float) -> Tensor:
    return input.clone().fill_(value)


class _ReplacingMethods:
    diagonal_scatter = diagonal_scatter
    select_scatter = select_scatter
    slice_scatter = slice_scatter
