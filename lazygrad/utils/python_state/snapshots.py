"""Snapshots of variables, attributes and items, and the test of whether a new value would do what the old one did."""

from __future__ import annotations

import functools
import types
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import repeat
from operator import call, is_
from typing import Any, NamedTuple

from lazygrad.core.base import TensorBase
from lazygrad.core.sharing.saved_values import has_changed
from lazygrad.core.tracer import is_tracing
from lazygrad.engine.record.spec import Spec
from lazygrad.tracing.guards import same
from lazygrad.tracing.namespaces import table_of
from lazygrad.tracing.origins import is_native
from lazygrad.utils.python_state.syntax import Name

ABSENT, IGNORED = object(), object()


class OfSpec(NamedTuple):
    """Stands in a snapshot for a tensor of which only the shape, the dtype or the device counts."""

    spec: Spec


class Slot(NamedTuple):
    """A place that holds one value, which is `get(key, ABSENT)`."""

    get: Callable[[Any, Any], Any]
    key: Any
    owner: int  # the id of the table, cell or object, which `get` or `key` keeps alive
    name: Name


class Change(NamedTuple):
    owner: int
    name: Name
    container: Name | None  # the name under which the owner was found, if it is a container
    old: Any
    new: Any

    @property
    def place(self) -> tuple[int, Name]:
        return self.owner, self.name


def cell_contents(cell: types.CellType, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


class Snapshot:
    """The values that some places held. One that is replaced with `IGNORED` may change."""

    values: list[Any]
    is_whole = False  # whether the code may read places that it does not name
    kind: type | None = None  # the class of the object that has them

    def changes(self) -> list[Change]:
        raise NotImplementedError

    def names(self) -> Sequence[Name]:
        """That of each value."""
        raise NotImplementedError

    def is_empty(self) -> bool:
        """Whether no change can count."""
        return False

    def forget(self, names: Collection[Name]) -> None:
        """Let these places change, and let go of what they held."""
        self.values = [IGNORED if name in names else x for name, x in zip(self.names(), self.values, strict=True)]


class Slots(Snapshot):
    """The parallel sequences let a check run no loop in Python."""

    def __init__(self, slots: Sequence[Slot], getters: Sequence[Any], keys: Sequence[Any]) -> None:
        self._slots, self._getters, self._keys = slots, getters, keys
        self.values = [*map(call, getters, keys, repeat(ABSENT))]

    def names(self) -> Sequence[Name]:
        return [slot.name for slot in self._slots]

    def is_empty(self) -> bool:
        return all(map(is_, self.values, repeat(IGNORED)))

    def changes(self) -> list[Change]:
        now = [*map(call, self._getters, self._keys, repeat(ABSENT))]
        if all(map(is_, now, self.values)):
            return []
        pairs = zip(self._slots, self.values, now, strict=True)
        return [Change(slot.owner, slot.name, None, old, new) for slot, old, new in pairs if _differs(old, new)]


class Items(Snapshot):
    """The items of a dictionary, or the attributes of an object. If `wanted` is None, all of them."""

    def __init__(
        self, table: Mapping[Any, Any], wanted: Collection[Name] | None, container: Name | None, may_grow: bool = False
    ) -> None:
        base: Any = dict if isinstance(table, dict) else type(table)  # a subclass's methods are the program's code
        self._table, self._wanted, self._container, self._may_grow = table, wanted, container, may_grow
        self._get, self._present = base.get.__get__(table), base.keys(table)
        self._size, self.is_whole = len(self._present), wanted is None
        self.keys = [*self._present] if wanted is None else [*self._present & wanted]
        self.values = [*map(self._get, self.keys)]

    def names(self) -> Sequence[Name]:
        return self.keys

    def changes(self) -> list[Change]:
        now = [*map(self._get, self.keys, repeat(ABSENT))]
        if len(self._present) == self._size and all(map(is_, now, self.values)):
            return []
        found = [x for x in zip(self.keys, self.values, now, strict=True) if _differs(*x[1:])]
        if not self._may_grow:
            present = self._present if self._wanted is None else self._present & self._wanted
            found += [(key, ABSENT, self._get(key)) for key in present - {*self.keys}]
        return [Change(id(self._table), key, self._container, old, new) for key, old, new in found]


class Elements(Snapshot):
    """The elements of a list or a deque at these indices. If they are None, all of them and the length."""

    LENGTH = "its length"

    def __init__(self, items: Any, indices: Sequence[int] | None, container: Name, may_grow: bool = False) -> None:
        self._items, self._indices, self._container, self.may_grow = items, indices, container, may_grow
        self._base: Any = list if isinstance(items, list) else deque
        self.values = self._now()

    def _now(self) -> list[Any]:
        if self._indices is None:
            return [*self._base.__iter__(self._items)]
        count = self._base.__len__(self._items)
        return [self._base.__getitem__(self._items, i) if -count <= i < count else ABSENT for i in self._indices]

    def names(self) -> Sequence[Name]:
        return range(len(self.values)) if self._indices is None else self._indices

    def changes(self) -> list[Change]:
        now, count = self._now(), len(self.values)
        if len(now) < count or (len(now) > count and not self.may_grow):
            return [Change(id(self._items), self.LENGTH, self._container, ABSENT, len(now))]
        if all(map(is_, now, self.values)):
            return []
        pairs = zip(self.names(), self.values, now, strict=False)
        return [Change(id(self._items), i, self._container, old, new) for i, old, new in pairs if _differs(old, new)]


def _differs(old: Any, new: Any) -> bool:
    return old is not IGNORED and not same(old, new)


def is_dense(x: Any) -> bool:
    """Whether it is a tensor with a storage at hand. To ask a sharded model's weight for one would gather it."""
    return issubclass(type(x), TensorBase) and x._entries is None and "_storage" in x._instance_dict


def are_alike(old: Any, new: Any, assumed: set[tuple[int, int]]) -> bool:
    """Whether code does the same with either, as with a list and its copy. `assumed` has the pairs met so far."""
    if same(old, new) or (id(old), id(new)) in assumed:
        return True
    if type(old) is OfSpec:
        return is_dense(new) and new._spec is old.spec
    if is_dense(old) and is_dense(new):
        return old._spec is new._spec and not (is_tracing() or has_changed(old._value(), new._storage, new._chain))
    if type(old) is not type(new):
        return False
    if type(old) in (set, frozenset):
        return bool(old == new)
    assumed.add((id(old), id(new)))
    first, second = _parts(old), _parts(new)
    if first is None or second is None or len(first) != len(second):
        return False
    return all(map(are_alike, first, second, repeat(assumed)))


def _parts(x: Any) -> list[Any] | None:
    """All that an object holds. None if Python cannot see all of it."""
    kind = type(x)
    if issubclass(kind, list | tuple | deque):
        return [*x]
    if issubclass(kind, dict):
        return [*dict.keys(x), *dict.values(x)]
    if kind is types.FunctionType:
        return [x.__code__, x.__defaults__, x.__kwdefaults__, *[cell_contents(y, ABSENT) for y in x.__closure__ or ()]]
    if kind is functools.partial:
        return [x.func, x.args, x.keywords]
    if kind is types.SimpleNamespace or not any(is_native(y) or vars(y).get("__slots__") for y in kind.__mro__[:-1]):
        return None if issubclass(kind, TensorBase) else [table_of(x)]
    return None
