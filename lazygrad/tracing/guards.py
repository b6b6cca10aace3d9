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
from lazygrad.core.tracer import Watched, registries_of
from lazygrad.cpython import DictMemo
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


class _Registry(NamedTuple):
    key: str  # such as "_parameters"
    table: dict[str, Any]
    before: dict[str, Any]  # its items


class _Watch(NamedTuple):
    owner: Watched
    before: dict[str, Any]  # its attributes
    registries: list[_Registry]


class _Tests:
    """Some guards. Each kind is a few parallel lists, so that trying them all runs no loop in Python."""

    def __init__(self) -> None:
        self.sized: list[Sized] = []
        self.sizes: list[int] = []
        self.objects: list[Any] = []
        self.classes: list[type] = []  # of the objects
        self.owners: list[Any] = []
        self.dicts: list[Any] = []  # the `__dict__` of each owner
        self.namespaces: list[Any] = []
        self.last_names: list[Any] = []  # of the namespaces
        self.tables: list[Mapping[str, Any]] = []
        self.keys: list[str] = []
        self.items: list[Any] = []
        self.views: list[Iterable[Any]] = []  # of containers
        self.contents: list[Any] = []  # of all views, joined
        self.readers: list[Reader] = []
        self.readings: list[Any] = []
        self.expected: list[Any] = []  # the items, the contents and the readings

    def __len__(self) -> int:
        return len(self.sizes) + len(self.items) + len(self.contents) + len(self.readings)

    def close(self) -> None:
        self.expected = self.items + self.contents + self.readings

    def hold(self) -> bool:
        if [*map(len, self.sized)] != self.sizes or [*map(type, self.objects)] != self.classes:
            return False
        if not all(map(is_, map(vars, self.owners), self.dicts)):
            return False
        try:
            if [*map(next, map(reversed, self.namespaces))] != self.last_names:
                return False
            items, contents = map(getitem, self.tables, self.keys), chain.from_iterable(self.views)
            found, expected = [*items, *contents, *map(call, self.readers)], self.expected
        except (LookupError, ValueError, AttributeError, RuntimeError):  # deleted, or resized by another thread
            return False
        if all(map(is_, found, expected)):
            return True
        differ = [*map(is_not, found, expected)]
        return all(map(same, compress(found, differ), compress(expected, differ)))

    def first_changed(self, names: Mapping[int, str]) -> str | None:
        """The name of what keeps the tests from holding. `names` has those of what is sized or read, by id."""
        for table, size in zip(self.sized, self.sizes, strict=True):
            if len(table) != size:
                return names[id(table)]
        for x, kind in zip(self.objects, self.classes, strict=True):
            if type(x) is not kind:
                return f"the class of a {kind.__name__}"
        for x, table in zip(self.owners, self.dicts, strict=True):
            if vars(x) is not table:
                return f"the __dict__ of a {type(x).__name__}"
        for table, last in zip(self.namespaces, self.last_names, strict=True):
            if next(reversed(table)) != last:
                return names[id(table)]
        for table, key, value in zip(self.tables, self.keys, self.items, strict=True):
            if not same(table.get(key, _ABSENT), value):
                return key
        contents = iter(self.contents)
        for view in self.views:
            if not all(map(same, view, contents)):
                return names[id(view)]
        for reader, value in zip(self.readers, self.readings, strict=True):
            try:
                if same(reader(), value):
                    continue
            except (LookupError, ValueError, AttributeError):
                pass
            return names[id(reader)]
        return None


class Guards:
    """All the guards of one trace.

    Most of a model's are on the attributes of its modules and tensors, which seldom change. Such tables are *steady*:
    their guards are tried only after one of them has been written to.
    """

    def __init__(self) -> None:
        self.switches: list[tuple[Any, str, bool]] = []  # owner, name and value of each flag that the function sets
        self.stepped: list[Watched] = []  # schedulers that each replay steps, so that the function must not read them
        self.watched: dict[int, _Watch | None] = {}  # None for an object that the function made
        self.whole: set[int] = set()  # the ids of those that have every attribute guarded
        self.tallies: set[tuple[int, str]] = set()  # a table and a key, for counts that the function never reads
        self.unexpected: frozenset[str] = frozenset()  # attributes that no tensor among the arguments may have
        self._steady_tables: dict[int, dict[str, Any]] = {}  # by id
        self._steady, self._others = _Tests(), _Tests()
        self._memo = DictMemo(())  # of the steady tests
        self._names: dict[int, str] = {}  # of what is sized or read, for messages
        self._required: set[tuple[int, str]] = set()

    def __len__(self) -> int:
        return len(self._steady) + len(self._others)

    def hold(self) -> bool:
        return self._others.hold() and self._memo.passes(self._steady.hold)

    def first_changed(self) -> str:
        """The name of what keeps the guards from holding."""
        return self._steady.first_changed(self._names) or self._others.first_changed(self._names) or "Python's state"

    def note_steady(self, table: dict[str, Any]) -> None:
        if type(table) in (dict, OrderedDict):
            self._steady_tables[id(table)] = table

    def _tests_on(self, table: Any) -> _Tests:
        return self._steady if id(table) in self._steady_tables else self._others

    def require(self, reader: Reader, value: Any, name: str = "a setting", table: Any = None) -> None:
        """Require that the reader gives the value. It may come with a `table` if it reads nothing else."""
        tests = self._tests_on(table)
        tests.readers.append(reader)
        tests.readings.append(value)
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
            tests = self._tests_on(table)
            tests.tables.append(table)
            tests.keys.append(name)
            tests.items.append(value)

    def require_absent(self, table: Mapping[str, Any], names: Iterable[str]) -> None:
        if absent := frozenset(names):
            self.require(functools.partial(table.keys().isdisjoint, absent), True, "a name that was not set", table)

    def require_size(self, table: Sized, name: str) -> None:
        tests = self._tests_on(table)
        tests.sized.append(table)
        tests.sizes.append(len(table))
        self._names[id(table)] = name

    def require_class(self, x: Any) -> None:
        self._others.objects.append(x)
        self._others.classes.append(type(x))

    def require_dict(self, x: Any) -> None:
        """Require that the object keeps its `__dict__`, since the guards of its attributes are on that dict."""
        self._others.owners.append(x)
        self._others.dicts.append(vars(x))

    def require_names(self, table: Any, name: str) -> None:
        """Require that the table gains no key. One that replaces a deleted key keeps the size, but comes last."""
        self.require_size(table, name)
        if table:
            tests = self._tests_on(table)
            tests.namespaces.append(table)
            tests.last_names.append(next(reversed(table)))

    def require_contents(self, container: Collection[Any], name: str) -> list[Any]:
        """Require the same items in the same order. Returns them, and a mapping's keys too."""
        views: list[Any] = [container]
        if isinstance(container, dict):
            base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
            views = [base.keys(container), base.values(container)]
        elif isinstance(container, types.MappingProxyType):
            views = [container.keys(), container.values()]
        self.require_size(container if id(container) in self._steady_tables else views[0], name)
        contents = [*chain.from_iterable(views)]
        if contents:
            self._others.views += views
            self._others.contents += contents
            self._names |= dict.fromkeys(map(id, views), name)
        return contents

    def watch(self, owner: Watched) -> bool:
        """Note the object's attributes at its first use. Returns whether it is older than the trace."""
        if id(owner) not in self.watched:
            self.watched[id(owner)] = None
            if vars(owner):
                registries = [_Registry(key, table, dict(table)) for key, table in registries_of(owner).items()]
                self.watched[id(owner)] = _Watch(owner, dict(vars(owner)), registries)
                self.note_steady(vars(owner))
                self.require_dict(owner)
        return self.watched[id(owner)] is not None

    def close(self) -> str | None:
        """End the trace. Returns a refusal if the function has itself changed the state that it read."""
        reasons = [f"it read a {type(x).__name__} that it steps" for x in self.stepped if id(x) in self.watched]
        for owner, before, registries in filter(None, self.watched.values()):
            if (name := self._close_attributes(owner, before) or self._close_members(owner, registries)) is not None:
                reasons.append(f"it changed {type(owner).__name__}.{name}")
        self._close_tests()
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
        known = Counter([*map(id, self._steady.expected + self._others.expected), *used])
        for tests in self._steady, self._others:
            for place in reversed(range(len(tests.items))):
                if id(x := tests.items[place]) in unused and known[id(x)] == 1:
                    table, key = tests.tables.pop(place), tests.keys.pop(place)
                    del tests.items[place], known[id(x)]
                    reader = functools.partial(_holds_another, table, key, type(x), known, self.unexpected)
                    self.require(reader, True, key)
        self._close_tests()

    def _close_tests(self) -> None:
        self._steady.close()
        self._others.close()
        self._memo = DictMemo(self._steady_tables.values(), reads_order=False)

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

    def _close_members(self, owner: Watched, registries: list[_Registry]) -> str | None:
        """The same for a module's members. Those that were read have their guards already."""
        for _, table, before in registries:
            for name in (*before, *table):
                if before.get(name, _ABSENT) is not table.get(name, _ABSENT):
                    return name
            if id(owner) in self.whole:
                self.note_steady(table)
                self.require_names(table, type(owner).__name__)
                for name in table:
                    self.require_item(table, name)
        return None
