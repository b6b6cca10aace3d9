"""Follows the names that code reads from a function and its arguments to objects, and takes snapshots of those."""

from __future__ import annotations

import array
import collections
import contextvars
import functools
import gc
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lazygrad.cache import BoundedCache
from lazygrad.core.base import TensorBase
from lazygrad.nn import Module
from lazygrad.tensors.attributes import OWN_STATE
from lazygrad.tracing.origins import Origin, origin_of
from lazygrad.utils.python_state import layers
from lazygrad.utils.python_state.layers import PLAIN_TENSORS, Settings, cached
from lazygrad.utils.python_state.scopes import ANYWHERE, FORWARD, Plan, Scope, is_installed, is_searched, slots_of_code
from lazygrad.utils.python_state.snapshots import (
    ABSENT,
    ATOMS,
    Attributes,
    Elements,
    Items,
    Slot,
    Slots,
    Snapshot,
    columns_of,
)
from lazygrad.utils.python_state.syntax import ESCAPES, GROWING, INDEXED, KEYED, REFLECTED, ItemOf, Name

MAX_SCOPES = 512

_scopes: BoundedCache[Hashable, Scope] = BoundedCache(MAX_SCOPES)
_lock = threading.RLock()


def unwrapped(function: Any, args: Sequence[Any] = ()) -> tuple[Any, Sequence[Any]]:
    """The Python function that a call starts, where that is plain to see, and its positional arguments."""
    kind = type(function)
    if kind is functools.partial:
        return unwrapped(function.func, (*function.args, *args))
    if kind is types.MethodType:
        return unwrapped(function.__func__, (function.__self__, *args))
    if not issubclass(kind, Module | type) and type(method := kind.__dict__.get("__call__")) is types.FunctionType:
        return method, (function, *args)
    return function, args


def search(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], outside: dict[int, Any], is_forward: bool = False
) -> Search:
    """The state that a call can read, less what the modules that it calls read. Those have searches of their own.

    `outside` collects the objects that are older than the checkpoint. An argument that is not among them is only looked
    through, since a snapshot would keep its activations alive. With `is_forward`, the call is of a module's `forward`.
    """
    first, given = unwrapped(function, args)
    key: Any
    if is_forward:
        key, first, given = type(function), vars(function).get("forward", type(function).forward), (function, *args)
    else:
        key = first.__code__ if type(first) is types.FunctionType else type(first)
        key = key, type(given[0]) if given else None
    names = first.__code__.co_varnames[: first.__code__.co_argcount] if type(first) is types.FunctionType else ()
    arguments = [(x, names[n] if n < len(names) else ANYWHERE) for n, x in enumerate(given) if n or not is_forward]
    arguments += [(x, name if name in names else ANYWHERE) for name, x in kwargs.items()]
    return _in_scope(key, (function, FORWARD if is_forward else ANYWHERE), arguments, outside)


def search_again(key: Hashable, x: Any, outside: dict[int, Any]) -> Search:
    """What the code of an earlier search can read of an object that a module returns to it."""
    return _in_scope(key, (x, ANYWHERE), [], outside)


def widen(scope: Scope, codes: set[int]) -> bool:
    """Add to a scope the functions that it has left out and that have run. Returns whether there were any."""
    with _lock:
        return scope.read_those_run(codes)


def _in_scope(key: Any, root: tuple[Any, Name], arguments: list[tuple[Any, Name]], outside: dict[int, Any]) -> Search:
    with _lock:
        scope = _scopes.get(key) or _scopes.put(key, Scope())
        while True:
            if (shared := scope.snapshot()) is None:
                scope = _scopes.put(key, Scope())
                continue
            found = Search(key, scope, outside)
            found.run(root, arguments, shared)
            if scope.is_settled:
                return found


class Search:
    def __init__(self, key: Hashable, scope: Scope, outside: dict[int, Any]) -> None:
        self.key, self.scope, self._outside = key, scope, outside
        self.returned: list[Any] = []  # the objects that a `forward` may hand to its caller
        self.snapshots: list[Snapshot] = []
        self.written: list[Snapshot] = []  # of the attributes that the code may set
        self._queue: list[tuple[Any, Name, Name, bool]] = []
        self._slots: list[Slot] = []
        self._seen: set[tuple[int, Name]] = set()
        self._strings: set[str] = set()
        self._registries: list[dict[Any, Any]] = []
        self._label: Name = "args"  # the nearest name in the source that leads to the object being searched
        self._is_new = False  # whether the checkpointed function may have made that object

    def run(self, root: tuple[Any, Name], arguments: Iterable[tuple[Any, Name]], shared: Slots) -> None:
        self.snapshots += [shared] if shared.values else []
        self._reach_all([root, *[(shared.values[n], name) for n, name in self.scope.data]])
        self._is_new = True
        self._reach_all(arguments)
        while self._queue:
            self._work_through_queue()
            self._is_new = False
            for table in self._registries:
                self._let_escape(self._selected(table))
        self.snapshots += [Slots(columns_of(self._slots), None)] if self._slots else []

    def _selected(self, registry: dict[Any, Any]) -> Iterable[Any]:
        """A package's table of functions, as for attention, leads only to those that the state or the code names."""
        return [x for key, x in registry.items() if key in self._strings or key in self.scope.uses]

    def _work_through_queue(self) -> None:
        for x, name, label, is_new in self._queue:  # which grows
            self._label, self._is_new = label, is_new and id(x) not in self._outside
            if not self._is_new:
                self._outside[id(x)] = x
                self.returned += [x] if name in self.scope.returned else []
            for rule in _rules_for(type(x)):
                rule(self, x, name)
        self._queue.clear()

    def _reach_all(self, pairs: Iterable[tuple[Any, Name]]) -> None:
        for x, name in pairs:
            if (kind := type(x)) in ATOMS:
                if kind is str:
                    self._strings.add(x)
            elif (
                kind in PLAIN_TENSORS
                and OWN_STATE.issuperset(x._instance_dict)
                and name not in self.scope.probed_owners
            ):
                continue
            elif (id(x), name) not in self._seen:
                self._seen.add((id(x), name))
                self._queue.append((x, name, name if type(name) is str else self._label, self._is_new))

    def _let_escape(self, objects: Iterable[Any]) -> None:
        self._reach_all([(x, ANYWHERE) for x in objects])

    def _keep(self, snapshot: Snapshot) -> None:
        if not self._is_new:
            self.snapshots.append(snapshot)

    def _slot(self, slot: Slot, name: Name | None = None) -> None:
        self._slots += [] if self._is_new else [slot]
        if slot.get is not _digest:
            self._reach_all([(slot.get(slot.key, ABSENT), slot.name if name is None else name)])

    def _function(self, function: Any, name: Name, owner: type | None = None) -> None:
        reads = self.scope.add_code(function, owner)
        for slot in slots_of_code(function, reads):
            if reads:
                self._slot(slot)
            elif callable(wrapped := slot.get(slot.key, None)):  # by a decorator such as `no_grad`
                self._let_escape([wrapped])
        if reads and vars(function):
            self._attributes(function, self.scope.plan(types.FunctionType, name))

    def _method(self, method: Any, name: Name) -> None:
        instance, function = method.__self__, method.__func__
        if type(function) is types.FunctionType and is_searched(function.__globals__.get("__name__")):
            kind = instance if issubclass(type(instance), type) else type(instance)
            self._function(function, name, kind)
            self._reach_all([(instance, kind)])
        elif issubclass(type(instance), Module) and getattr(function, "__name__", "") == "__call__":
            self._outside[id(instance)] = instance
        else:
            called = getattr(function, "__name__", "")
            self.scope.add_member(holder := (types.MethodType, called), called)
            self._reach_all([(function, ANYWHERE), (instance, holder)])

    def _partial(self, x: Any, name: Name) -> None:
        self._let_escape([x.func, *x.args, *x.keywords.values()])

    def _attributes(self, x: Any, plan: Plan) -> None:
        if plan.written and not self._is_new and (written := Attributes(x, plan.written)).keys:
            self.written.append(written)
        if plan.use & REFLECTED:
            self._keep(items := Attributes(x, None))
            self._let_escape(items.values)
        elif plan.wanted:
            self._keep(items := Attributes(x, plan.wanted))
            self._reach_all(zip(items.values, items.keys, strict=True))

    def _instance(self, x: Any, name: Name) -> None:
        plan = self.scope.plan(kind := type(x), name)
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            self._attributes(x, plan)
        for key, member in _declared_slots(kind):
            if key in plan.wanted or plan.use & REFLECTED:
                self._slot(Slot(functools.partial(_slot_value, x), member, id(x), key))

    def _module(self, module: Any, name: Name) -> None:
        """lazygrad's own methods may read any public attribute, and a container's items are in its registries."""
        kind, table = type(module), vars(module)
        plan = self.scope.plan(kind, name)
        if plan.use & REFLECTED or not layers.layer_methods(kind).isdisjoint(plan.direct):
            self._keep(settings := Settings(module, table if plan.use & REFLECTED else plan.wanted))
            for key, x in zip(settings.keys, settings.values, strict=True):
                if plan.use & REFLECTED or key in plan.wanted or not issubclass(type(x), Module | TensorBase):
                    self._reach_all([(x, ANYWHERE if plan.use & REFLECTED or key not in plan.wanted else key)])
        else:
            if "forward" in plan.direct and layers.reads_training(kind):
                self._keep(Attributes(module, {"training"}))
            self._attributes(module, plan)
        if plan.use & (KEYED | INDEXED | ESCAPES) or name is FORWARD:
            for registry in filter(None, map(table.get, layers.listed_registries(kind, plan.direct))):
                self._keep(items := Items(registry, None, self._label))
                if name is not FORWARD:
                    self._reach_items([(int(k) if k.isdigit() else k) for k in items.keys], items.values, name, plan)

    def _tensor(self, x: TensorBase, name: Name) -> None:
        """Only one with attributes of the program's, or that may gain one, has a snapshot, which keeps it alive."""
        plan = self.scope.plan(type(x), name)
        keys = x._instance_dict.keys() & plan.wanted - OWN_STATE
        for key in keys | {y for y in plan.direct & self.scope.probed if type(y) is str and not hasattr(type(x), y)}:
            self._slot(Slot(x._instance_dict.get, key, id(x), key))

    def _reach_items(self, keys: Sequence[Name], values: Sequence[Any], name: Name, plan: Plan) -> None:
        if ATOMS.issuperset(map(type, values)):
            return
        if plan.use & ESCAPES:
            return self._let_escape(values)
        if plan.use & INDEXED:
            self._reach_all([(x, ItemOf(name)) for x in values])
        self._reach_all([(x, key) for key, x in zip(keys, values, strict=True) if key in plan.direct])
        self._reach_all([(values[i], i) for i in plan.direct if type(i) is int and -len(values) <= i < 0])

    def _container_plan(self, x: Any, name: Name, base: type) -> Plan:
        """A method such as `values` reads all of a container."""
        plan = self.scope.plan(type(x), name)
        return plan if _reading_methods(base).isdisjoint(plan.direct) else plan._replace(use=plan.use | ESCAPES)

    def _dict(self, x: Any, name: Name) -> None:
        if x is sys.modules:
            return
        plan = self._container_plan(x, name, dict)
        if plan.use & (INDEXED | ESCAPES) or plan.direct:
            is_whole = plan.use & (INDEXED | ESCAPES)
            self._keep(items := Items(x, None if is_whole else plan.direct, self._label))
            if len(items.keys) > 1 and all(map(_is_installed_function, items.values)):
                self._registries.append(dict(zip(items.keys, items.values, strict=True)))
            else:
                self._reach_items(items.keys, items.values, name, plan)

    def _list(self, x: Any, name: Name) -> None:
        plan = self._container_plan(x, name, list)
        indices = [i for i in plan.direct if type(i) is int] if plan.use & KEYED else []
        if plan.use & (INDEXED | ESCAPES):
            self._keep(elements := Elements(x, None, self._label))
            self._reach_items(range(len(elements.values)), elements.values, name, plan)
        elif indices:
            self._keep(elements := Elements(x, indices, self._label))
            self._reach_all(zip(elements.values, indices, strict=True))

    def _set(self, x: Any, name: Name) -> None:
        if self._container_plan(x, name, set).use:
            self._slot(Slot(_members, x, id(x), self._label), ANYWHERE)

    def _array(self, x: Any, name: Name) -> None:
        self._slot(Slot(_digest, x, id(x), self._label))

    def _context_variable(self, x: Any, name: Name) -> None:
        self._slot(Slot(contextvars.ContextVar.get, x, id(x), self._label), ANYWHERE)

    def _memoized(self, x: Any, name: Name) -> None:
        """Its function, and the results that it keeps."""
        for part in gc.get_referents(x):
            if type(part) is not type:
                self._let_escape(part.values() if type(part) is dict else [part])

    def _getter(self, x: Any, name: Name) -> None:
        for path in x.__reduce__()[1]:
            for part in path.split(".") if type(path) is str else ():
                self.scope.add_member(None, part)


def _is_installed_function(x: Any) -> bool:
    return type(x) is types.FunctionType and is_installed(x.__code__)


def _slot_value(x: Any, member: Any, default: Any) -> Any:
    try:
        return member.__get__(x)
    except AttributeError:
        return default


def _members(x: set[Any], default: Any) -> tuple[Any, ...]:
    return tuple(set.__iter__(x))


def _digest(x: Any, default: Any) -> tuple[Any, ...]:
    values = np.asarray(x)
    return values.shape, hash(values.tobytes())


@cached
def _declared_slots(kind: type) -> list[tuple[str, Any]]:
    tables = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [(key, x) for table in tables for key, x in table.items() if type(x) is types.MemberDescriptorType]


@functools.cache
def _reading_methods(base: type) -> frozenset[str]:
    return frozenset(name for name in vars(base) if name[:2] != "__") - GROWING - {"get", "clear"} | (
        {"setdefault"} if base is dict else set()
    )


def _leads_to(*parts: str) -> Callable[[Search, Any, Name], None]:
    return lambda search, x, name: search._let_escape([getattr(x, part) for part in parts])


_RULES: dict[type, Callable[..., None]] = {
    type: lambda search, x, name: search.scope.include(x, name),
    types.ModuleType: lambda search, x, name: search.scope.include(x, name),
    types.FunctionType: Search._function,
    types.MethodType: Search._method,
    functools.partial: Search._partial,
    Module: Search._module,
    TensorBase: Search._tensor,
    contextvars.ContextVar: Search._context_variable,
    type(functools.cache(int)): Search._memoized,
    weakref.ref: lambda search, x, name: search._let_escape([x()]),
    slice: _leads_to("start", "stop", "step"),
    collections.ChainMap: _leads_to("maps"),
    set: Search._set,
    **dict.fromkeys([types.BuiltinFunctionType, types.MethodWrapperType], _leads_to("__self__")),
    **dict.fromkeys([operator.attrgetter, operator.methodcaller], Search._getter),
    **dict.fromkeys([collections.UserDict, collections.UserList], lambda s, x, name: s._reach_all([(x.data, name)])),
    **dict.fromkeys([tuple, frozenset], lambda search, x, name: search._let_escape(x)),
    **dict.fromkeys([dict, types.MappingProxyType], Search._dict),
    **dict.fromkeys([list, collections.deque], Search._list),
    **dict.fromkeys([np.ndarray, bytearray, array.array, memoryview], Search._array),
}
_COMPLETE = (type, types.ModuleType, Module, TensorBase)  # their rules cover their attributes


@cached
def _rules_for(kind: type) -> list[Callable[..., None]]:
    """How to search an instance: for what its base class holds, and for attributes."""
    rules = [_RULES[base] for base in kind.__mro__ if base in _RULES][:1]
    is_ignored = type(kind.__module__) is str and origin_of(kind.__module__) is Origin.IGNORED
    return rules if kind in _RULES or issubclass(kind, _COMPLETE) or is_ignored else [*rules, Search._instance]
