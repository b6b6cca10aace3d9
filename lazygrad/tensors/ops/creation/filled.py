"""Tensors with one value everywhere. `empty` is `zeros`, which costs nothing until it is stored."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

from lazygrad.graph import build
from lazygrad.graph.dtypes import DType, Number
from lazygrad.graph.value import Value
from lazygrad.tensors.composite import composite
from lazygrad.tensors.ops.arguments import check_fits
from lazygrad.tensors.ops.creation.host import inferred_dtype, plain_number
from lazygrad.tensors.ops.creation.options import Options, Target, like, shape_of, target

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor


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
    return _of_number(shape_of("new_full", (size,)), fill_value, like("new_full", self, options))


def zeros(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    return _of_constant(shape_of("zeros", sizes, size), 0, target("zeros", options))


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return _of_constant(input.shape, 0, like("zeros_like", input, options))


def new_zeros(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    return _of_constant(shape_of("new_zeros", sizes, size), 0, like("new_zeros", self, options))


def ones(*sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    return _of_constant(shape_of("ones", sizes, size), 1, target("ones", options))


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return _of_constant(input.shape, 1, like("ones_like", input, options))


def new_ones(self: Tensor, *sizes: Any, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    return _of_constant(shape_of("new_ones", sizes, size), 1, like("new_ones", self, options))


empty, empty_like, new_empty = zeros, zeros_like, new_zeros
