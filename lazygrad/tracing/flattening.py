"""Splits nested arguments and results into tensors, numbers, and the containers and other objects around them."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lazygrad.core.base import TensorBase
from lazygrad.core.tracer import Watched
from lazygrad.tracing.numbers import TracedNumber
from lazygrad.trees import children

Rebuild = Callable[[Sequence[Any], Sequence[Any]], Any]  # a tree of one structure, from its tensors and its numbers
_FLOATS = (float, np.float32, np.float64, TracedNumber)
_INTEGERS = (int, np.int32, np.int64)
_NEVER_RECORDS = (TensorBase, Watched, tuple, list, Mapping)  # even if they are dataclasses


class Leaves:
    """The tensors and numbers of the trees given to `take`. A tensor that occurs twice is listed once."""

    __slots__ = ("tensors", "numbers", "_places")

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.numbers: list[Any] = []
        self._places: dict[int, int] = {}

    def take(self, tree: Any) -> Hashable:
        """Add the tree's leaves, and return a key for everything but their values. Each jitted call runs this."""
        key: list[Any] = []
        self._take_each((tree,), key)
        return tuple(key)

    def _take_each(self, trees: Iterable[Any], key: list[Any]) -> None:
        """The key is flat, so that it hashes quickly. The first item that a node adds to it says what follows."""
        tensors, places = self.tensors, self._places
        for tree in trees:
            kind: Any = type(tree)
            if kind is tuple or kind is list:
                key += kind, len(tree)
                self._take_each(tree, key)
            elif isinstance(tree, TensorBase):
                if (place := places.setdefault(id(tree), count := len(tensors))) == count:
                    tensors.append(tree)
                key += place, kind, tree._spec
            elif tree is None:
                key += None, kind, tree
            elif kind in _FLOATS or (kind in _INTEGERS and -(1 << 63) <= tree < 1 << 63):
                self.numbers.append(tree)
                key.append(tree.__class__)
            elif (items := tree if kind is dict else _copied_items(tree)) is not None:
                key += kind, tuple(items)
                if items:
                    key += map(type, items)  # since 1 equals 1.0
                    self._take_each(items.values(), key)
            elif kind.__hash__ is object.__hash__ or (
                kind.__hash__ and not (kind.__dictoffset__ and _is_programs(kind))
            ):
                key += None, kind, tree
            else:
                key += None, kind, _ByIdentity(tree)  # an equal object may have other attributes


class Flattened(Leaves):
    """One tree's leaves, and a function that builds a tree like it around other leaves. That holds no tensor."""

    def __init__(self, tree: Any) -> None:
        super().__init__()
        self.objects: list[Any] = []  # whatever is no tensor, number or container
        self.classes: list[type] = []  # of the tensors and containers
        self.rebuild = self._add(tree)

    def _add(self, tree: Any) -> Rebuild:
        if (items := _copied_items(tree)) is not None:
            self.classes.append(type(tree))
            make, parts = _constructor(type(tree), list(items)), list(map(self._add, items.values()))
            return lambda tensors, numbers: make([part(tensors, numbers) for part in parts])
        count = len(self.numbers)
        self.take(tree)
        if (place := self._places.get(id(tree))) is not None:
            self.classes.append(type(tree))
            return lambda tensors, numbers: tensors[place]
        if len(self.numbers) > count:
            return lambda tensors, numbers: numbers[count]
        self.objects.append(tree)
        return lambda tensors, numbers: tree


def _copied_items(tree: Any) -> Mapping[Any, Any] | None:
    """The items of a container that can be rebuilt from them alone, which a module or a subclass of dict cannot."""
    kind = type(tree)
    if kind in (tuple, list, dict, OrderedDict) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        return children(tree)
    if issubclass(kind, _NEVER_RECORDS) or not dataclasses.is_dataclass(kind):
        return None
    items = children(tree) or {}
    has_just_fields = items.keys() >= set(getattr(tree, "__dict__", ())) and all(hasattr(tree, x) for x in items)
    return items if has_just_fields and _is_programs(kind) else None


def _constructor(kind: type, keys: list[Any]) -> Callable[[list[Any]], Any]:
    def record(items: list[Any]) -> Any:
        result: Any = object.__new__(kind)
        for name, x in zip(keys, items, strict=True):
            object.__setattr__(result, name, x)
        return result

    if issubclass(kind, dict):
        return lambda items: kind(zip(keys, items, strict=True))
    return getattr(kind, "_make", kind) if issubclass(kind, tuple | list) else record


def _is_programs(kind: type) -> bool:
    return not kind.__module__.startswith("lazygrad.")


class _ByIdentity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value
