"""Views that put the dimensions in another order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.aliasing.views import view
from lazygrad.core.arguments import axis, distinct_axes, integers
from lazygrad.core.base import Tensor
from lazygrad.graph import build
from lazygrad.graph.value import Value
from lazygrad.ops.shapes.in_place import inplace_view

__all__ = [
    "adjoint", "moveaxis", "movedim", "permute", "swapaxes", "swapdims", "t", "transpose",
    "_PermutingMethods",
]  # fmt: skip


@view
def _permute(x: Value, *, dims: tuple[int, ...]) -> Value:
    if len(dims) != x.ndim:
        raise RuntimeError(f"dims {dims} are not an order of the {x.ndim} dimensions of shape {x.shape}")
    return build.permute(x, distinct_axes(dims, x.ndim))


def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    return _permute(input, dims=integers(*order) if dims is None else integers(dims))


@view
def _transpose(x: Value, *, dim0: int, dim1: int) -> Value:
    first, second = axis(dim0, x.ndim), axis(dim1, x.ndim)
    return build.permute(x, [{first: second, second: first}.get(at, at) for at in range(x.ndim)])


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    return _transpose(input, dim0=dim0, dim1=dim1)


def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    return _transpose(input, dim0=axis0, dim1=axis1)


@view
def _reverse_dims(x: Value) -> Value:
    return build.permute(x, range(x.ndim)[::-1])


def reverse_dims(input: Tensor) -> Tensor:
    return _reverse_dims(input)


def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise RuntimeError(f"t: expected at most 2 dimensions, but got shape {tuple(input.shape)}")
    return _reverse_dims(input)


def adjoint(input: Tensor) -> Tensor:
    return _matrix_transpose(input).conj()


def _hermitian(input: Tensor) -> Tensor:
    return t(input).conj()


def _matrix_transpose(input: Tensor) -> Tensor:
    if input.ndim == 1:
        raise RuntimeError(f"mT: expected a matrix or a batch of matrices, but got shape {tuple(input.shape)}")
    return transpose(input, -2, -1) if input.ndim else _reverse_dims(input)


@view
def _movedim(x: Value, *, source: tuple[int, ...], destination: tuple[int, ...]) -> Value:
    if len(source) != len(destination):
        raise RuntimeError(f"source {source} and destination {destination} differ in length")
    moved = dict(zip(distinct_axes(destination, x.ndim), distinct_axes(source, x.ndim), strict=True))
    rest = (at for at in range(x.ndim) if at not in moved.values())
    return build.permute(x, [moved[at] if at in moved else next(rest) for at in range(x.ndim)])


def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    return _movedim(input, source=integers(source), destination=integers(destination))


def to_dense(input: Tensor) -> Tensor:
    """A dense tensor itself, and a sparse one with its zeros filled in."""
    return input


moveaxis, swapdims = movedim, transpose


class _PermutingMethods:
    permute = permute
    transpose, transpose_ = swapdims, swapdims_ = transpose, inplace_view(transpose)
    swapaxes, swapaxes_ = swapaxes, inplace_view(swapaxes)
    t, t_ = t, inplace_view(t)
    adjoint = adjoint
    movedim = moveaxis = movedim
    T, H = property(reverse_dims), property(_hermitian)
    mT, mH = property(_matrix_transpose), property(adjoint)
    to_dense = to_dense
