"""What lazygrad's own layers read. Their source is not searched, so all their settings count."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Container
from typing import Any

from lazygrad.core.base import TensorBase
from lazygrad.nn import Module, Parameter
from lazygrad.utils.python_state.scopes import ATOMS, is_searched
from lazygrad.utils.python_state.snapshots import Items, ModuleItems, Snapshot
from lazygrad.utils.python_state.syntax import Name, codes_in

cached: Callable[[Callable[..., Any]], Callable[..., Any]] = functools.lru_cache(maxsize=4096)  # by class

PLAIN_TENSORS = frozenset({TensorBase.tensor_type, Parameter})
_FLAT = ATOMS | PLAIN_TENSORS | {tuple}
_BOOKKEEPING = frozenset(vars(Module()))
_LISTING = {
    "_modules": ["children", "named_children", "modules", "named_modules", "get_submodule"],
    "_parameters": ["parameters", "named_parameters", "get_parameter"],
    "_buffers": ["buffers", "named_buffers", "get_buffer"],
}


def snapshot_of_layer(module: Any) -> Snapshot | None:
    """A shortcut for one of lazygrad's layers, if it has only numbers and tensors."""
    if not type(module)._lazygrad_is_built_in:
        return None
    items = settings_of(module)
    return items if _FLAT.issuperset(map(type, items.values)) else None


def settings_of(module: Any, named: Container[Name] = ()) -> Items:
    """Its public attributes. `training` counts only if it may be read: by name, by a method, or by a hook."""
    keys = {*vars(module), *module._parameters, *module._buffers, *module._modules} - _BOOKKEEPING
    if "training" in named or module._lazygrad_has_hooks or reads_training(type(module)):
        keys.add("training")
    return ModuleItems(module, keys)


@cached
def reads_training(kind: type) -> bool:
    """Whether a method that the class has from lazygrad does."""
    bases = [x for x in kind.__mro__ if x not in Module.__mro__ and not is_searched(x.__module__)]
    members = [x for base in bases for x in vars(base).values()]
    methods = [inspect.unwrap(x) for x in members if type(x) is types.FunctionType]
    codes = [code for x in methods if type(x) is types.FunctionType for code in codes_in(x.__code__)]
    return any("training" in code.co_names for code in codes)


@cached
def layer_methods(kind: type) -> frozenset[str]:
    """The methods that a module has from lazygrad's layers, other than those that all modules have."""
    layers = [x for x in kind.__mro__ if issubclass(x, Module) and x is not Module and x._lazygrad_is_built_in]
    return frozenset(key for x in layers for key, value in vars(x).items() if key[:2] != "__" and callable(value))


@cached
def listed_registries(kind: type, names: frozenset[Name]) -> list[str]:
    """The tables of a module whose members can be reached without their names."""
    return [key for key, methods in _LISTING.items() if hasattr(kind, "__getitem__") or not names.isdisjoint(methods)]
