"""Takes nested arguments and results apart into tensors, numbers and a hashable form, and puts them together again."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazygrad.core.base import TensorBase
from lazygrad.core.device import device
from lazygrad.core.tracer import Watched
from lazygrad.graph.dtypes import DType
from lazygrad.tracing.numbers import TracedNumber

Form = tuple[Any, ...]  # starts with one of these kinds
TENSOR, NUMBER, FIXED, SEQUENCE, MAPPING, RECORD = range(6)
_FLOATS = (float, np.float32, np.float64)
_INTEGERS = (int, np.int32, np.int64)


class Leaves:
    """The tensors and numbers of the trees that it has taken apart. A tensor that occurs twice is listed once."""

    __slots__ = ("tensors", "numbers", "_places")

    def __init__(self) -> None:
        self.tensors: list[Any] = []
        self.numbers: list[Any] = []
        self._places: dict[int, int] = {}

    def take(self, tree: Any) -> Form:
        kind: Any = type(tree)
        if isinstance(tree, TensorBase):
            place = self._places.setdefault(id(tree), len(self.tensors))
            if place == len(self.tensors):
                self.tensors.append(tree)
            return TENSOR, place, kind, tree._spec
        if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_make")):
            return SEQUENCE, kind, *map(self.take, tree)
        if kind in _FLOATS or kind is TracedNumber or (kind in _INTEGERS and -(1 << 63) <= tree < 1 << 63):
            self.numbers.append(tree)
            return NUMBER, len(self.numbers) - 1, tree.__class__
        if kind is dict or kind is OrderedDict:
            return MAPPING, kind, tuple(tree), *map(self.take, tree.values())
        if dataclasses.is_dataclass(kind) and not _stays_whole(tree):
            names = tuple(field.name for field in dataclasses.fields(tree))
            if set(names).issuperset(getattr(tree, "__dict__", ())):
                return RECORD, kind, names, *(self.take(getattr(tree, name)) for name in names)
        if kind.__hash__ is object.__hash__ or (kind.__hash__ and not (kind.__dictoffset__ and _is_programs(kind))):
            return FIXED, kind, tree
        return FIXED, kind, _ByIdentity(tree)  # an equal object may have other attributes


def _is_programs(kind: type) -> bool:
    return not kind.__module__.startswith("lazygrad.")


def _stays_whole(record: Any) -> bool:
    """A copy of the fields would not do for a module, a dataclass that is a dict too, or one of lazygrad's own."""
    return isinstance(record, Watched | dict) or not _is_programs(type(record))


def is_constant(x: Any) -> bool:
    """Whether it is one of lazygrad's constants: a device, a dtype, or the like of a memory format."""
    return isinstance(x, device | DType) or type(x).__module__ == "lazygrad.core.layout.layouts"


class _ByIdentity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def build(form: Form, tensors: Sequence[Any], numbers: Sequence[Any]) -> Any:
    kind = form[0]
    if kind == TENSOR:
        return tensors[form[1]]
    if kind == SEQUENCE:
        items = [build(part, tensors, numbers) for part in form[2:]]
        return form[1](items) if form[1] in (tuple, list) else form[1]._make(items)
    if kind == NUMBER:
        return numbers[form[1]]
    if kind == FIXED:
        return form[2].value if type(form[2]) is _ByIdentity else form[2]
    members = zip(form[2], [build(part, tensors, numbers) for part in form[3:]], strict=True)
    if kind == MAPPING:
        return form[1](members)
    record = object.__new__(form[1])
    for name, member in members:
        object.__setattr__(record, name, member)
    return record


def classes(form: Form) -> list[type]:
    """Those of the tensors and containers."""
    if form[0] in (TENSOR, NUMBER, FIXED):
        return [form[2]] if form[0] == TENSOR else []
    return [form[1], *(kind for part in form[2 if form[0] == SEQUENCE else 3 :] for kind in classes(part))]


def fixed_parts(form: Form) -> list[Any]:
    """The objects that were not taken apart."""
    if form[0] == FIXED:
        return [build(form, (), ())]
    parts = () if form[0] in (TENSOR, NUMBER) else form[2:] if form[0] == SEQUENCE else form[3:]
    return [x for part in parts for x in fixed_parts(part)]
