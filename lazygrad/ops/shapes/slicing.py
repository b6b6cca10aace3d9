"""Views of a part of a tensor. Where a part starts is an operand, so a moving slice is traced once."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from lazygrad.core.aliasing.views import can_defer_pieces, deferred_pieces, view
from lazygrad.core.arguments import axis, integers
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.graph import build, dtypes
from lazygrad.graph.value import Value
from lazygrad.ops.keywords import common_keywords

__all__ = [
    "chunk", "dsplit", "hsplit", "narrow", "select", "split", "split_with_sizes", "tensor_split", "unbind", "vsplit",
    "_SlicingMethods",
]  # fmt: skip

FEW_PIECES = 8  # more than this many are recorded only when they are used


def _locate(name: str, x: Tensor, dim: int, error: type[Exception] = RuntimeError) -> tuple[int, int]:
    """A dimension as a count from the front, and its extent."""
    if not x.ndim:
        raise error(f"{name}: expected at least 1 dimension, but got a 0-dim tensor")
    at = axis(dim, x.ndim)
    return at, x.shape[at]


@view
def _narrow(x: Value, start: Value, *, dim: int, length: int) -> Value:
    return build.narrow(x, dim, start, length)


@common_keywords
def narrow(input: Tensor, dim: int, start: int | Tensor, length: int) -> Tensor:
    at, extent = _locate("narrow", input, dim)
    if isinstance(start, TensorBase) and (start.ndim or start.dtype.rank != 1):
        raise RuntimeError(f"narrow: start must be a 0-dim integer tensor, not {start.dtype.name}{list(start.shape)}")
    first, length = operator.index(start), operator.index(length)
    if not -extent <= first <= extent:
        raise IndexError(f"narrow: start {first} is out of range for dimension {at} with size {extent}")
    first += extent if first < 0 else 0
    if not 0 <= length <= extent - first:
        raise RuntimeError(f"narrow: length {length} from start {first} does not fit in a dimension of size {extent}")
    return _narrow(input, first, dim=at, length=length)


@view
def _select(x: Value, index: Value, *, dim: int) -> Value:
    return build.reshape(build.narrow(x, dim, index, 1), build.replaced(x.shape, dim))


def place(index: int, dim: int, extent: int) -> int:
    """An index as a count from the front."""
    if not -extent <= index < extent:
        raise IndexError(f"index {index} is out of bounds for dimension {dim} with size {extent}")
    return index + extent if index < 0 else index


@common_keywords
def select(input: Tensor, dim: int, index: int) -> Tensor:
    at, extent = _locate("select", input, dim, IndexError)
    return _select(input, place(operator.index(index), at, extent), dim=at)


@common_keywords
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    at, extent = _locate("unbind", input, dim, IndexError)
    _check_count("unbind", extent)
    if extent > FEW_PIECES and can_defer_pieces(input):
        return deferred_pieces(input, [_select(input, 0, dim=at)] * extent, range(extent))
    return tuple([_select(input, index, dim=at) for index in range(extent)])


def _check_count(name: str, pieces: int) -> None:
    if pieces > 1 << 28:  # each takes about a kilobyte of the host's memory
        raise RuntimeError(f"{name}: {pieces:,} tensors are too many to hold")


def _pieces(x: Tensor, dim: int, lengths: Sequence[int]) -> tuple[Tensor, ...]:
    starts = itertools.accumulate(lengths, initial=0)
    if len(lengths) > FEW_PIECES and can_defer_pieces(x):
        models = {length: _narrow(x, 0, dim=dim, length=length) for length in set(lengths)}
        return deferred_pieces(x, [*map(models.__getitem__, lengths)], starts)
    return tuple([_narrow(x, start, dim=dim, length=length) for start, length in zip(starts, lengths, strict=False)])


def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    at, extent = _locate("split", input, dim)
    lengths = integers(split_sizes)
    if sum(lengths) != extent or min(lengths, default=0) < 0:
        raise RuntimeError(f"split: sizes {lengths} must not be negative, and must sum to {extent}")
    return _pieces(input, at, lengths)


def split(tensor: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    if isinstance(split_size_or_sections, list | tuple):
        return split_with_sizes(tensor, split_size_or_sections, dim)
    at, extent = _locate("split", tensor, dim)
    size = operator.index(split_size_or_sections)
    if size < 0 or (size == 0 and extent):
        raise RuntimeError(f"split: a dimension of size {extent} cannot be cut into pieces of size {size}")
    _check_count("split", extent // (size or 1))
    whole, rest = divmod(extent, size or 1)
    return _pieces(tensor, at, [size] * whole + [rest] * (rest > 0 or not whole))


@common_keywords
def split_method(self: Tensor, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """`split` as a method, whose second argument PyTorch names differently."""
    return split(self, split_size, dim)


@common_keywords
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    at, extent = _locate("chunk", input, dim)
    if chunks <= 0:
        raise RuntimeError(f"chunk: chunks must be greater than 0, but got {chunks}")
    return split(input, -(-extent // chunks) if extent else [0] * chunks, at)


def _cut_points(given: Any, extent: int) -> Sequence[int]:
    if isinstance(given, TensorBase):
        if given.dtype is not dtypes.int64 or given.ndim > 1:
            raise RuntimeError(f"tensor_split: expected an int64 scalar or vector, not {given.dtype} {given.shape}")
        given = given.tolist()  # type: ignore[attr-defined]
    if isinstance(given, list | tuple):
        return given
    if given <= 0:
        raise RuntimeError(f"tensor_split: the number of sections must be greater than 0, but got {given}")
    _check_count("tensor_split", given)
    size, longer = divmod(extent, operator.index(given))
    return [piece * size + min(piece, longer) for piece in range(1, given)]


@common_keywords
def tensor_split(
    input: Tensor, indices_or_sections: Any = None, dim: int = 0, *, sections: Any = None, indices: Any = None
) -> tuple[Tensor, ...]:
    at, extent = _locate("tensor_split", input, dim)
    given = sections if sections is not None else indices if indices is not None else indices_or_sections
    spans = (range(extent)[start:stop] for start, stop in itertools.pairwise([0, *_cut_points(given, extent), extent]))
    return tuple(_narrow(input, span.start, dim=at, length=len(span)) for span in spans)


def _even_split(name: str, x: Tensor, given: Any, dim: int) -> tuple[Tensor, ...]:
    if x.ndim <= dim or (isinstance(given, int) and (given == 0 or x.shape[dim] % given)):
        raise RuntimeError(f"{name}: dimension {dim} of shape {tuple(x.shape)} cannot be split by {given}")
    return tensor_split(x, given, dim)


def hsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    return _even_split("hsplit", input, indices_or_sections, int(input.ndim > 1))


def vsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    if input.ndim < 2:
        raise RuntimeError(f"vsplit: expected at least 2 dimensions, but got shape {tuple(input.shape)}")
    return _even_split("vsplit", input, indices_or_sections, 0)


def dsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    return _even_split("dsplit", input, indices_or_sections, 2)


@view
def _unfold(x: Value, *, dim: int, size: int, step: int) -> Value:
    at, line = axis(dim, x.ndim), x if x.ndim else build.unsqueeze(x, 0)
    if not 0 <= size <= line.shape[at] or step <= 0:
        raise RuntimeError(f"windows of size {size} and step {step} do not fit in dimension {at} of shape {x.shape}")
    return build.window(x, at, size, step) if x.ndim else build.narrow(line, 0, 0, size)


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    return _unfold(input, dim=dimension, size=operator.index(size), step=operator.index(step))


class _SlicingMethods:
    narrow = narrow
    select = select
    unbind = unbind
    split_with_sizes = split_with_sizes
    chunk = chunk
    tensor_split = tensor_split
    hsplit = hsplit
    vsplit = vsplit
    dsplit = dsplit
    unfold = unfold
    split = split_method
