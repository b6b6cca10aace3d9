"""Translates what every module has, its members and its hooks, between PyTorch's form and lazygrad's."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from lazygrad import nn
from lazygrad.core.gradients.hooks import RemovableHandle
from lazygrad.nn.modules.hooks import _Hook
from lazygrad.nn.modules.members import _REGISTRIES
from lazygrad.nn.modules.state_dict import _without_module
from lazygrad.nn.utils.normalized_weights import _Recomputed
from lazygrad.nn.utils.parametrize import is_parametrized

State = dict[str, Any]
Tables = dict[int, Any]  # the exported form of each table of hooks, by its id, so that a handle keeps its table

CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The sets of hooks that have an option, and the table and the option of each.
_HOOK_OPTIONS = {
    "_forward_pre_hooks_with_kwargs": ("_forward_pre_hooks", "with_kwargs"),
    "_forward_hooks_with_kwargs": ("_forward_hooks", "with_kwargs"),
    "_forward_hooks_always_called": ("_forward_hooks", "always_call"),
}
_STATE_HOOKS = {
    "before save": "_state_dict_pre_hooks",
    "after save": "_state_dict_hooks",
    "before load": "_load_state_dict_pre_hooks",
    "after load": "_load_state_dict_post_hooks",
}


class Unneeded:
    """Stands for a helper of PyTorch's that has no work to do here, and for its methods."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Unneeded


class WrappedHook:
    """PyTorch's form of a hook that runs before a state dict is loaded."""

    hook: Any
    with_module: bool

    def __init__(self, hook: Callable[..., Any], module: nn.Module) -> None:
        is_bare = isinstance(hook, functools.partial) and hook.func is _without_module
        self.hook, self.with_module = hook.args[0] if is_bare else hook, not is_bare  # type: ignore[attr-defined]
        self.module = module


def exported_table(hooks: dict[Any, Any], tables: Tables) -> Any:
    plain = OrderedDict((key, hook.function if isinstance(hook, _Hook) else hook) for key, hook in hooks.items())
    return tables.setdefault(id(hooks), plain)


def export_module(module: nn.Module, state: State, tables: Tables) -> None:
    if is_parametrized(module):
        raise RuntimeError(f"save: a {type(module).__name__} cannot be pickled. Save its state_dict() instead")
    for registry in _REGISTRIES:
        for name in state[registry]:
            state.pop(name, None)
        state[registry] = dict(state[registry])
    for name, (table, option) in _HOOK_OPTIONS.items():
        state[name] = OrderedDict((key, True) for key, hook in state[table].items() if getattr(hook, option))
    for hook in state["_forward_pre_hooks"].values():
        if isinstance(hook.function, _Recomputed):
            state.pop(f"_{hook.function.name}_hook", None)
    for name in CALL_HOOKS:
        state[name] = exported_table(state[name], tables)
    state["_is_full_backward_hook"] = True if state["_backward_hooks"] else None
    state.pop("_has_hooks", None)
    by_moment = state.pop("_state_hooks", {})
    for moment, name in _STATE_HOOKS.items():
        state[name] = exported_table(by_moment[moment], tables) if moment in by_moment else OrderedDict()
    loading = state["_load_state_dict_pre_hooks"]
    loading.update({key: WrappedHook(hook, module) for key, hook in loading.items()})


def adopt_module(module: nn.Module, own: State) -> None:
    if "_parameters" not in own:
        return
    for registry in _REGISTRIES:  # a `__setstate__` of the program's may have filled `__dict__` itself
        setattr(module, registry, own[registry])
    if "_state_hooks" in own and "_is_full_backward_hook" not in own:
        return
    if own.pop("_is_full_backward_hook", None) is not True and own.get("_backward_hooks"):
        raise ValueError("a module has a hook from register_backward_hook, which lazygrad does not support")
    own.setdefault("_non_persistent_buffers_set", set())
    options = {place: own.pop(name, ()) for name, place in _HOOK_OPTIONS.items()}
    for name in CALL_HOOKS:
        table = own.setdefault(name, {})  # changed in place, since handles refer to it
        for key, hook in table.items():
            if not isinstance(hook, _Hook):
                flags = (key in options.get((name, option), ()) for option in ("with_kwargs", "always_call"))
                table[key] = _Hook(hook, *flags)
            own["_has_hooks"] = True
            if isinstance(hook, _Recomputed):
                own[f"_{hook.name}_hook"] = hook, _handle(table, key)
    for moment, name in _STATE_HOOKS.items():
        table = own.pop(name, {})
        for key, hook in list(table.items()):
            function = hook.hook if isinstance(hook, WrappedHook) else hook
            if isinstance(function, Unneeded):
                del table[key]
            elif moment == "before load":
                takes_module = isinstance(hook, WrappedHook) and hook.with_module
                table[key] = function if takes_module else functools.partial(_without_module, function)
        table.update(own.setdefault("_state_hooks", {}).get(moment, {}))
        own["_state_hooks"][moment] = table


def _handle(table: dict[Any, Any], key: int) -> RemovableHandle:
    handle = RemovableHandle(table)
    handle.id = key
    return handle
