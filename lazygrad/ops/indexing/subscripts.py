"""`x[key]` and `x[key] = value`. Numbers and slices make one view, and tensors then index that view."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazygrad.core.aliasing.rows import write_row
from lazygrad.core.aliasing.views import view
from lazygrad.core.base import Tensor, TensorBase, mode
from lazygrad.core.physical import is_batched
from lazygrad.graph import build
from lazygrad.graph.value import Value
from lazygrad.ops.indexing import advanced
from lazygrad.ops.shapes.slicing import place

__all__ = ["_SubscriptsMethods"]

# A pattern describes a key item by item: `:` is _KEEP, an int _PICK, None _NEW, and another slice its (length, step).
_KEEP, _PICK, _NEW = "keep", "pick", "new"
_WHOLE = slice(None)
_ASSIGNABLE: Any = (TensorBase, int, float, complex, np.number, np.bool_)
_BASIC = {int, slice, type(None), type(...)}


@view
def _slice(x: Value, *starts: Value, pattern: tuple[Any, ...]) -> Value:
    shape: list[int] = []
    at, remaining = 0, iter(starts)
    for item in pattern:
        if item == _NEW:
            shape.append(1)
            continue
        if item != _KEEP:
            x = build.narrow(x, at, next(remaining), *((1, 1) if item == _PICK else item))
        if item != _PICK:
            shape.append(x.shape[at])
        at += 1
    return build.reshape(x, (*shape, *x.shape[at:]))


def _basic(x: Tensor, key: Sequence[Any]) -> Tensor:
    """The view for a key of ints, slices, None and Ellipsis."""
    shape = tuple(x._spec.shape)
    spare = len(shape) - len(key) + key.count(None) + key.count(...)
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {shape}")
    pattern: list[Any] = []
    starts, at = [], 0
    for item in key:
        if item is None:
            pattern.append(_NEW)
            continue
        if item is ...:
            pattern += [_KEEP] * spare if len(key) > 1 else ()  # the gradients of `x[...]` and `x[:]` share differently
            at, spare = at + spare, 0
            continue
        if type(item) is int:
            pattern.append(_PICK)
            starts.append(place(item, at, shape[at]))
        elif item.start is item.stop is item.step is None:
            pattern.append(_KEEP)
        else:
            span = range(shape[at])[item]
            if span.step < 0:
                raise ValueError(f"a slice's step must be greater than zero, but got {span.step}")
            pattern.append((len(span), span.step))
            starts.append(span.start)
        at += 1
    if len(pattern) == 1 < len(key) and pattern[0] in (_KEEP, (shape[0] if shape else 0, 1)):
        return _slice(x, pattern=())  # as for `x[...]`
    return _slice(x, *starts, pattern=tuple(pattern))


def _items(key: Any) -> tuple[Any, ...]:
    """A key as a tuple of items. As in PyTorch, a short list that holds more than numbers counts as a tuple."""
    if isinstance(key, tuple):
        return key
    nested = (TensorBase, np.ndarray, list, tuple, range, slice, type(None), type(...))
    if isinstance(key, list) and len(key) < 32 and any(isinstance(item, nested) for item in key):
        return tuple(key)
    return (key,)


def _plain(item: Any) -> Any:
    """Normalize an item to a basic one, a bool, a mask or an array of integers. A 0-dim integer is read as an int."""
    if type(item) in _BASIC or type(item) is bool:
        return item
    if isinstance(item, list | tuple | range) or (isinstance(item, np.ndarray) and not item.size):
        item = np.array(item)
        item = item if item.dtype.kind == "b" else item.astype(np.int64)
    if isinstance(item, TensorBase | np.ndarray | np.bool_):
        if advanced.is_mask(item):
            return item if item.ndim or isinstance(item, TensorBase) else bool(item)
        if item.ndim or (mode.levels and isinstance(item, TensorBase) and is_batched(item)):  # type: ignore[arg-type]
            return item
    try:
        return operator.index(item)
    except TypeError:
        kind = f"a tensor of {item.dtype.name}" if isinstance(item, TensorBase) else type(item).__name__
        raise IndexError(f"an index must be an integer, a slice, None, ..., or integers or bools, not {kind}") from None


def _width(item: Any) -> int:
    """How many dimensions an item indexes."""
    if item is None or item is ... or type(item) is bool:
        return 0
    return 1 if type(item) in _BASIC or not advanced.is_mask(item) else item.ndim


def _split(x: Tensor, key: Sequence[Any]) -> tuple[Tensor, list[Any]]:
    """The view for the basic part of a key, and the indices into that view. None skips a dimension."""
    items = list(map(_plain, key))
    spare = x.ndim - sum(map(_width, items))
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of shape {tuple(x.shape)}")
    basic: list[Any] = []
    indices: list[Any] = []
    for item in items:
        if item is ...:
            basic, indices, spare = basic + [_WHOLE] * spare, indices + [None] * spare, 0
        elif type(item) is bool:
            basic.append(None)
            indices.append(np.zeros(int(item), np.int64))
        elif type(item) in _BASIC:
            basic.append(item)
            indices += [] if type(item) is int else [None]
        elif not item.ndim and advanced.is_mask(item):
            basic.append(None)
            indices.append(item[None])
        else:
            basic += [_WHOLE] * _width(item)
            indices.append(item)
    while indices and indices[-1] is None:
        indices.pop()
    return x if indices and all(item is _WHOLE for item in basic) else _basic(x, basic), indices


def _parse(x: Tensor, key: Any) -> tuple[Tensor, Sequence[Any]]:
    if type(key) is int and (shape := x._spec.shape):  # the commonest key needs no walk
        extent, *_ = shape
        return _slice(x, key if 0 <= key < extent else place(key, 0, extent), pattern=(_PICK,)), ()
    if type(key) is TensorBase.tensor_type and key._spec.shape and x._spec.shape:  # nor does one mask or list of rows
        return x, (key,)
    if type(key) is not tuple:
        items = (key,) if type(key) in _BASIC else _items(key)
    else:  # PyTorch's gradient of `x[0:,]` is that of `x[0:, ...]`, and not of `x[0:]`
        items = (*key, ...) if len(key) == 1 and type(key[0]) is slice else key
    return (_basic(x, items), ()) if _BASIC.issuperset(map(type, items)) else _split(x, items)


def getitem(x: Tensor, key: Any) -> Tensor:
    part, indices = _parse(x, key)
    return advanced.index(part, indices) if indices else part


def setitem(x: Tensor, key: Any, value: Any) -> None:
    if type(key) is int and isinstance(value, TensorBase) and write_row(x, key, value):  # type: ignore[arg-type]
        return
    if not isinstance(value, _ASSIGNABLE):
        raise TypeError(f"only a tensor or a number can be assigned to a tensor's elements, not {type(value).__name__}")
    part, indices = _parse(x, key)
    if indices:
        advanced.assign_at(part, indices, value)
    elif not isinstance(value, TensorBase):
        part.fill_(value)
    elif not _same_view(part, value):  # `x[key] += y` has written already
        part.copy_(_without_leading_ones(value, part.ndim))


def _without_leading_ones(value: Any, ndim: int) -> Tensor:
    extra = value.ndim - ndim
    return value[(0,) * extra] if extra > 0 and all(extent == 1 for extent in value.shape[:extra]) else value


def _same_view(a: TensorBase, b: TensorBase) -> bool:
    return a._storage is b._storage and a._history_base is b._history_base and a._chain == b._chain


class _SubscriptsMethods:
    __getitem__ = getitem
    __setitem__ = setitem
