"""The attributes of objects, classes and Python modules, as they were when a trace first reached them."""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from lazygrad.core.base import TensorBase
from lazygrad.tracing.guards import Guards, Reader

UNBOUND = object()


class Slot(NamedTuple):
    """A variable or an attribute, with the value that it had."""

    owner: Any  # the mapping that holds it, or else what `reader` asks
    name: str
    value: Any
    reader: Reader | None = None

    @property
    def key(self) -> tuple[int, str]:
        return id(self.owner), self.name

    def guard(self, guards: Guards) -> None:
        if self.reader is None:
            guards.require_value(self.owner, self.name, self.value)
        else:
            guards.require(self.reader, self.value, self.name)


def _or_unbound(reader: Reader) -> Any:
    try:
        return reader()
    except (ValueError, AttributeError):
        return UNBOUND


def slot_behind(owner: Any, name: str, reader: Reader) -> Slot:
    """A slot that is in no mapping, such as a closure's variable. It need not be bound."""
    value = _or_unbound(reader)
    return Slot(owner, name, value, partial(_or_unbound, reader) if value is UNBOUND else reader)


def table_of(x: Any) -> Mapping[str, Any] | None:
    """The object's `__dict__`, without a call of the program's `__getattribute__`."""
    if issubclass(type(x), threading.local):
        return threading.local.__getattribute__(x, "__dict__")
    for base in type(x).__mro__:
        if type(descriptor := vars(base).get("__dict__")) in (types.GetSetDescriptorType, types.MemberDescriptorType):
            return descriptor.__get__(x)  # type: ignore[union-attr]
    with contextlib.suppress(AttributeError, TypeError):
        return object.__getattribute__(x, "__dict__")
    return None


def slots_of(x: Any, table: Mapping[str, Any] | None) -> Iterator[Slot]:
    """The object's attributes: the items of `table`, and what its classes list in `__slots__`."""
    for name, value in list(table.items()) if table else ():
        yield Slot(table, name, value)
    for base in type(x).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is types.MemberDescriptorType:
                yield slot_behind(x, name, partial(member.__get__, x))


def is_tensor_state(name: str) -> bool:
    """Whether an attribute of a tensor is lazygrad's, and not one that the program has set."""
    return name in ("_storage", "_spec") or (name.startswith("_") and hasattr(TensorBase.tensor_type, name))
