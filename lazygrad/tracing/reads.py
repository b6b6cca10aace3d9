"""Guards the Python state that a traced function can read.

It starts from the function and its arguments. An object is *reached* when a guarded variable, attribute or item holds
it. A container or an array that is reached is guarded whole. Of any other object, the attributes are guarded that the
code which has run so far names. Each is noted before that code runs, so a guard that fails at the end of the trace
shows that the function advances its own state.
"""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import ctypes
import enum
import functools
import gc
import logging
import operator
import pickle
import random
import sys
import threading
import types
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import numpy.random

from lazygrad.core.base import TensorBase
from lazygrad.core.overriding.members import Override
from lazygrad.core.tracer import Watched
from lazygrad.tracing.guards import Guards, Reader
from lazygrad.tracing.namespaces import Slot, is_tensor_state, slot_behind, slots_of, table_of
from lazygrad.tracing.origins import (
    asks_outside,
    is_dependency,
    is_immutable,
    is_native,
    is_programs,
    is_value,
    is_value_type,
)
from lazygrad.tracing.uses import ANY_MODULE, OWN_MODULE, Use, Uses, uses_of

# Beyond these, trying the guards would cost about as much as running the function.
MAX_GUARDS = 100_000
MAX_BYTES = 8 << 20

HOOKS = frozenset({"_leaf_hooks", "_after_hooks"})
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()))
_TRANSPARENT = (object, types.SimpleNamespace, threading.local, BaseException)  # native, but they hold only attributes
_BUILTINS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.MethodWrapperType)
_FOREIGN_FUNCTION = ctypes.CFUNCTYPE(None).__mro__[1]
_SETTABLE = (types.FunctionType, types.ModuleType, bool, int, float, str)
_RESEEDING = frozenset({"seed", "setstate", "set_state"})

Rule: TypeAlias = "Callable[[Reads, Any, str], None]"


class Reads:
    def __init__(self, guards: Guards, refuse: Callable[[str], None]) -> None:
        self.guards, self.refuse = guards, refuse
        self.reached: dict[int, Any] = {id(x): x for x in (sys.modules, sys.stdout, sys.stderr)}
        self.namespaces: dict[int, list[Slot]] = {}  # of the reached objects
        self.functions: defaultdict[int, list[types.FunctionType]] = defaultdict(list)  # by their code, until it runs
        self.attributes: defaultdict[str, set[Use]] = defaultdict(set)  # that the code has named
        self.probed: set[str] = set()  # attributes that the code sets or tests for
        self.bare_tensors: set[int] = set()  # those among the reached that have no attributes of the program's
        self._codes: dict[int, types.CodeType] = {}  # that have run
        self._inner: set[int] = set()  # the codes that are defined inside those
        self._entered: set[tuple[int, int]] = set()  # the same, each with its globals
        self._waiting: defaultdict[str, list[Slot]] = defaultdict(list)  # for their name to be used
        self._guarded: set[tuple[int, str]] = set()
        self._tallied: dict[int, Any] = {}  # lists and dicts
        self._growing: dict[int, tuple[Mapping[str, Any], set[str]]] = {}  # tables that may gain names, with theirs
        self._builtins: dict[int, tuple[Mapping[str, Any], set[str]]] = {}  # globals, and the names that they lack
        self._generators: list[tuple[Reader, Any, str]] = []  # of Python and NumPy, each with its state
        self._caches: list[tuple[Any, int]] = []  # memoized functions, each with its count of misses
        self._rules: dict[type, list[Rule]] = {}
        self._queue: deque[tuple[Any, str]] = deque()
        self._bytes, self._reseeds = 0, False
        self._print_options = _print_options()
        self.uses_numpy = False

    def reach(self, x: Any, name: str) -> None:
        """Guard what the object holds. `name`, for messages, is the variable or attribute that led to it."""
        if id(x) in self.reached or type(x) in (int, float, str, bool, types.NoneType):
            return
        self.reached[id(x)] = x
        self._queue.append((x, name))
        if len(self._queue) == 1:  # or else a call further up works through the queue
            while self._queue and len(self.guards) <= MAX_GUARDS:
                self._look_into(*self._queue[0])
                self._queue.popleft()

    def use(self, slot: Slot, use: Use) -> bool:
        """Guard the slot and reach its value, if this use can read it. Returns whether it can."""
        if use is Use.CALL and not (callable(slot.value) or hasattr(type(slot.value), "__get__")):
            return False
        if use is Use.TALLY and _is_tally(slot.value):
            self.guards.tallies.add(slot.key)
            self._tallied[id(slot.value)] = slot.value
            return False
        if slot.key in self.guards.tallies:
            self.refuse(f"it changed {slot.name}")
        if slot.value is sys.modules and slot.owner is not vars(sys):
            self.refuse(f"it uses sys.modules as {slot.name}")
        if slot.key not in self._guarded:
            self._guarded.add(slot.key)
            slot.guard(self.guards)
        self.reach(slot.value, slot.name)
        return True

    def enter(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """Guard the globals, imports and attributes that the code names, just before it runs in `scope`."""
        if (id(code), id(scope)) in self._entered:
            return
        self._entered.add((id(code), id(scope)))
        self._codes[id(code)], uses = code, uses_of(code)
        self._inner.update(id(x) for x in code.co_consts if type(x) is types.CodeType)
        for name, use in uses.variables.items():
            if name in scope and name not in code.co_freevars:
                self.use(Slot(scope, name, scope[name]), use)
            elif name not in code.co_freevars:
                self._builtins.setdefault(id(scope), (scope, set()))[1].add(name)
                if name in vars(builtins) and not callable(value := vars(builtins)[name]):
                    self.use(Slot(vars(builtins), name, value), use)
        for name in [x for x in scope if not x.startswith("__")] if uses.reads_any_global else ():
            self.use(Slot(scope, name, scope[name]), Use.READ)
        self._import(uses, scope)
        self.probed |= uses.probed
        self._reseeds |= any(x in uses.variables or uses.attributes.get(x) is Use.CALL for x in _RESEEDING)
        self.name_attributes(uses.attributes)
        for function in self.functions.pop(id(code), ()):
            self._enter_function(function, uses)

    def knows(self, code: types.CodeType) -> bool:
        """Whether it is the code of a function that has been reached, or that the traced code may have made."""
        return id(code) in self.functions or id(code) in self._codes or id(code) in self._inner

    def name_attributes(self, attributes: Mapping[str, Use]) -> None:
        for name, use in attributes.items():
            if use not in self.attributes[name]:
                self.attributes[name].add(use)
                unread = [slot for slot in self._waiting.pop(name, ()) if not self.use(slot, use)]
                self._waiting[name] += unread

    def close(self) -> None:
        if self._queue:
            self.refuse(f"it reads more Python values than can be compared in each call, such as {self._queue[0][1]}")
        for table, names in self._growing.values():
            self.guards.require_absent(table, [x for x in self.probed - names if not is_tensor_state(x)])
        for table, names in self._builtins.values():
            self.guards.require_absent(table, names)
        for reader, state, name in self._generators:
            if reader() != state:
                self.refuse(f"it drew from {name}, which is a generator of Python or NumPy")
            elif self._reseeds:
                self.guards.require(reader, state, name)  # it may have seeded it, and drawn as far as before
        if self.uses_numpy:  # the text of an array or of one of its numbers may be a result
            self.guards.require(_print_options, self._print_options, "NumPy's print options")
        if any(function.cache_info().misses != misses for function, misses in self._caches):
            self.refuse("it filled a cache")
        self.guards.unexpected = frozenset(x for x in self.probed if not is_tensor_state(x)) | HOOKS

    def watch_hooks(self, x: TensorBase) -> None:
        """Guard the gradient hooks of a captured leaf, such as a parameter."""
        self.guards.note_steady(x._instance_dict)
        for name in HOOKS & x._instance_dict.keys():
            self.use(Slot(x._instance_dict, name, x._instance_dict[name]), Use.READ)
        self.guards.require_absent(x._instance_dict, HOOKS - x._instance_dict.keys())

    def _import(self, uses: Uses, scope: dict[str, Any]) -> None:
        package = scope.get("__package__") or ""
        for name in uses.imports:
            if name == ANY_MODULE:
                if not is_dependency(str(scope.get("__name__"))):
                    self.refuse("it takes a module from sys.modules by a name that it computes")
                continue
            if name == OWN_MODULE:
                name = scope.get("__name__", "")
            elif level := len(name) - len(name.lstrip(".")):
                name = f"{package.rsplit('.', level - 1)[0]}.{name[level:]}".rstrip(".")
            self.guards.require_item(sys.modules, name)
            self.reach(sys.modules.get(name), name)

    def _enter_function(self, function: types.FunctionType, uses: Uses) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self.use(
                slot_behind(cell, name, partial(getattr, cell, "cell_contents")), uses.variables.get(name, Use.READ)
            )
        code, positional, named = function.__code__, function.__defaults__ or (), function.__kwdefaults__ or {}
        if positional:
            self.guards.require(partial(getattr, function, "__defaults__"), positional, "a default argument")
        if named:
            self.guards.require(partial(getattr, function, "__kwdefaults__"), named, "a default argument")
            self.guards.require_contents(named, "a default argument")
        parameters = reversed(code.co_varnames[: code.co_argcount])
        for name, value in *zip(parameters, reversed(positional), strict=False), *named.items():
            if name in uses.tallied and _is_tally(value):
                self._tallied[id(value)] = value
            else:
                self.reach(value, name)
        self.guards.require(partial(getattr, function, "__code__"), code, function.__name__)

    def _reach_all(self, objects: Iterable[Any], name: str) -> None:
        for x in objects:
            self.reach(x, name)

    def _add_slots(self, x: Any, slots: Iterable[Slot]) -> None:
        self.namespaces[id(x)] = slots = list(slots)
        for slot in slots:
            if not any(self.use(slot, use) for use in list(self.attributes.get(slot.name, ()))):
                self._waiting[slot.name].append(slot)

    def _look_into(self, x: Any, name: str) -> None:
        kind = type(x)
        self.uses_numpy |= x is np or issubclass(kind, np.ndarray | np.generic)
        if id(x) in self._tallied:
            self.refuse(f"it changed {name}")
        if not (is_immutable(kind) or issubclass(kind, TensorBase | type)) and (
            is_programs(kind.__module__) or issubclass(kind, Watched)
        ):
            self.guards.require_class(x)
        if kind not in self._rules:
            self._rules[kind] = _rules_for(kind)
        for rule in self._rules[kind]:
            rule(self, x, name)

    def _instance(self, x: Any, name: str) -> None:
        if (table := table_of(x)) is not None:
            self.guards.require_names(table, name)  # a new attribute may hide one of its class, or answer `hasattr`
            if type(x).__getattribute__ is object.__getattribute__ and vars(x) is table:
                self.guards.require_dict(x)
            elif table_of(x) is table:  # which takes longer, but runs none of the program's code
                self.guards.require(partial(table_of, x), table, name)
        self._add_slots(x, slots_of(x, table))

    def _growing_table(self, x: Any, table: Mapping[str, Any], slots: Iterable[Slot]) -> None:
        """For a table that often gains unrelated names, such as a module's: only probed names must stay absent."""
        self._growing[id(table)] = table, set(table)
        self._add_slots(x, slots)

    def _class(self, kind: type, name: str) -> None:
        self._reach_all([*kind.__bases__, type(kind)], name)
        if is_programs(kind.__module__) and not is_immutable(kind):
            self.guards.require_names(table := vars(kind), name)
            self._add_slots(kind, slots := [x for x in slots_of(None, table) if x.name not in _BOOKKEEPING])
            for slot in slots:  # operators, and methods that lazygrad calls, run though no code names them
                if issubclass(type(slot.value), _METHODS):
                    self.reach(slot.value, slot.name)
                    if slot.name in _IMPLICIT:
                        self.use(slot, Use.READ)

    def _module(self, module: types.ModuleType, name: str) -> None:
        table = table_of(module)
        if table is None:
            return
        if is_programs(type(module).__module__) and is_programs(table.get("__name__")):
            self._growing_table(module, table, slots_of(None, table))
        else:  # a program may set a library's flags, or replace its functions
            self._add_slots(module, [slot for slot in slots_of(None, table) if type(slot.value) in _SETTABLE])

    def _whole_instance(self, x: Any, name: str) -> None:
        """Guard all attributes of a NumPy object, such as a masked array, since its methods are not monitored."""
        self.reach(table_of(x), name)

    def _tensor(self, x: TensorBase, name: str) -> None:
        slots = [slot for slot in slots_of(x, x._instance_dict) if not is_tensor_state(slot.name)]
        self._growing_table(x, x._instance_dict, slots)
        if not slots:
            self.bare_tensors.add(id(x))

    def _function(self, function: types.FunctionType, name: str) -> None:
        if not is_programs(function.__globals__.get("__name__")):  # a decorator's wrapper, such as `no_grad`'s
            cells = [slot_behind(x, name, partial(getattr, x, "cell_contents")) for x in function.__closure__ or ()]
            self._reach_all([slot.value for slot in cells if callable(slot.value)], name)
        elif id(function.__code__) in self._codes:
            self._enter_function(function, uses_of(function.__code__))
        else:
            self.functions[id(function.__code__)].append(function)
        self._add_slots(function, slots_of(None, vars(function)))

    def _container(self, x: Any, name: str) -> None:
        if len(x) > MAX_GUARDS:
            self.refuse(f"it reads {name}, which has more than {MAX_GUARDS} items")
        else:
            self._reach_all(self.guards.require_contents(x, name), name)

    def _array(self, x: Any, name: str) -> None:
        array = np.asarray(x)
        self._bytes += array.nbytes
        if array.dtype.hasobject or self._bytes > MAX_BYTES:
            self.refuse(f"it reads the array {name}, which holds objects or is too large to compare in each call")
        else:
            self.guards.require(partial(_snapshot, x), _snapshot(x), name)

    def _generator(self, x: Any, name: str) -> None:
        if not isinstance(x, random.SystemRandom):  # which asks the operating system
            reader = partial(_generator_state, x)
            self._generators.append((reader, reader(), name))

    def _logger(self, logger: logging.Logger, name: str) -> None:
        """Guard the level, since a function may compute more when its messages are wanted."""
        self.guards.require(logger.getEffectiveLevel, logger.getEffectiveLevel(), f"the level of {name}")

    def _reference(self, reader: Reader, name: str) -> None:
        self.use(slot_behind(reader, name, reader), Use.READ)

    def _cached(self, function: Any, name: str) -> None:
        self._caches.append((function, function.cache_info().misses))
        for x in gc.get_referents(function):  # its results, or a dict of them, or of a bounded cache's links
            parts = x.values() if type(x) is dict else [x]
            self._reach_all([part for part in parts if type(part).__name__ != "_lru_list_elem"], name)

    def _native(self, x: Any, name: str) -> None:
        """The rule for an object of an extension type that has no rule of its own."""
        kind = type(x)
        if issubclass(kind, ctypes._Pointer):
            self.refuse(f"it uses {name}, and a change behind a pointer cannot be seen")
        elif hasattr(kind, "__next__"):
            self.refuse(f"it uses {name}, which is an iterator or a file")
        elif _is_unheard(x) and asks_outside(x):
            self.refuse(f"it may call {name}, which is native code and may have state of its own")
        elif callable(x) or hasattr(kind, "__get__"):
            parts = [getattr(x, part, None) for part in ("__self__", "__wrapped__", "__func__")]
            self._reach_all([part for part in parts if not isinstance(part, types.ModuleType)], name)
        elif is_programs(kind.__module__):
            with contextlib.suppress(TypeError), memoryview(x):
                return self._array(x, name)
            self.refuse(f"it uses {name}, and a change in a {kind.__name__} cannot be seen")

    def _partial(self, x: partial[Any], name: str) -> None:
        if type(x.func) is types.BuiltinFunctionType and asks_outside(x.func):
            self.refuse(f"it may call {x.func.__name__}")  # and no profiler hears of a call through a partial
        self._reach_all([x.func, x.args, x.keywords], name)


def _rules_for(kind: type) -> list[Rule]:
    """How to look into an instance: at what its native base holds, at its class, and at its attributes."""
    rules = [_RULES[base] for base in kind.__mro__ if base in _RULES][:1]
    if not rules and is_value_type(kind):
        return [Reads._instance] if kind.__dictoffset__ and is_programs(kind.__module__) else []
    if not is_native(kind) and str(kind.__module__).partition(".")[0] == "numpy":
        rules.append(Reads._whole_instance)
    if not rules and any(is_native(base) and base not in _TRANSPARENT for base in kind.__mro__):
        rules.append(Reads._native)
    if is_programs(kind.__module__) and not issubclass(kind, type):
        rules.append(lambda reads, x, name: reads.reach(kind, kind.__name__))
        if not issubclass(kind, _OWN_ATTRIBUTES) and (not is_native(kind) or kind in _TRANSPARENT):
            rules.append(Reads._instance)
    return rules


def _is_tally(value: Any) -> bool:
    if type(value) in (list, deque, dict, defaultdict, Counter):
        return all(map(is_value, value.values() if isinstance(value, dict) else value))
    return type(value) in (int, float)


def _is_unheard(x: Any) -> bool:
    """Whether it is a native function of whose calls no profiler hears, such as one of Cython or ctypes."""
    kind = type(x)
    return callable(x) and kind not in _BUILTINS and (is_native(kind) or issubclass(kind, _FOREIGN_FUNCTION))


def _snapshot(x: Any) -> tuple[Any, ...]:
    array = np.asarray(x if isinstance(x, np.ndarray) else memoryview(x))
    return array.shape, array.dtype.str, array.tobytes()


def _print_options() -> tuple[Any, ...]:
    return tuple(np.get_printoptions().values())


def _generator_state(x: Any) -> bytes:
    if isinstance(x, random.Random):
        return pickle.dumps(random.Random.getstate(x))
    if isinstance(x, np.random.RandomState):
        return pickle.dumps(x.get_state(legacy=False))
    bits = x.bit_generator if isinstance(x, np.random.Generator) else x
    return pickle.dumps((bits.state, getattr(bits.seed_seq, "n_children_spawned", 0)))


def _parts(*names: str) -> Rule:
    """The rule for an object that only leads to others."""
    return lambda reads, x, name: reads._reach_all([getattr(x, part) for part in names], name)


_BOOKKEEPING = frozenset({"__module__", "__dict__", "__doc__", "__annotations__", "__dataclass_fields__"})
_IMPLICIT = frozenset(["__call__", "__getitem__", "__getattr__", "__torch_function__", "forward", "backward"])
_METHODS = (types.FunctionType, staticmethod, classmethod, property, Override)
_OWN_ATTRIBUTES = (Watched, TensorBase, types.ModuleType)  # guarded by their own rules, or by the hooks
_RULES: dict[type, Rule] = {
    type: Reads._class,
    types.ModuleType: Reads._module,
    types.FunctionType: Reads._function,
    TensorBase: Reads._tensor,
    enum.Enum: _parts("_value_"),
    logging.Logger: Reads._logger,
    partial: Reads._partial,
    type(functools.cache(int)): Reads._cached,
    types.MethodType: _parts("__self__", "__func__"),
    Override: _parts("own"),
    slice: _parts("start", "stop", "step"),
    property: _parts("fget", "fset"),
    weakref.ref: Reads._reference,
    contextvars.ContextVar: lambda reads, x, name: reads._reference(partial(x.get, None), name),
    operator.attrgetter: lambda reads, x, name: reads.name_attributes(
        {part: Use.READ for path in x.__reduce__()[1] for part in path.split(".")}
    ),
    **dict.fromkeys([staticmethod, classmethod], _parts("__func__")),
    **dict.fromkeys([tuple, frozenset], Reads._reach_all),
    **dict.fromkeys([list, dict, set, deque, types.MappingProxyType, *_VIEWS], Reads._container),
    **dict.fromkeys([np.ndarray, np.void], Reads._array),
    **dict.fromkeys(
        [random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator], Reads._generator
    ),
}
