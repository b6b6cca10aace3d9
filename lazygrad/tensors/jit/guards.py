"""The Python state that a trace went by. Its replay is right for as long as that state stays the same."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Callable, Container, Iterable, Iterator
from operator import getitem
from typing import Any, NamedTuple

from lazygrad.tensors.base import TensorBase
from lazygrad.tensors.jit.numbers import same_number
from lazygrad.tensors.jit.spies import Watched

MAX_DEPTH = 4  # of the search for the variables that lead from a function to its tensors
MAX_ITEMS = 1024  # of a container that it looks into

Reader = Callable[[], Any]
Route = tuple[tuple[Reader, Any], ...]  # how to read each variable on the way, and what it holds


class _Attributes(NamedTuple):
    owner: Watched
    before: dict[str, Any]


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (isinstance(a, int | float | str) and same_number(a, b))


def _attributes(owner: Watched) -> dict[str, Any]:
    """Private tables are left to `_tables`."""
    return {k: x for k, x in vars(owner).items() if not (k.startswith("_") and isinstance(x, dict | set))}


class Guards:
    def __init__(self) -> None:
        self.switches: list[tuple[Any, str, bool]] = []  # that the function sets, such as a module's mode
        self._sizes: list[tuple[Any, int]] = []  # of dicts and lists
        self._items: list[tuple[Any, Any, Any]] = []  # a dict or a list, a key, and the item
        self._required: set[tuple[int, str]] = set()
        self._readings: list[tuple[Reader, Any]] = []
        self.moved: list[Watched] = []  # objects that each replay changes, so that the function must not read them
        self.watched: dict[int, _Attributes | None] = {}  # None for an object that the function made

    def hold(self) -> bool:
        try:
            for table, size in self._sizes:
                if len(table) != size:
                    return False
            for table, key, value in self._items:
                if table[key] is not value and not _same(table[key], value):
                    return False
            for reader, value in self._readings:
                if reader() is not value and not _same(reader(), value):
                    return False
        except (LookupError, ValueError):  # a variable has been deleted
            return False
        return True

    def require(self, reader: Reader, value: Any) -> None:
        self._readings.append((reader, value))

    def require_item(self, table: dict[str, Any], name: str) -> None:
        if name not in table:
            self.require(functools.partial(table.get, name), None)
        elif (id(table), name) not in self._required:
            self._required.add((id(table), name))
            self._items.append((table, name, table[name]))

    def watch(self, owner: Watched) -> bool:
        """Whether the object is older than the trace."""
        if id(owner) not in self.watched:
            self.watched[id(owner)] = _Attributes(owner, _attributes(owner)) if vars(owner) else None
            for table in owner._tables() if vars(owner) else ():
                self._sizes.append((table, len(table)))
                if isinstance(table, dict | list):
                    self._items += [(table, key, table[key]) for key in _keys(table)]
        return self.watched[id(owner)] is not None

    def close(self) -> str | None:
        """End the trace. If the function has itself changed the state that it went by, say so."""
        reasons = [f"it read a {type(x).__name__} that it steps" for x in self.moved if id(x) in self.watched]
        for owner, before in filter(None, self.watched.values()):
            if (name := self._close_attributes(owner, before)) is not None:
                reasons.append(f"it changed {type(owner).__name__}.{name}")
        self.watched.clear()
        if not self.hold():
            reasons.append("it changed a variable, a setting or a state that it had read")
        for owner, name, switch in self.switches:
            vars(owner)[name] = switch
        return reasons[0] if reasons else None

    def _close_attributes(self, owner: Watched, before: dict[str, Any]) -> str | None:
        """The name of an attribute whose change no replay can repeat."""
        after = _attributes(owner)
        for name in before | after:
            old, new = before.get(name), after.get(name)
            if type(old) is type(new) is bool and old is not new:
                self.switches.append((owner, name, new))
                vars(owner)[name] = old  # until the guards have been tried
            elif not _same(old, new):
                if owner._counts_steps or not (isinstance(old, int | float) and isinstance(new, int | float)):
                    return name
                continue
            self.require_item(vars(owner), name)
        self._sizes.append((vars(owner), len(vars(owner))))
        return None

    def require_routes(self, routes: list[Route], used: Container[int]) -> None:
        """Guard the variables that lead to what was used, so that binding one to something else is noticed."""
        steps = {id(step): step for route in routes if id(route[-1][1]) in used for step in route}
        for reader, value in steps.values():
            self.require(reader, value)


def routes_from(start: Any, route: Route = (), seen: set[int] | None = None) -> Iterator[Route]:
    """The ways to tensors and watched objects through closures, globals, containers and plain objects."""
    seen = set() if seen is None else seen
    if isinstance(start, TensorBase | Watched):
        if route:
            yield route
    elif len(route) < MAX_DEPTH and id(start) not in seen:
        seen.add(id(start))
        for reader in _variables(start):
            try:
                value = reader()
            except ValueError:  # a closure's variable that is not bound yet
                continue
            yield from routes_from(value, (*route, (reader, value)), seen)


def _variables(x: Any) -> list[Reader]:
    partial = functools.partial
    if isinstance(x, types.FunctionType):
        cells: list[Reader] = [partial(getattr, cell, "cell_contents") for cell in x.__closure__ or ()]
        is_ours = x.__globals__.get("__name__", "").startswith("lazygrad.")
        names = () if is_ours else _globals_read(x.__code__) & x.__globals__.keys()
        return cells + [partial(getitem, x.__globals__, name) for name in names]
    if isinstance(x, types.MethodType):
        return [partial(getattr, x, name) for name in ("__self__", "__func__")]
    if isinstance(x, partial):
        return [partial(getattr, x, name) for name in ("func", "args", "keywords")]
    if isinstance(x, type | types.ModuleType):
        return []
    table = x if isinstance(x, dict | list | tuple) else getattr(x, "__dict__", ())
    return [partial(getitem, table, key) for key in _keys(table)] if len(table) <= MAX_ITEMS else []


def _keys(table: Any) -> Iterable[Any]:
    return table if isinstance(table, dict) else range(len(table))


@functools.lru_cache(maxsize=1024)
def _globals_read(code: types.CodeType) -> frozenset[str]:
    names = frozenset(x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    return names.union(*(_globals_read(x) for x in code.co_consts if isinstance(x, types.CodeType)))
