"""A tensor's `__dict__`, which shows the program its own attributes and none of lazygrad's.

Libraries pass a parameter's `__dict__` to a constructor as keywords, or copy it into another tensor. lazygrad's own
code reads the whole dictionary as `_instance_dict`.

Operations read a tensor's private names directly, so a program that used one for something else would corrupt them.
On a parameter or a subclass that is an error at once. A plain tensor cannot check assignments, which would slow every
call, so the error comes from the next operation.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, MutableMapping
from typing import Any, NoReturn

from lazygrad.core.base import TensorBase

OWN_STATE = {name for name in (*vars(TensorBase), *TensorBase.__annotations__) if name.startswith("_")}
# Those that PyTorch leaves free. Its `_grad` means what ours does.
RESERVED = {name for name in OWN_STATE if not name.startswith("__")} - {"_grad"} | {"_is_tracked", "_node"}


def _refuse(kind: type, name: str) -> NoReturn:
    raise NotImplementedError(
        f"a {kind.__name__} cannot have its own attribute {name}: lazygrad's tensors use that name. Choose another."
    )


def protect_reserved_names(cls: type) -> None:
    """Make a program's subclass raise if it defines or sets a reserved name. Only its use raises, not its import."""
    if cls.__module__.startswith("lazygrad."):
        return
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("lazygrad.")]
    if taken := sorted(RESERVED & {name for base in foreign for name in vars(base)}):

        def refuse(x: TensorBase, value: Any = None) -> NoReturn:
            _refuse(type(x), taken[0])

        cls._storage = property(refuse, refuse)  # type: ignore[attr-defined]
    elif cls.__setattr__ is object.__setattr__:
        cls.__setattr__ = _set_unless_reserved  # type: ignore[assignment]


def check_reserved(x: TensorBase, name: str) -> None:
    """For a `__setattr__` that is given a reserved name: raise unless lazygrad makes the assignment."""
    caller: Any = sys._getframe(2)
    while caller.f_code.co_name == "__setattr__":  # that of a further subclass, which passes ours on
        caller = caller.f_back
    if not str(caller.f_globals.get("__name__")).startswith("lazygrad."):
        _refuse(type(x), name)


def _set_unless_reserved(x: TensorBase, name: str, value: Any) -> None:
    if name in RESERVED:
        check_reserved(x, name)
    object.__setattr__(x, name, value)


def attributes_of(x: TensorBase) -> dict[str, Any]:
    """The instance attributes that the program or a subclass has set. Another thread may be adding to the others."""
    return {name: value for name, value in x._instance_dict.copy().items() if name not in OWN_STATE}


class Attributes(dict[str, Any]):
    """A copy of `attributes_of` a tensor that passes every change on to it."""

    def __init__(self, x: TensorBase) -> None:
        super().__init__(attributes_of(x))
        self._whole, self._kind = x._instance_dict, type(x)

    def __setitem__(self, name: str, value: Any) -> None:
        if name in RESERVED:
            _refuse(self._kind, name)
        super().__setitem__(name, value)
        self._whole[name] = value

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        del self._whole[name]

    def pop(self, name: str, *default: Any) -> Any:
        if name in self:
            del self._whole[name]
        return super().pop(name, *default)

    def __ior__(self, other: Any) -> Attributes:  # type: ignore[override, misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    # Unlike those of `dict`, these go through the methods above.
    update: Any = MutableMapping.update
    setdefault: Any = MutableMapping.setdefault
    popitem: Any = MutableMapping.popitem
    clear: Any = MutableMapping.clear


def replace_attributes(x: TensorBase, attributes: Mapping[str, Any]) -> None:
    new, shown = dict(attributes), Attributes(x)
    shown.clear()
    shown.update(new)
