"""Snapshots of variables, attributes and items."""

from __future__ import annotations

import types
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import repeat
from operator import call, is_
from typing import Any, NamedTuple, TypeAlias

from lazygrad.core.base import TensorBase
from lazygrad.engine.record.spec import Spec
from lazygrad.nn.modules.tables import attributes_of
from lazygrad.tracing.guards import same
from lazygrad.utils.python_state.syntax import Name

ABSENT, IGNORED = object(), object()
FILLED = object()  # stands for a value that the function has set, which may be replaced but not removed

Place: TypeAlias = tuple[int, Name]  # the id of a table, a cell or an object, and a name in it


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
    new: Any

    @property
    def place(self) -> Place:
        return self.owner, self.name

    @property
    def is_reset(self) -> bool:
        return self.new is None or self.new is ABSENT

    @property
    def label(self) -> str:
        if self.container is None or self.name is None:
            return f"{self.container or self.name}"
        return f"{self.container}[{self.name!r}]"


def cell_contents(cell: types.CellType, default: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return default


class Snapshot:
    """The values that some places held. One that is replaced with `IGNORED` may change."""

    values: list[Any]

    def changes(self) -> list[Change]:
        raise NotImplementedError

    def names(self) -> Sequence[Name]:
        """That of each value."""
        raise NotImplementedError

    def forget(self, changes: Sequence[Change]) -> None:
        """Let these places change again, and let go of what they held."""
        marks = {x.name: IGNORED if x.is_reset else FILLED for x in changes}
        self.values = [marks.get(name, x) for name, x in zip(self.names(), self.values, strict=True)]


class Slots(Snapshot):
    """The parallel sequences let a check run no loop in Python."""

    def __init__(self, slots: Sequence[Slot], getters: Sequence[Any], keys: Sequence[Any]) -> None:
        self._slots, self._getters, self._keys = slots, getters, keys
        self.values = [*map(call, getters, keys, repeat(ABSENT))]

    def names(self) -> Sequence[Name]:
        return [slot.name for slot in self._slots]

    def changes(self) -> list[Change]:
        now = [*map(call, self._getters, self._keys, repeat(ABSENT))]
        if all(map(is_, now, self.values)):
            return []
        pairs = zip(self._slots, self.values, now, strict=True)
        return [Change(slot.owner, slot.name, None, new) for slot, old, new in pairs if _differs(old, new)]


class Items(Snapshot):
    """The items of a dictionary, or the attributes of an object. If `wanted` is None, all of them."""

    def __init__(self, table: Mapping[Any, Any], wanted: Collection[Name] | None, container: Name | None) -> None:
        base: Any = dict if isinstance(table, dict) else type(table)  # a subclass's methods are the program's code
        self._table, self._wanted, self._container = table, wanted, container
        self._owner = id(table)
        self._get, self._present = base.get.__get__(table), base.keys(table)
        self._size = len(self._present)
        self.keys = [*self._present] if wanted is None else [*self._present & wanted]
        self.values = [*map(self._get, self.keys)]

    def names(self) -> Sequence[Name]:
        return self.keys

    def changes(self) -> list[Change]:
        now = [*map(self._get, self.keys, repeat(ABSENT))]
        if len(self._present) == self._size and all(map(is_, now, self.values)):
            return []
        found = [x for x in zip(self.keys, self.values, now, strict=True) if _differs(*x[1:])]
        present = self._present if self._wanted is None else self._present & self._wanted
        found += [(key, ABSENT, self._get(key)) for key in present - {*self.keys}]
        return [Change(self._owner, key, self._container, new) for key, _, new in found]

    def forget(self, changes: Sequence[Change]) -> None:
        added = {x.name for x in changes}.difference(self.keys)
        self.keys += added
        self.values += [ABSENT] * len(added)
        self._size = -1  # a key may come as another goes
        super().forget(changes)


class ModuleItems(Items):
    """The attributes of a module, with its members among them."""

    def __init__(self, module: Any, wanted: Collection[Name] | None) -> None:
        super().__init__(table := attributes_of(module), wanted, None)
        self._module, self._owner, self._merged = module, id(vars(module)), table
        table.clear()  # or it would keep alive what `forget` lets go of

    def changes(self) -> list[Change]:
        self._merged.update(attributes_of(self._module))
        found = super().changes()
        self._merged.clear()
        return found


class Elements(Snapshot):
    """The elements of a list or a deque at these indices. If they are None, all of them and the length."""

    def __init__(self, items: Any, indices: Sequence[int] | None, container: Name) -> None:
        self._items, self._indices, self._container = items, indices, container
        self._base: Any = list if isinstance(items, list) else deque
        self.values = self._now()

    def _now(self) -> list[Any]:
        if self._indices is None:
            return [*self._base.__iter__(self._items)]
        count = self._base.__len__(self._items)
        return [self._base.__getitem__(self._items, i) if -count <= i < count else ABSENT for i in self._indices]

    def changes(self) -> list[Change]:
        """A list is one place, since its elements move."""
        now = self._now()
        if len(now) == len(self.values) and (
            all(map(is_, now, self.values)) or not any(map(_differs, self.values, now))
        ):
            return []
        return [Change(id(self._items), None, self._container, self._items)]

    def forget(self, changes: Sequence[Change]) -> None:
        self._indices, self.values = (), []


def _differs(old: Any, new: Any) -> bool:
    if type(old) is OfSpec:
        return not issubclass(type(new), TensorBase) or (is_dense(new) and new._spec is not old.spec)
    if old is FILLED:
        return new is None or new is ABSENT
    return old is not IGNORED and not same(old, new)


def is_dense(x: Any) -> bool:
    """Whether it is a tensor with a storage at hand. To ask a sharded model's weight for one would gather it."""
    return issubclass(type(x), TensorBase) and x._entries is None and "_storage" in x._instance_dict
