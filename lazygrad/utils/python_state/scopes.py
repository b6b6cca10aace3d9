"""The reads of all the code that one function can reach, with the globals, classes and Python modules on the way.

Those seldom change, and are the same for each of a model's equal layers, so they are found once. A scope keeps code and
classes alive, but no instance: a global that holds one is only a slot, which each search follows anew.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import types
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import compress
from operator import is_
from typing import Any, NamedTuple

from lazygrad.core.base import TensorBase
from lazygrad.core.overriding.members import Override
from lazygrad.core.tracer import Watched
from lazygrad.nn import Module
from lazygrad.tracing.origins import is_dependency, is_immutable, is_programs
from lazygrad.utils.python_state.snapshots import ABSENT, IGNORED, Slot, Slots, cell_contents, columns_of
from lazygrad.utils.python_state.syntax import (
    CALLED,
    DISPATCHED,
    ESCAPES,
    INDEXED,
    KEYED,
    REFLECTED,
    Name,
    Reads,
    reads_of,
)

# Functions of installed packages that one scope reads before they have run. Branches for errors lead to thousands.
MAX_INSTALLED = 128

ANYWHERE, FORWARD = object(), object()  # the names of an object that has escaped, and of a module that is being called

# The methods that Python calls for each use, though no code names them.
_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
_CONVERSIONS = ["neg", "abs", "bool", "int", "float", "index", "len", "iter", "next"]
_OTHERS = ["lt", "le", "gt", "ge", "enter", "exit", "call", "getitem", "missing", "contains"]
_IMPLICIT = {
    CALLED: {"__call__"},
    KEYED | INDEXED: {"__getitem__", "__missing__", "__contains__"},
    ESCAPES: {f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")}
    | {f"__{name}__" for name in (*_CONVERSIONS, *_OTHERS)},
}
_ALWAYS = frozenset({"__getattr__", "__getattribute__", "__get__", "__torch_function__"})
_CONSTRUCTING = frozenset({"__new__", "__init__", "__post_init__"})
_INSIDE = {  # the functions in a class's attribute
    **dict.fromkeys([staticmethod, classmethod], ("__func__",)),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partialmethod: ("func",),
    Override: ("own",),
}
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, *_INSIDE)


class Plan(NamedTuple):
    """How to search an instance of one class that is held under one name."""

    use: int
    wanted: frozenset[Name]  # its attributes and constant keys that may be read
    direct: frozenset[Name]  # those of them that are read from that very name, or by its methods
    written: frozenset[Name]  # the attributes that may be set, and are not read


@functools.cache
def _is_searched(module: str) -> bool:
    return is_programs(module) and not is_dependency(module)


def is_searched(module: Any) -> bool:
    """Whether this `__module__` is that of the program or a library, and not lazygrad, Python or NumPy."""
    return type(module) is not str or _is_searched(module)


def is_installed(code: types.CodeType) -> bool:
    return "site-packages" in code.co_filename or "dist-packages" in code.co_filename


def slots_of_code(function: Any, reads: Reads | None) -> Iterator[Slot]:
    """Its closure's cells and its defaults. For a function whose source is not read, all of its cells."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if reads is None or name in reads.variables:
            yield Slot(cell_contents, cell, id(cell), name)
    for name in "__defaults__", "__kwdefaults__":
        if reads is not None and getattr(function, name):
            yield Slot(functools.partial(getattr, function), name, id(function), name)


def _imported(module: str, default: Any) -> Any:
    return sys.modules.get(module, IGNORED)


class Scope:
    def __init__(self) -> None:
        self.uses: defaultdict[Name, int] = defaultdict(int, {ANYWHERE: ESCAPES})
        self.uses.update(dict.fromkeys(["__defaults__", "__kwdefaults__"], ESCAPES))
        self.members: defaultdict[Name, set[Name]] = defaultdict(set, {FORWARD: {"forward"}})
        self.probed: set[Name] = set()
        self.probed_owners: set[Name] = set()
        self.assigned: set[Name] = set()
        self.attributes: set[Name] = set()  # the names that are read as members, and not just as variables
        self.returned: set[Name] = set()
        self.reflects = False
        self.is_settled = False  # whether the slots and the plans account for all of the names
        self.data: list[tuple[int, Name]] = []  # the place and the name of each slot that holds no code
        self._codes: dict[tuple[int, int, type | None], Reads] = {}  # by the ids of code and globals, and the class
        self._included: dict[Hashable, tuple[Any, Name]] = {}  # classes, Python modules and functions, by id and name
        self._plans: dict[tuple[type, Name], Plan] = {}
        self._kinds: set[tuple[type, Name]] = set()  # of the instances
        self._slots: dict[tuple[int, Name], Slot] = {}
        self._code_in: dict[tuple[int, Name], Any] = {}  # the code in slots
        self._columns: tuple[Any, ...] = ((), (), ())
        self._holds_code: list[bool] = []
        self._kept: list[Any] = []  # so that the ids in `_codes` stay theirs
        self._installed = 0
        self.unread: dict[int, list[tuple[Any, type | None]]] = {}  # those past the limit, by the id of their code
        self._functions: dict[Hashable, tuple[Any, type | None]] = {}  # in slots, each with its class
        self._waiting: list[tuple[Any, type | None]] = []  # those of them that are not read yet, nearest first
        self._count = 0  # grows with each discovery

    def snapshot(self) -> Slots | None:
        """The present values of its slots. None if one has other code now, which makes the scope useless."""
        if not self.is_settled:
            self._settle()
        found = Slots(self._columns, None)
        return found if all(map(is_, compress(found.values, self._holds_code), self._code_in.values())) else None

    def _settle(self) -> None:
        count = -1
        while count != self._count:
            count = self._count
            self._plans = {key: self._plan(*key) for key in [*self._kinds]}
            for x, name in [*self._included.values()]:
                self._look_into(x, name)
            for function, owner in [*self._waiting]:
                self._read_within_limit(function, owner)
                del self._waiting[0]
        slots = [*self._slots.values()]
        self._columns = columns_of(slots)
        self._holds_code = [key in self._code_in for key in self._slots]
        self.data = [(n, slot.name) for n, slot in enumerate(slots) if not self._holds_code[n]]
        self.probed_owners = {name for name, members in self.members.items() if not self.probed.isdisjoint(members)}
        self.is_settled = True

    def _discovered(self) -> None:
        self._count, self.is_settled = self._count + 1, False

    def plan(self, kind: type, name: Name) -> Plan:
        if (plan := self._plans.get((kind, name))) is None:
            self._discovered()
            self._kinds.add((kind, name))
            plan = self._plans[kind, name] = self._plan(kind, name)
        return plan

    def _plan(self, kind: type, name: Name) -> Plan:
        """A class is the name that its methods have for their instance."""
        use = self.uses.get(name, 0) | self.uses.get(kind, 0)
        direct = self._direct(name) | self.members.get(kind, set())
        use |= 0 if issubclass(kind, TensorBase) else self._use_by_bases(kind, direct)
        wanted = direct | self.attributes if use & ESCAPES else direct
        self._add_methods(kind, use, wanted | _ALWAYS)
        use |= REFLECTED if self.reflects and use & ESCAPES else 0
        return Plan(use, frozenset(wanted), frozenset(direct), frozenset(self.assigned - wanted))

    def _direct(self, name: Name) -> set[Name]:
        return self.members.get(name, set()) | self.members[None]

    def _use_by_bases(self, kind: type, names: set[Name]) -> int:
        """A method whose source is not read, such as `Mapping.items`, may call any other.

        One of an optimizer or a scheduler may read any attribute.
        """
        bases = [x for x in kind.__mro__[:-1] if not (is_searched(x.__module__) or is_immutable(x))]
        if all((names - {"forward"}).isdisjoint(vars(x)) for x in bases):
            return 0
        return ESCAPES | (REFLECTED if issubclass(kind, Watched) and not issubclass(kind, Module) else 0)

    def _add_methods(self, kind: type, use: int, names: set[Name]) -> None:
        names = names.union(*(some for uses, some in _IMPLICIT.items() if use & uses))
        bases = [x for x in kind.__mro__ if is_searched(x.__module__) and not is_immutable(x)]
        for base in bases:
            table = vars(base)
            setters = {x for x in self.assigned & table.keys() if issubclass(type(table[x]), property)}
            for key in [x for x in table if x in names or x in setters or (use & DISPATCHED and x[:2] != "__")]:
                for heir in bases[0], base:  # the first may gain the name
                    self._add_slot(Slot(vars(heir).get, key, id(heir), key), kind)

    def add_member(self, owner: Name | None, name: str) -> None:
        """Add a read that no source spells out."""
        if name not in self.members[owner]:
            self._discovered()
            self.members[owner].add(name)
            self.uses[name] |= ESCAPES

    def include(self, x: Any, name: Name) -> None:
        """Add a class, a Python module, or a function that is itself in a slot."""
        if (id(x), name) not in self._included:
            self._discovered()
            self._included[id(x), name] = x, name

    def _look_into(self, x: Any, name: Name) -> None:
        use, direct = self.uses.get(name, 0), self._direct(name)
        wanted = direct | self.uses.keys() if use & ESCAPES else direct
        if issubclass(type(x), type):
            if use & (CALLED | ESCAPES):  # its instances have no name
                wanted, use = wanted | self.uses.keys() | _CONSTRUCTING | _ALWAYS, ESCAPES
            if "apply" in wanted and hasattr(x, "setup_context"):
                wanted = wanted | {"forward", "setup_context"}
            self._add_methods(x, use, wanted | self.members.get(x, set()))
            return
        table = vars(x)
        is_foreign = issubclass(type(x), types.ModuleType) and not is_searched(table.get("__name__"))
        keys = table.keys() & (direct if is_foreign else wanted)
        if not (is_foreign or "__getattr__" in table or hasattr(type(x), "__getattr__")):  # or it fills itself lazily
            keys |= direct & self.probed
        if use & REFLECTED and not is_foreign:
            keys |= {key for key in table if key[:2] != "__" and not issubclass(type(table[key]), types.ModuleType)}
        for key in sorted(keys, key=str):
            if not is_foreign or issubclass(type(table.get(key)), (*_CODE, bool, int, float, str)):
                self._add_slot(Slot(table.get, key, id(table), key))

    def add_code(self, function: Any, owner: type | None = None) -> Reads | None:
        """Add the function's reads and its globals. `owner` is the class of which it is a method."""
        code, table = function.__code__, function.__globals__
        if (reads := self._codes.get((id(code), id(table), owner))) is not None:
            return reads
        if not is_searched(table.get("__name__")):
            return None
        self._discovered()
        reads = self._codes[id(code), id(table), owner] = reads_of(code)
        self._kept += code, table
        own = {} if owner is None else {reads.first: owner}
        for name, use in reads.uses.items():
            self.uses[own.get(name, name)] |= use | (ESCAPES if name in own and use & INDEXED else 0)
        for name, members in reads.members.items():
            self.members[own.get(name, name)] |= members
        self.probed |= reads.probed
        self.assigned |= reads.assigned
        self.attributes |= reads.attributes
        self.returned |= reads.returned
        self.reflects |= reads.reflects
        self._add_globals(reads, code, table)
        return reads

    def _add_globals(self, reads: Reads, code: types.CodeType, table: dict[str, Any]) -> None:
        names = table.keys() & (reads.variables & reads.outer_names)
        if reads.evaluates:
            names |= {x for x in table if x[:2] != "__" and (x in reads.uses or not issubclass(type(table[x]), _CODE))}
            self.uses.update({name: self.uses[name] | ESCAPES for name in names})
        for name in sorted(names):
            self._add_slot(Slot(table.get, name, id(table), name))
        for path, holder in sorted(reads.imports):
            if path[0] != "." or table.get("__package__"):
                module = sys.intern(importlib.util.resolve_name(path, table.get("__package__")))
                self._add_slot(Slot(_imported, module, id(module), holder))
        if not reads.uses.keys().isdisjoint(["environ", "getenv"]):
            encoded: Any = vars(os.environ)
            for name in (x for x in code.co_consts if type(x) is str and x.isidentifier()):
                self._add_slot(Slot(encoded["_data"].get, encoded["encodekey"](name), id(os.environ), name))

    def _add_slot(self, slot: Slot, owner: type | None = None) -> None:
        key, value = (slot.owner, slot.name), slot.get(slot.key, ABSENT)
        if key not in self._slots:
            self._discovered()
            if issubclass(type(value), _CODE):
                self._code_in[key] = value
            self._slots[key] = slot
        if key in self._code_in:
            self._follow(self._code_in[key], slot.name, owner)

    def _read_within_limit(self, function: Any, owner: type | None) -> None:
        if is_installed(function.__code__) and is_searched(function.__globals__.get("__name__")):
            if self._installed == MAX_INSTALLED:
                self.unread.setdefault(id(function.__code__), []).append((function, owner))
                return
            self._installed += 1
        self._read_function(function, owner)

    def read_those_run(self, codes: set[int]) -> bool:
        """Read the `unread` functions whose code has run. Returns whether there were any."""
        found = [x for code in codes & self.unread.keys() for x in self.unread.pop(code)]
        for function, owner in found:
            self._read_function(function, owner)
        return bool(found)

    def _read_function(self, function: Any, owner: type | None) -> None:
        reads = self.add_code(function, owner)
        for slot in slots_of_code(function, reads):
            if reads or callable(slot.get(slot.key, None)):  # what a decorator such as `no_grad` has wrapped
                self._add_slot(slot, owner)

    def _follow(self, x: Any, name: Name, owner: type | None) -> None:
        kind = type(x)
        if issubclass(kind, type | types.ModuleType):
            self.include(x, name)
        elif kind is types.FunctionType and (id(x), owner) not in self._functions:
            self._discovered()
            self._waiting.append(self._functions.setdefault((id(x), owner), (x, owner)))
        if kind is types.FunctionType and name in self.members:
            self.include(x, name)
        for part in next((parts for base, parts in _INSIDE.items() if issubclass(kind, base)), ()):
            if part != "fset" or name in self.assigned:
                self._follow(getattr(x, part), name, None if kind is staticmethod else owner)
