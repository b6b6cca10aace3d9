"""Reads at the places that an index tensor names along one dimension."""

from __future__ import annotations

from lazygrad.core import deferred_checks
from lazygrad.core.arguments import axis, check_tensors
from lazygrad.core.base import Tensor
from lazygrad.core.composite import allowing_writes, composite
from lazygrad.core.sharing.host import gathered
from lazygrad.graph import build, dtypes
from lazygrad.graph.value import Value, broadcast_shapes
from lazygrad.ops.indexing.advanced import wrapped
from lazygrad.ops.indexing.masks import flat
from lazygrad.ops.keywords import common_keywords

__all__ = ["gather", "index_select", "take", "take_along_dim", "_GatheringMethods"]


class OutOfBoundsError(IndexError, RuntimeError):
    """A bad index. It is of both classes, since PyTorch raises one or the other, by operation and by device."""


def with_indices_checked(
    result: Tensor, name: str, x: Tensor, dim: int | None, index: Tensor, wraps: bool = False
) -> Tensor:
    """`result`, with a deferred check that `index` lies within `dim` of `x`. None means the flattened tensor."""
    extent = x.shape[dim] if dim is not None and x.ndim else x.shape.numel()
    message = f"{name}: an index is out of bounds"
    doubt = deferred_checks.check_range(index, -extent if wraps else 0, extent, message, OutOfBoundsError)
    return deferred_checks.depend(result, doubt)


def check_index_dtype(index: Value) -> None:
    if index.dtype not in (dtypes.int32, dtypes.int64) and index.numel:
        raise RuntimeError(f"the index must be of int32 or int64, not {index.dtype.name}")


def at_least_vector(x: Value) -> Value:
    return x if x.ndim else flat(x)


def element_coordinates(x: Value, index: Value, dim: int) -> list[Value]:
    """The coordinates in `x` for `gather` and `scatter`, whose index has an entry for each element moved."""
    check_index_dtype(index)
    at = axis(dim, x.ndim)
    x, index = at_least_vector(x), at_least_vector(index)
    if not index.numel:
        return [index] * x.ndim
    if index.ndim != x.ndim or any(i != at and index.shape[i] > x.shape[i] for i in range(x.ndim)):
        raise RuntimeError(f"an index of shape {index.shape} does not fit in shape {x.shape} apart from dimension {at}")
    return build.along(index, at)


def slice_coordinates(x: Value, index: Value, dim: int) -> list[Value]:
    """The coordinates in `x` for `index_select` and the like, whose index has an entry for each slice moved."""
    if index.ndim > 1:
        raise IndexError(f"the index must be a vector, but got shape {index.shape}")
    check_index_dtype(index)
    at = axis(dim, x.ndim)
    shape = build.replaced(at_least_vector(x).shape, at, index.numel)
    line = build.reshape(index, build.replaced((1,) * len(shape), at, index.numel))
    return build.along(line.broadcast_to(shape), at)


@composite
def _gather(x: Value, index: Value, *, dim: int) -> Value:
    result = build.gather(at_least_vector(x), element_coordinates(x, index, dim))
    return result if index.ndim else build.reshape(result, ())


@common_keywords
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    if sparse_grad:
        raise NotImplementedError("gather: sparse_grad is not supported")
    result = _gather(input, index, dim=dim)
    return with_indices_checked(result, "gather", input, dim, index)


@composite
def _index_select(x: Value, index: Value, *, dim: int) -> Value:
    result = build.gather(at_least_vector(x), slice_coordinates(x, index, dim))
    return result if x.ndim else build.reshape(result, ())


def _is_batch_of_array(x: Tensor, index: Tensor) -> bool:
    check_tensors("index_select", x, index)
    return (
        x._storage.shared is not None and x.ndim > 0 and index.ndim == 1 and index.dtype in (dtypes.int32, dtypes.int64)
    )


@common_keywords
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    if _is_batch_of_array(input, index):
        given = with_indices_checked(index, "index_select", input, axis(dim, input.ndim), index)
        if (batch := gathered(input, [*[None] * axis(dim, input.ndim), given])) is not None:
            return batch
    result = _index_select(input, index, dim=dim)
    return with_indices_checked(result, "index_select", input, dim, index)


@composite
def _take(x: Value, index: Value) -> Value:
    check_index_dtype(index)
    return build.gather(flat(x), [wrapped(index, x.numel)])


@common_keywords
def take(input: Tensor, index: Tensor) -> Tensor:
    result = _take(input, index)
    return with_indices_checked(result, "take", input, None, index, wraps=True)


@allowing_writes
@composite
def _take_along_dim(x: Value, index: Value, *, dim: int | None) -> Value:
    check_index_dtype(index)
    if dim is None:
        return build.gather(flat(x), [flat(index)])
    if x.ndim != index.ndim:
        raise RuntimeError(f"shapes {x.shape} and {index.shape} must have the same number of dimensions")
    at = axis(dim, x.ndim)
    others = broadcast_shapes(build.replaced(x.shape, at, 1), build.replaced(index.shape, at, 1))
    x, index = (y.broadcast_to(build.replaced(others, at, y.shape[at])) for y in (x, index))
    return build.gather(x, build.along(wrapped(index, x.shape[at]), at))


@common_keywords
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    result = _take_along_dim(input, indices, dim=dim)
    return with_indices_checked(result, "take_along_dim", input, dim, indices, wraps=dim is not None)


class _GatheringMethods:
    gather = gather
    index_select = index_select
    take = take
    take_along_dim = take_along_dim
