"""Reads and writes at integer tensors and masks, as in `x[rows, :, columns]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lazygrad.core import deferred_checks
from lazygrad.core.aliasing.overlap import COMBINING, REPLACING, WriteEffect
from lazygrad.core.aliasing.writes import inplace
from lazygrad.core.arguments import check_fill
from lazygrad.core.autocast import promoting
from lazygrad.core.base import Tensor, TensorBase, mode, wrap
from lazygrad.core.composite import composite
from lazygrad.core.layout.geometry import row_major
from lazygrad.core.layout.strides import lay_out, strides
from lazygrad.core.sharing.host import gathered, over_array, scatter
from lazygrad.core.tracer import is_tracing
from lazygrad.engine import recorder
from lazygrad.graph import build, dtypes
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Shape, Value, broadcast_shapes, placeholder, where
from lazygrad.ops.indexing.masks import check_same_dtype, true_indices
from lazygrad.ops.shapes.slicing import place

__all__ = ["index_put", "_AdvancedMethods"]


def is_mask(index: Any) -> bool:
    return index.dtype.name in ("bool", "uint8")


def wrapped(index: Value, extent: int) -> Value:
    """The indices as int64, with negative ones counted from the end."""
    index = index.to(dtypes.int64)
    return where(index < 0, index + extent, index)


def _coordinates(x: Value, indices: Sequence[Value | None]) -> tuple[list[Value], Shape]:
    """A coordinate for each axis of `x`, and the shape that they select.

    As in NumPy, the indices' broadcast shape replaces the indexed axes if those are adjacent, and else comes first.
    """
    given = {at: index for at, index in enumerate(indices) if index is not None}
    try:
        common = broadcast_shapes(*(index.shape for index in given.values()))
    except RuntimeError as error:
        raise IndexError(f"shape mismatch among the indices: {error}") from None
    rest = [at for at in range(x.ndim) if at not in given]
    before = min(given) if max(given) - min(given) < len(given) else 0
    shape = (*(x.shape[at] for at in rest[:before]), *common, *(x.shape[at] for at in rest[before:]))
    result = {at: build.positions(shape, i if i < before else i + len(common)) for i, at in enumerate(rest)}
    for at, index in given.items():
        if x.shape[at] == 0 and 0 not in common:
            raise IndexError(f"every index is out of bounds for dimension {at} with size 0")
        result[at] = build.reshape(wrapped(index, x.shape[at]), index.shape + (1,) * (len(rest) - before))
    return [result[at] for at in range(x.ndim)], shape


@composite
def _index(x: Value, *indices: Value | None) -> Value:
    return build.gather(x, _coordinates(x, indices)[0])


def _source(x: Value, values: Value, shape: Shape) -> Value:
    if values.ndim:
        check_same_dtype(x, values)
    values, extra = values.to(x.dtype), values.ndim - len(shape)
    if extra > 0 and all(extent == 1 for extent in values.shape[:extra]):
        values = build.reshape(values, values.shape[extra:])
    return values.broadcast_to(shape)


@composite
def _index_put(x: Value, values: Value, *indices: Value | None, accumulate: bool) -> Value:
    coordinates, shape = _coordinates(x, indices)
    return build.scatter(x, coordinates, _source(x, values, shape), Op.ADD if accumulate else None)


@composite
def _values_to_put(values: Value, *indices: Value | None, shape: Shape, dtype: dtypes.DType) -> Value:
    x = placeholder(shape, dtype)
    return _source(x, values, _coordinates(x, indices)[1])


@composite
def _fill_masked(x: Value, value: Value, mask: Value, *, first: int) -> Value:
    mask = build.reshape(mask, mask.shape + (1,) * (x.ndim - first - mask.ndim))
    return where(mask, _source(x, value, ()), x)


def _beside(x: Tensor, index: Any) -> Tensor:
    """An array or a tensor, as a tensor on the device of `x`."""
    device = x._spec.device
    if isinstance(index, np.ndarray):
        # PyTorch's gradient reads such an array itself, so a write to it before then must not go unnoticed.
        is_saved = x._wants_gradient and mode.grad and device == "cpu" and index.dtype == np.int64
        if (
            is_saved
            and not (mode.levels or is_tracing())
            and (y := over_array(index, dtypes.int64, device)) is not None
        ):
            return y
        return wrap(recorder.upload(index, dtypes.bool if is_mask(index) else dtypes.int64, device))
    return index if index._spec.device == device else index.to(device)


def _mask(x: Tensor, mask: Any, first: int) -> Tensor:
    if not mask.ndim and x.ndim:
        raise NotImplementedError("index_put: a 0-dim mask among the indices is not supported; use x[mask] = value")
    if mask.shape != x.shape[first : first + mask.ndim]:
        raise IndexError(f"a mask of shape {tuple(mask.shape)} does not match shape {tuple(x.shape)} at index {first}")
    return _beside(x, mask)


def _checked(x: Tensor, index: Any, at: int) -> Tensor:
    if at >= x.ndim:
        raise IndexError(f"too many indices for a tensor of shape {tuple(x.shape)}")
    if "int" not in index.dtype.name:
        raise IndexError(f"tensors used as indices must hold integers or bools, not {index.dtype.name}")
    extent, result = x.shape[at], _beside(x, index)
    if isinstance(index, TensorBase):
        message = f"an index is out of bounds for dimension {at}"
        return deferred_checks.depend(result, deferred_checks.check_range(result, -extent, extent, message))
    if index.size:
        for extreme in (index.min(), index.max()):
            place(int(extreme), at, extent)
    return result


def _integer_indices(x: Tensor, indices: Sequence[Any]) -> list[Tensor | None]:
    """One checked integer tensor, or None, for each of the first dimensions."""
    result: list[Tensor | None] = []
    for index in indices:
        if index is None:
            result.append(None)
        elif is_mask(index):
            result += true_indices(_mask(x, index, len(result)))
        else:
            result.append(_checked(x, index, len(result)))
    return result


def index(x: Tensor, indices: Sequence[Any]) -> Tensor:
    given = _integer_indices(x, indices)
    batch = None if (shared := x._storage.shared) is None else gathered(x, given)
    if batch is None:
        return _index(x, *given)
    tensors = [x, *(index for index in given if index is not None)]
    if any(strides(y) != row_major(y.shape) for y in tensors):  # which also tells those along an axis of one element
        lay_out(_index(shared.stand_in(x), *given)._value().traced_op, tensors, [batch])
    return batch


def index_put(input: Tensor, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Tensor:
    given = [at for at, index in enumerate(indices) if index is not None]
    if not given:
        raise RuntimeError("index_put: expected at least one index")
    check_fill("index_put", values, input)
    single = not isinstance(values, TensorBase) or values.shape.numel() == 1
    if single and not accumulate and len(given) == 1 and is_mask(indices[given[0]]):
        return _fill_masked(input, values, _mask(input, indices[given[0]], given[0]), first=given[0])
    return _index_put(input, values, *_integer_indices(input, indices), accumulate=bool(accumulate))


def _effect_of_put(indices: Sequence[Any], values: Any, accumulate: bool = False) -> WriteEffect:
    return COMBINING if accumulate else REPLACING


# Autocast promotes the operands of `index_put`, but not those of a write in place.
index_put_, _assign_at = inplace(index_put, _effect_of_put), inplace(index_put, _effect_of_put)
index_put = promoting(index_put)


def assign_at(x: Tensor, indices: Sequence[Any], values: Any) -> None:
    """`x[indices] = values`. Of an array that `x` shares, such as a replay buffer, it touches only those elements."""
    has_history = mode.grad and isinstance(values, TensorBase) and values._edge() is not None
    if x._storage.shared is not None and not has_history and not any(i is not None and is_mask(i) for i in indices):
        check_fill("index_put", values, x)
        indices = _integer_indices(x, indices)
        if scatter(x, indices, _values_to_put(values, *indices, shape=x.shape, dtype=x.dtype)):
            return
    _assign_at(x, indices, values)


class _AdvancedMethods:
    index_put, index_put_ = index_put, index_put_
