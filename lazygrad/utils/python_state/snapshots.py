"""Snapshots of variables, attributes and items."""

from __future__ import annotations

import types
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Sequence
from itertools import repeat
from operator import call, is_
from typing import Any, NamedTuple, TypeAlias
from weakref import ref

from lazygrad.core.base import TensorBase
from lazygrad.engine.record.spec import Spec
from lazygrad.nn import Module
from lazygrad.nn.modules.tables import attributes_of
from lazygrad.tracing.guards import same
from lazygrad.tracing.namespaces import table_of
from lazygrad.utils.python_state.syntax import Name

ATOMS = frozenset({bool, int, float, complex, str, bytes, types.NoneType, object})  # `object` is for the markers
ABSENT, IGNORED, STALE = object(), object(), object()  # no value; one that may change; one that differs from all

Place: TypeAlias = tuple[int, Name]  # the id of a table, a cell or an object, and a name in it
Names: TypeAlias = set[Name] | frozenset[Name]
Reading: TypeAlias = tuple[Sequence[Name], list[Any]]  # keys, and a value for each


class OfSpec(NamedTuple):
    """Stands in a snapshot for a tensor of which only the shape, the dtype or the device counts."""

    spec: Spec


class Identity(NamedTuple):
    """Stands for an object that a snapshot must not keep alive."""

    address: int
    reference: ref[Any] | None  # where it can have one, since another object may get the address


class Slot(NamedTuple):
    """A place that holds one value, which is `get(key, ABSENT)`."""

    get: Callable[[Any, Any], Any]
    key: Any
    owner: int  # the id of the table, cell or object, which `get` or `key` keeps alive
    name: Name


class Snapshot:
    """The values that the places of one owner held. `container` is the name under which a container was found."""

    _is_ordered = False  # whether a key that has moved counts as changed

    def __init__(self, owner: Any, container: Name | None) -> None:
        self._owner, self._container = owner, container
        self.keys, self.values = self._read()

    def _read(self) -> Reading:
        raise NotImplementedError

    def place(self, key: Name) -> Place:
        return id(self._owner), key

    def label(self, key: Name) -> str:
        return f"{self.place(key)[1]}" if self._container is None else f"{self._container}[{key!r}]"

    def changes(self) -> dict[Name, Any]:
        """The new values, by key. If there are none, it runs no loop in Python."""
        keys, values = self._read()
        is_same = len(values) == len(self.values) and all(map(is_, values, self.values))
        if is_same and (keys is self.keys or type(keys) is range or all(map(is_, keys, self.keys))):
            return {}
        old = dict(zip(self.keys, self.values, strict=True))
        new = dict.fromkeys(old, ABSENT) | dict(zip(keys, values, strict=True))
        changed = {key: x for key, x in new.items() if (y := old.get(key, ABSENT)) is not x and differs(y, x)}
        if self._is_ordered:
            before, after = ([key for key in order if key not in changed] for order in (old, keys))
            changed |= {key: new[key] for key, other in zip(before, after, strict=False) if key != other}
        return changed

    def forget(self, keys: Collection[Name]) -> None:
        """Let go of what these places held. They count as changed from now on."""
        kept = dict(zip(self.keys, self.values, strict=True)) | dict.fromkeys(keys, STALE)
        self.keys, self.values = [*kept], [*kept.values()]


class Slots(Snapshot):
    """Its owner is the `columns_of` some slots."""

    def _read(self) -> Reading:
        places, getters, keys = self._owner
        return places, [*map(call, getters, keys, repeat(ABSENT))]

    def place(self, key: Name) -> Place:
        return key


class Items(Snapshot):
    """The items of a dictionary. If `wanted` is None, all of them."""

    def __init__(self, owner: Any, wanted: Names | None, container: Name | None = None) -> None:
        self._wanted, self._is_ordered = wanted, wanted is None
        super().__init__(owner, container)

    def _read(self) -> Reading:
        table = self._owner
        base: Any = dict if isinstance(table, dict) else type(table)  # a subclass's methods are the program's code
        base = OrderedDict if isinstance(table, OrderedDict) else base  # which keeps an order of its own
        keys = [*(base.keys(table) if self._wanted is None else self._wanted.intersection(base.keys(table)))]
        return keys, [*map(base.get, repeat(table), keys)]


class Attributes(Items):
    """The attributes of an object. A module's members are among them."""

    def _read(self) -> Reading:
        table = attributes_of(x) if issubclass(type(x := self._owner), Module) else table_of(x) or {}
        keys = [*(table if self._wanted is None else self._wanted.intersection(table))]
        return keys, [*map(table.get, keys)]


class Elements(Snapshot):
    """The elements of a list or a deque at these indices. If they are None, all of them."""

    def __init__(self, items: Any, indices: Sequence[int] | None, container: Name) -> None:
        self._indices = indices
        super().__init__(items, container)

    def _read(self) -> Reading:
        items: Any = self._owner
        base: Any = list if isinstance(items, list) else deque
        count = base.__len__(items)
        if self._indices is None:
            return range(count), [*base.__iter__(items)]
        return self._indices, [base.__getitem__(items, i) if -count <= i < count else ABSENT for i in self._indices]


def columns_of(slots: Sequence[Slot]) -> tuple[list[Any], ...]:
    return [(x.owner, x.name) for x in slots], [x.get for x in slots], [x.key for x in slots]


def cell_contents(cell: types.CellType, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


def weakly(x: Any) -> Any:
    """What to keep of a value, to recognize it later without keeping any object in it alive."""
    kind = type(x)
    if kind is tuple:
        return tuple(map(weakly, x))
    return x if kind in ATOMS else Identity(id(x), ref(x) if kind.__weakrefoffset__ else None)


def differs(old: Any, new: Any) -> bool:
    kind = type(old)
    if kind is OfSpec:
        return not issubclass(type(new), TensorBase) or (is_dense(new) and new._spec is not old.spec)
    if kind is Identity:
        return id(new) != old.address or (old.reference is not None and old.reference() is not new)
    if (kind is tuple or kind is list) and kind is type(new) and old is not new:
        return len(old) != len(new) or any(map(differs, old, new))
    return old is not IGNORED and not same(old, new)


def is_dense(x: Any) -> bool:
    """Whether it is a tensor with a storage at hand. To ask a sharded model's weight for one would gather it."""
    return issubclass(type(x), TensorBase) and x._entries is None and "_storage" in x._instance_dict
