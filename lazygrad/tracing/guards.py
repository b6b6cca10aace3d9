"""Guards: tests that the Python state which a trace read is still the same, so that its replay is right."""

from __future__ import annotations

import functools
import types
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sized
from itertools import chain, compress
from operator import call, getitem, is_, is_not
from typing import Any, NamedTuple

import numpy as np

from lazygrad.core.device import device
from lazygrad.core.tracer import Watched
from lazygrad.tracing.numbers import same_number

Reader = Callable[[], Any]
_ABSENT = object()


def same(a: Any, b: Any) -> bool:
    """Whether code that is given one in place of the other does the same."""
    kind = type(a)
    if a is b or kind is not type(b):
        return a is b
    if issubclass(kind, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if issubclass(kind, int | float | np.number):
        return same_number(a, b)
    if kind is complex:
        return same_number(a.real, b.real) and same_number(a.imag, b.imag)
    return kind in (str, bytes, range, device, types.MethodType) and a == b


def _holds_another(table: Any, key: str, kind: Any, known: Container[int], unexpected: frozenset[str]) -> bool:
    x = table[key]
    return type(x) is kind and id(x) not in known and unexpected.isdisjoint(x._instance_dict)


class _Watch(NamedTuple):
    owner: Watched
    before: dict[str, Any]  # its attributes


class Guards:
    """Each kind of guard is a few parallel lists, so that trying them all runs no loop in Python."""

    def __init__(self) -> None:
        self.switches: list[tuple[Any, str, bool]] = []  # owner, name and value of each flag that the function sets
        self.stepped: list[Watched] = []  # schedulers that each replay steps, so that the function must not read them
        self.watched: dict[int, _Watch | None] = {}  # None for an object that the function made
        self.whole: set[int] = set()  # the ids of those that have every attribute guarded
        self.tallies: set[tuple[int, str]] = set()  # a table and a key, for counts that the function never reads
        self.unexpected: frozenset[str] = frozenset()  # attributes that no tensor among the arguments may have
        self._sized: list[Sized] = []
        self._sizes: list[int] = []
        self._objects: list[Any] = []
        self._classes: list[type] = []  # of the objects
        self._namespaces: list[Any] = []
        self._last_names: list[Any] = []  # of the namespaces
        self._tables: list[Mapping[str, Any]] = []
        self._keys: list[str] = []
        self._items: list[Any] = []
        self._views: list[Iterable[Any]] = []  # of containers
        self._contents: list[Any] = []  # of all views, joined
        self._readers: list[Reader] = []
        self._readings: list[Any] = []
        self._expected: list[Any] = []  # the items, the contents and the readings
        self._names: dict[int, str] = {}  # of what is sized or read, for messages
        self._required: set[tuple[int, str]] = set()

    def __len__(self) -> int:
        return len(self._sizes) + len(self._items) + len(self._contents) + len(self._readings)

    def hold(self) -> bool:
        if [*map(len, self._sized)] != self._sizes or [*map(type, self._objects)] != self._classes:
            return False
        try:
            if [*map(next, map(reversed, self._namespaces))] != self._last_names:
                return False
            items, contents = map(getitem, self._tables, self._keys), chain.from_iterable(self._views)
            found, expected = [*items, *contents, *map(call, self._readers)], self._expected
        except (LookupError, ValueError, AttributeError, RuntimeError):  # deleted, or resized by another thread
            return False
        if all(map(is_, found, expected)):
            return True
        differ = [*map(is_not, found, expected)]
        return all(map(same, compress(found, differ), compress(expected, differ)))

    def require(self, reader: Reader, value: Any, name: str = "a setting") -> None:
        self._readers.append(reader)
        self._readings.append(value)
        self._names[id(reader)] = name

    def require_item(self, table: Mapping[str, Any], name: str) -> None:
        """Require that the item keeps its present value, or stays absent."""
        if name in table:
            self.require_value(table, name, table[name])
        else:
            self.require_absent(table, [name])

    def require_value(self, table: Mapping[str, Any], name: str, value: Any) -> None:
        if (id(table), name) not in self._required:
            self._required.add((id(table), name))
            self._tables.append(table)
            self._keys.append(name)
            self._items.append(value)

    def require_absent(self, table: Mapping[str, Any], names: Iterable[str]) -> None:
        if absent := frozenset(names):
            self.require(functools.partial(table.keys().isdisjoint, absent), True, "a name that was not set")

    def require_size(self, table: Sized, name: str) -> None:
        self._sized.append(table)
        self._sizes.append(len(table))
        self._names[id(table)] = name

    def require_class(self, x: Any) -> None:
        self._objects.append(x)
        self._classes.append(type(x))

    def require_names(self, table: Any, name: str) -> None:
        """Require that the table gains no key. One that replaces a deleted key keeps the size, but comes last."""
        self.require_size(table, name)
        if table:
            self._namespaces.append(table)
            self._last_names.append(next(reversed(table)))

    def require_contents(self, container: Collection[Any], name: str) -> list[Any]:
        """Require the same items in the same order. Returns them, and a mapping's keys too."""
        views: list[Any] = [container]
        if isinstance(container, dict):
            base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
            views = [base.keys(container), base.values(container)]
        elif isinstance(container, types.MappingProxyType):
            views = [container.keys(), container.values()]
        self.require_size(views[0], name)
        contents = [*chain.from_iterable(views)]
        if contents:
            self._views += views
            self._contents += contents
            self._names |= dict.fromkeys(map(id, views), name)
        return contents

    def watch(self, owner: Watched) -> bool:
        """Note the object's attributes at its first use. Returns whether it is older than the trace."""
        if id(owner) not in self.watched:
            self.watched[id(owner)] = _Watch(owner, dict(vars(owner))) if vars(owner) else None
        return self.watched[id(owner)] is not None

    def close(self) -> str | None:
        """End the trace. Returns a refusal if the function has itself changed the state that it read."""
        reasons = [f"it read a {type(x).__name__} that it steps" for x in self.stepped if id(x) in self.watched]
        for owner, before in filter(None, self.watched.values()):
            if (name := self._close_attributes(owner, before)) is not None:
                reasons.append(f"it changed {type(owner).__name__}.{name}")
        self._expected = self._items + self._contents + self._readings
        if not self.hold():
            reasons.append(f"it changed {self.first_changed()}")
        for owner, name, switch in self.switches:
            vars(owner)[name] = switch
        for table in self.watched, self._required:
            table.clear()
        return reasons[0] if reasons else None

    def loosen(self, unused: Container[int], used: Iterable[int]) -> None:
        """Let a variable whose tensor the function never used hold another tensor of the same class.

        Guards go by name, so code that reads `output.loss` also guards `self.loss`, which may change in every step.
        The new tensor must be no other guarded one, since the function may have compared their identities.
        """
        known = Counter([*map(id, self._expected), *used])
        for place in reversed(range(len(self._items))):
            if id(x := self._items[place]) in unused and known[id(x)] == 1:
                table, key = self._tables.pop(place), self._keys.pop(place)
                del self._items[place], known[id(x)]
                self.require(functools.partial(_holds_another, table, key, type(x), known, self.unexpected), True, key)
        self._expected = self._items + self._contents + self._readings

    def _close_attributes(self, owner: Watched, before: dict[str, Any]) -> str | None:
        """Guard a watched object. Returns the name of an attribute whose change no replay can repeat, if any."""
        after = vars(owner)
        for name in before | after:
            old, new = before.get(name, _ABSENT), after.get(name, _ABSENT)
            if (id(after), name) in self.tallies or owner._is_scratch(name, new):
                continue
            if type(old) is type(new) is bool and old is not new:
                self.switches.append((owner, name, new))
                after[name] = old  # until the guards have been tried
                self.require_item(after, name)
            elif not (same(old, new) or (old is _ABSENT and new is None)):
                return name
            elif id(owner) in self.whole:
                self.require_item(after, name)
        self.require_names(after, type(owner).__name__)
        return None

    def first_changed(self) -> str:
        """The name of what keeps the guards from holding."""
        for table, size in zip(self._sized, self._sizes, strict=True):
            if len(table) != size:
                return self._names[id(table)]
        for x, kind in zip(self._objects, self._classes, strict=True):
            if type(x) is not kind:
                return f"the class of a {kind.__name__}"
        for names, last in zip(self._namespaces, self._last_names, strict=True):
            if next(reversed(names)) != last:
                return self._names[id(names)]
        for table, key, value in zip(self._tables, self._keys, self._items, strict=True):
            if not same(table.get(key, _ABSENT), value):
                return key
        contents = iter(self._contents)
        for view in self._views:
            if not all(map(same, view, contents)):
                return self._names[id(view)]
        for reader, value in zip(self._readers, self._readings, strict=True):
            try:
                if same(reader(), value):
                    continue
            except (LookupError, ValueError, AttributeError):
                pass
            return self._names[id(reader)]
        return "Python's state"
