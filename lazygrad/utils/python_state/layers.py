"""What lazygrad's own layers read. Their source is not searched, so all their settings count."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Container
from itertools import filterfalse
from typing import Any

from lazygrad.core.base import TensorBase
from lazygrad.nn import Module, Parameter
from lazygrad.nn.modules.tables import attributes_of
from lazygrad.utils.python_state.scopes import is_searched
from lazygrad.utils.python_state.snapshots import ATOMS, Reading, Snapshot
from lazygrad.utils.python_state.syntax import Name, codes_in

cached: Callable[[Callable[..., Any]], Callable[..., Any]] = functools.lru_cache(maxsize=4096)  # by class

PLAIN_TENSORS = frozenset({TensorBase.tensor_type, Parameter})
_FLAT = ATOMS | PLAIN_TENSORS | {tuple}
_BOOKKEEPING_AND_MODE = frozenset(vars(Module()))
_BOOKKEEPING = _BOOKKEEPING_AND_MODE - {"training"}
_LISTING = {
    "_modules": ["children", "named_children", "modules", "named_modules", "get_submodule"],
    "_parameters": ["parameters", "named_parameters", "get_parameter"],
    "_buffers": ["buffers", "named_buffers", "get_buffer"],
}


def snapshot_of_layer(module: Any) -> Snapshot | None:
    """A shortcut for one of lazygrad's layers, if it has only numbers and tensors."""
    if not type(module)._lazygrad_is_built_in:
        return None
    items = Settings(module)
    return items if _FLAT.issuperset(map(type, items.values)) else None


class Settings(Snapshot):
    """A layer's public attributes. `training` counts only if it may be read: by name, by a method, or by a hook."""

    def __init__(self, module: Any, named: Container[Name] = ()) -> None:
        has_modes = "training" in named or module._lazygrad_has_hooks or reads_training(type(module))
        self._is_left_out = (_BOOKKEEPING if has_modes else _BOOKKEEPING_AND_MODE).__contains__
        super().__init__(module, None)

    def _read(self) -> Reading:
        keys = [*filterfalse(self._is_left_out, table := attributes_of(self._owner))]
        return keys, [*map(table.get, keys)]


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
