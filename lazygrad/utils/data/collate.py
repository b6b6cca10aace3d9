"""Turns samples into batches of tensors, keeping the structure of tuples, lists and dictionaries."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np

from lazygrad.core.base import wrap
from lazygrad.core.deferred_checks import read
from lazygrad.engine import recorder
from lazygrad.graph.dtypes import float64
from lazygrad.ops import creation, shapes
from lazygrad.tensors.tensor import Tensor

_FORMAT_RANK = 4  # from which samples may be channels-last, as a video's frames are, and their batch then is too


def _is_numeric(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind not in "OSU"


def _is_sequence(x: Any) -> bool:
    return isinstance(x, Sequence) and not isinstance(x, str | bytes)


def _rebuilt(model: Any, items: list[Any]) -> Any:
    """A container like the model with other items. As in PyTorch, a plain tuple becomes a list."""
    contents: Any = dict(zip(model, items, strict=True)) if isinstance(model, Mapping) else items
    if isinstance(model, tuple):
        return model._make(items) if hasattr(model, "_make") else items
    if type(model) in (dict, list):
        return contents
    try:
        if not isinstance(model, MutableMapping | MutableSequence):
            return type(model)(contents)
        result: Any = copy.copy(model)  # which keeps its attributes
        if isinstance(model, Mapping):
            result.update(contents)
        else:
            for place, item in enumerate(items):
                result[place] = item
    except TypeError:  # a `range`, for one, cannot hold tensors
        return contents
    return result


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    """Stack samples. Those in host memory are copied by the host, so that no kernel has an operand for each."""
    spec = tensors[0]._spec
    keeps_format = len(spec.shape) >= _FORMAT_RANK and not tensors[0].is_contiguous()
    if (
        spec.device != "cpu"
        or keeps_format
        or any(
            x._spec is not spec or x._wants_gradient or not (x._storage.shared or x._value().buffer) for x in tensors
        )
    ):
        return shapes.stack(list(tensors))
    return wrap(recorder.upload(np.stack([read(x) for x in tensors]), spec.dtype, "cpu"))


def _of_numbers(batch: Sequence[Any]) -> Tensor:
    """Stack arrays or numbers. Those of several types follow PyTorch's promotion, not NumPy's."""
    keeps_format = np.ndim(batch[0]) >= _FORMAT_RANK and not batch[0].flags.c_contiguous
    if not keeps_format and len({getattr(x, "dtype", type(x)) for x in batch}) == 1:
        return creation.tensor(np.array(batch))
    if isinstance(batch[0], np.ndarray):
        return shapes.stack([creation.tensor(x) for x in batch])
    return creation.tensor(list(batch), dtype=float64 if type(batch[0]) is float else None)


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack samples along a new first axis. Arrays and numbers become tensors on the default device."""
    first = batch[0]
    if isinstance(first, Tensor):
        return _stacked(batch)
    if _is_numeric(first) or isinstance(first, int | float | complex):
        if len(sizes := set(map(np.shape, batch))) > 1:
            raise RuntimeError(f"the samples of a batch must have one shape, but have {sorted(sizes)}")
        return _of_numbers(batch)
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Mapping):
        return _rebuilt(first, [default_collate([sample[key] for sample in batch]) for key in first])
    if not _is_sequence(first):
        raise TypeError(f"default_collate takes tensors, arrays, numbers, strings, dicts and lists, not {type(first)}")
    if len(lengths := set(map(len, batch))) > 1:
        raise RuntimeError(f"the samples of a batch must have one length, but have {sorted(lengths)}")
    return _rebuilt(first, [default_collate(field) for field in zip(*batch, strict=True)])


def default_convert(data: Any) -> Any:
    """One sample, with tensors in place of its arrays."""
    if isinstance(data, Mapping) or _is_sequence(data):
        return _rebuilt(data, list(map(default_convert, data.values() if isinstance(data, Mapping) else data)))
    return creation.as_tensor(np.asarray(data)) if _is_numeric(data) else data


def pin_batch(data: Any) -> Any:
    """The batch after `pin_memory` of each tensor in it, and of each other object that has such a method."""
    if hasattr(data, "pin_memory"):
        return data.pin_memory()
    if not (isinstance(data, Mapping) or _is_sequence(data)):
        return data
    rebuilt = _rebuilt(data, list(map(pin_batch, data.values() if isinstance(data, Mapping) else data)))
    return tuple(rebuilt) if type(data) is tuple else rebuilt
