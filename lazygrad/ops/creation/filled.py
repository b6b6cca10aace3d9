"""Tensors with one value everywhere. `empty` is `zeros`, which costs nothing until it is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from lazygrad.core.aliasing.views import alias, strided_view
from lazygrad.core.arguments import check_fits, integers
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.core.layout.geometry import Geometry, dense
from lazygrad.core.layout.strides import laid_out
from lazygrad.core.unknown_layouts import unknown_batch_strides
from lazygrad.graph import build
from lazygrad.graph.dtypes import DType, Number
from lazygrad.graph.value import Value
from lazygrad.ops.creation.host import inferred_dtype, plain_number
from lazygrad.ops.creation.options import Options, Target, like, shape_of, target

__all__ = [
    "empty", "empty_like", "empty_permuted", "empty_strided", "full", "full_like", "ones", "ones_like", "zeros",
    "zeros_like", "_FilledMethods",
]  # fmt: skip


@composite
def _full(fill: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    return build.full(shape, fill, dtype)


@composite
def _constant(*, fill: int, shape: tuple[int, ...], dtype: DType) -> Value:
    return build.full(shape, fill, dtype)


def _of_constant(shape: tuple[int, ...], fill: int, to: Target) -> Tensor:
    return to.finish(_constant(fill=fill, shape=tuple(shape), dtype=to.dtype, device=to.device))


def _of_number(shape: tuple[int, ...], fill: Any, to: Target) -> Tensor:
    fill = plain_number(fill)
    check_fits("full", fill, to.dtype)
    return to.finish(_full(fill, shape=tuple(shape), dtype=to.dtype, device=to.device))


def full(size: Sequence[int], fill_value: Number, **options: Unpack[Options]) -> Tensor:
    fill = plain_number(fill_value)
    return _of_number(shape_of("full", (size,)), fill, target("full", options, inferred_dtype(fill)))


def full_like(input: Tensor, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    return _of_number(input.shape, fill_value, like("full_like", input, options))


def new_full(self: Tensor, size: Sequence[int], fill_value: Number, **options: Unpack[Options]) -> Tensor:
    return _of_number(shape_of("new_full", (size,)), fill_value, like("new_full", self, options, keeps_order=False))


def zeros(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    return _of_constant(shape_of("zeros", sizes, size), 0, target("zeros", options))


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return _of_constant(input.shape, 0, like("zeros_like", input, options))


def new_zeros(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    return _of_constant(shape_of("new_zeros", sizes, size), 0, like("new_zeros", self, options, keeps_order=False))


def ones(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    return _of_constant(shape_of("ones", sizes, size), 1, target("ones", options))


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return _of_constant(input.shape, 1, like("ones_like", input, options))


def new_ones(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    return _of_constant(shape_of("new_ones", sizes, size), 1, like("new_ones", self, options, keeps_order=False))


def _strided_zeros(name: str, size: Sequence[int], stride: Sequence[int], to: Target) -> Tensor:
    part = Geometry(shape_of(name, (size,)), integers(stride))
    if len(part.strides) != len(part.shape) or min(part.strides, default=0) < 0:
        raise RuntimeError(f"{name}: stride {part.strides} must have a number from 0 up for each size of {part.shape}")
    storage = _constant(fill=0, shape=part.shape if part.is_dense else (part.reach,), dtype=to.dtype, device=to.device)
    return to.finish(laid_out(storage, part.strides) if part.is_dense else alias(strided_view(storage, part, 0)))


def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Unpack[Options]) -> Tensor:
    return _strided_zeros("empty_strided", size, stride, target("empty_strided", options))


@unknown_batch_strides
def new_empty_strided(self: Tensor, size: Sequence[int], stride: Sequence[int], **options: Unpack[Options]) -> Tensor:
    return _strided_zeros(
        "new_empty_strided", size, stride, like("new_empty_strided", self, options, keeps_order=False)
    )


def empty_permuted(size: Sequence[int], physical_layout: Sequence[int], **options: Unpack[Options]) -> Tensor:
    """`physical_layout` lists the dimensions from the outermost in memory to the innermost."""
    shape, order = shape_of("empty_permuted", (size,)), integers(physical_layout)
    if sorted(order) != [*range(len(shape))]:
        raise RuntimeError(f"empty_permuted: {order} is not an order of the dimensions of {shape}")
    return _strided_zeros("empty_permuted", shape, dense(shape, order), target("empty_permuted", options))


empty, empty_like, new_empty = zeros, zeros_like, new_zeros


class _FilledMethods:
    new_empty = new_empty
    new_empty_strided = new_empty_strided
    new_full = new_full
    new_ones = new_ones
    new_zeros = new_zeros
