"""The dictionaries in which a module keeps its members and its hooks.

Programs edit `module._modules`, `module._forward_hooks` and their like directly, so the tables themselves keep their
owner up to date. They refer to it weakly: a cycle would keep a dropped model's memory until the next collection.
"""

from __future__ import annotations

import copy
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from lazygrad.core.aliasing.writes import keep_as_state
from lazygrad.core.tracer import Watched, is_tracing
from lazygrad.cpython import ALONE, instances_holding, reference_count
from lazygrad.tensors.tensor import Tensor

REGISTRIES = ("_parameters", "_buffers", "_modules")
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The keys of the hooks that were registered with an option.
HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
HAS_HOOKS = "_lazygrad_has_hooks"
_WITNESS = "_load_state_dict_post_hooks"  # a table that only a module's `__dict__` holds


class Registry(dict[str, Any]):
    """Members by name. Each is also a plain attribute of the owner, so that reading it runs no Python."""

    _sharers: tuple[weakref.ref[Any], ...] = ()  # other modules that hold it, since they took the owner's `__dict__`
    _copies_sought = 0  # see `find_sharers`

    def __init__(self, owner: Any, members: Any = ()) -> None:
        self._owner = weakref.ref(owner)
        self.update(members)

    def __setitem__(self, name: str, member: Any) -> None:
        if isinstance(member, Tensor):
            keep_as_state(member)
        self.show(name, member)

    def show(self, name: str, member: Any) -> None:
        """Set a member without marking its storage as state. FSDP does so for its temporary whole weights."""
        super().__setitem__(name, member)
        for owner in self._holders():
            if not hasattr(type(owner), name):
                vars(owner)[name] = member

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        for owner in self._holders():
            vars(owner).pop(name, None)

    def _holders(self) -> Iterator[Any]:
        """Of several modules, any may since have been given a table of its own."""
        for reference in self._owner, *self._sharers:
            if (module := reference()) is None:
                continue
            if not self._sharers or any(vars(module).get(name) is self for name in REGISTRIES):
                yield module

    def update(self, *members: Any, **named: Any) -> None:
        for name, member in dict(*members, **named).items():
            self[name] = member

    def setdefault(self, name: str, default: Any = None) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def pop(self, name: str, *default: Any) -> Any:
        if name not in self:
            return super().pop(name, *default)
        member = self[name]
        del self[name]
        return member

    def popitem(self) -> tuple[str, Any]:
        name = list(self)[-1]
        return name, self.pop(name)

    def clear(self) -> None:
        for name in list(self):
            del self[name]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        """It belongs to the owner's copy, if there is one, even where the owner's class copies itself."""
        owner = memo.get(id(self._owner()))
        result = memo[id(self)] = {} if owner is None else Registry(owner)
        result.update((name, copy.deepcopy(member, memo)) for name, member in self.items())
        return result


class HookTable(OrderedDict[Any, Any]):
    """Hooks by key. It keeps its owner's flag, so that the call of a module without hooks need not look at it."""

    owner: weakref.ref[Any] | None = None

    def __setitem__(self, key: Any, hook: Any) -> None:
        super().__setitem__(key, hook)
        self._tell_owner()

    def pop(self, *arguments: Any) -> Any:
        hook = super().pop(*arguments)
        self._tell_owner()
        return hook

    def _tell_owner(self) -> None:
        if self.owner is not None and (owner := self.owner()) is not None:
            note_hooks(owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return HookTable, (), None, None, iter(self.items())


def note_hooks(module: Any) -> None:
    """Set the flag if the module has a hook, or a table that would not tell it of one."""
    own, found = vars(module), False
    for table in map(own.get, CALL_HOOKS):
        if isinstance(table, HookTable) and table.owner is None:
            table.owner = weakref.ref(module)
        found = found or bool(table) or not isinstance(table, HookTable) or table.owner() is not module  # type: ignore[misc]
    own[HAS_HOOKS] = found


def join_tables(module: Any) -> None:
    """Before a change to a module: if it has taken another's tables, have them keep it up to date as well."""
    own = vars(module)
    for table in map(own.get, REGISTRIES):
        if type(table) is Registry and table._owner() is not module and all(x() is not module for x in table._sharers):
            table._sharers = (*(x for x in table._sharers if x() is not None), weakref.ref(module))
            for name, member in [*table.items()]:
                table.show(name, member)
            note_hooks(module)


def find_sharers(module: Any) -> None:
    """Before a member is replaced or removed: `join_tables` for this module and any that has copied its `__dict__`.

    Such a copy runs none of our code. It shows in the number of references to `_WITNESS`.
    """
    join_tables(module)
    own = vars(module)
    if type(table := own.get("_parameters")) is Registry and _WITNESS in own:
        copies = reference_count(own[_WITNESS]) - ALONE
        if copies > max(table._copies_sought, len(table._sharers)) and not is_tracing():  # a trace has copies too
            table._copies_sought = copies
            for other in instances_holding(own[_WITNESS], Watched):
                join_tables(other)


def claim_tables(module: Any) -> None:
    """Tie to the module the tables that were put into its `__dict__`, and add those that are missing.

    Those of another module, as `copy.copy` gives, stay shared.
    """
    own = vars(module)
    for name in REGISTRIES:
        if not isinstance(table := own.get(name, {}), Registry):
            own[name] = Registry(module, table)
    join_tables(module)
    own.update({name: HookTable() for name in CALL_HOOKS if name not in own})
    own.update({name: OrderedDict() for name in (*HOOK_OPTIONS, *STATE_HOOKS) if name not in own})
    own.setdefault("_non_persistent_buffers_set", set())
    own.setdefault("_is_full_backward_hook", None)
    note_hooks(module)
