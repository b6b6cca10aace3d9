"""A tensor's `__dict__`, which shows the program its own attributes and none of lazygrad's.

Libraries pass a parameter's `__dict__` to a constructor as keywords, or copy it into another tensor. lazygrad's own
code reads the whole dictionary as `_instance_dict`.
"""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

from lazygrad.core.base import TensorBase

OWN_STATE = {*vars(TensorBase), *TensorBase.__annotations__}


def attributes_of(x: TensorBase) -> dict[str, Any]:
    """The instance attributes that the program or a subclass has set."""
    return {name: value for name, value in x._instance_dict.items() if name not in OWN_STATE}


class Attributes(dict[str, Any]):
    """A copy of `attributes_of` a tensor that passes every change on to it."""

    def __init__(self, x: TensorBase) -> None:
        super().__init__(attributes_of(x))
        self._whole = x._instance_dict

    def __setitem__(self, name: str, value: Any) -> None:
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
