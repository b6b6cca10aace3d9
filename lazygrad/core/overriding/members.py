"""Keeps a subclass's own `view`, `shape` and so on from being called inside an operation.

PyTorch's operations are native, so only Python code reaches an override. Ours use the same members as programs do. So
an override is wrapped when its class is made, and gives the operations the member of `Tensor`.
"""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

from lazygrad.core.base import TensorBase
from lazygrad.core.overriding import conventions

_INSIDE = (*conventions.PACKAGES, "lazygrad.fft", "lazygrad.linalg", "lazygrad.special")
_FOR_THE_PROGRAM = ("lazygrad.core.overriding.", "lazygrad.tensors.printing")
_IN_PYTHON = ("__deepcopy__", "__reduce_ex__", "__iter__", "__array__")  # in PyTorch too, so they reach overrides
_OPERATORS = conventions.OPERATORS | {f"Tensor.__{x}__" for x in ("getitem", "setitem", "len", "neg", "invert", "abs")}


class Override:
    """A descriptor that gives a subclass's override to the program, and `Tensor`'s member to lazygrad's operations."""

    def __init__(self, own: Any, plain: Any) -> None:
        self.own, self.plain = own, plain

    def __get__(self, x: Any, kind: type | None = None) -> Any:
        caller = sys._getframe(1)
        module = str(caller.f_globals.get("__name__"))
        is_inside = module.startswith(_INSIDE) and not module.startswith(_FOR_THE_PROGRAM)
        is_protocol = caller.f_code.co_name in _IN_PYTHON
        return (self.plain if is_inside and not is_protocol else self.own).__get__(x, kind)


class _PropertyOverride(Override):
    def __set__(self, x: Any, value: Any) -> None:
        self.own.__set__(x, value)

    def __delete__(self, x: Any) -> None:
        self.own.__delete__(x)


def wrap_overrides(cls: type) -> None:
    """Wrap in an `Override` each member of `Tensor` that a new subclass, or one of its mixins, overrides."""
    plain, inherited = vars(TensorBase.tensor_type), set(TensorBase.tensor_type.__mro__)
    mixins = [base for base in cls.__mro__ if not issubclass(base, TensorBase) and base not in inherited]
    for name in {name for base in (cls, *mixins) for name in vars(base)} & plain.keys():
        own = next(vars(base)[name] for base in cls.__mro__ if name in vars(base))
        is_public = not name.startswith("_") or f"Tensor.{name}" in _OPERATORS
        if is_public and own is not plain[name] and isinstance(own, FunctionType | property):
            setattr(cls, name, (_PropertyOverride if isinstance(own, property) else Override)(own, plain[name]))
