"""Translates what every module has, its members and its hooks, between a file's form and lazygrad's."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from lazygrad import nn
from lazygrad.nn.modules.state_dict import WrappedHook
from lazygrad.nn.modules.tables import CALL_HOOKS, OWN_FORM, REGISTRIES, STATE_HOOKS, complete_tables
from lazygrad.nn.utils.normalized_weights import _Recomputed
from lazygrad.nn.utils.parametrize import is_parametrized

State = dict[str, Any]
Tables = dict[int, Any]  # the exported form of each table of hooks, by its id, so that a handle keeps its table


class Unneeded:
    """Stands for a helper of PyTorch's that has no work to do here, and for its methods."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return Unneeded


class HookOfFormat1(NamedTuple):
    """An entry of a table of hooks in a file of format 1."""

    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False


def without_module(hook: Callable[..., Any], _: nn.Module, *arguments: Any) -> None:
    """In a file of format 1, it wraps a hook that does not take the module."""
    hook(*arguments)


def exported_table(hooks: dict[Any, Any], tables: Tables) -> Any:
    return tables.setdefault(id(hooks), OrderedDict(hooks))


def export_module(module: nn.Module, state: State, tables: Tables) -> None:
    if is_parametrized(module):
        raise RuntimeError(f"save: a {type(module).__name__} cannot be pickled. Save its state_dict() instead")
    for registry in REGISTRIES:
        state[registry] = dict(state[registry])
    state.update({name: exported_table(state[name], tables) for name in (*CALL_HOOKS, *STATE_HOOKS) if name in state})
    state.pop(OWN_FORM, None)


def adopt_module(module: nn.Module, own: State) -> None:
    if "_parameters" not in own:
        return
    complete_tables(module)
    if "_state_hooks" in own:
        _adopt_format_1(module, own)
    for name in STATE_HOOKS:
        for key, hook in list(own[name].items()):
            if isinstance(vars(hook).get("hook") if isinstance(hook, WrappedHook) else hook, Unneeded):
                del own[name][key]


def _adopt_format_1(module: nn.Module, own: State) -> None:
    """The tables are changed in place, since handles refer to them."""
    for name in ("_has_hooks", *(name for registry in REGISTRIES for name in own[registry])):
        own.pop(name, None)
    own["_is_full_backward_hook"] = True if own["_backward_hooks"] else None
    for name in CALL_HOOKS:
        for key, hook in own[name].items():
            own[name][key] = hook.function
            for option, is_on in (("with_kwargs", hook.with_kwargs), ("always_called", hook.always_call)):
                if is_on:
                    own[f"{name}_{option}"][key] = True
    for hook in own["_forward_pre_hooks"].values():
        if isinstance(hook, _Recomputed):
            own.pop(f"_{hook.name}_hook", None)
    by_moment = own.pop("_state_hooks")
    for name, moment in zip(STATE_HOOKS, ("before save", "after save", "before load", "after load"), strict=True):
        own[name] = by_moment.get(moment, own[name])
    for key, hook in (loading := own["_load_state_dict_pre_hooks"]).items():
        is_bare = isinstance(hook, functools.partial) and hook.func is without_module
        loading[key] = WrappedHook(hook.args[0]) if is_bare else WrappedHook(hook, module)
