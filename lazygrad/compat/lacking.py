"""Stand-ins for what PyTorch has and lazygrad lacks. Code may import, list and subclass them. Using one raises."""

from __future__ import annotations

import abc
import ast
import functools
import importlib
import re
import sys
from typing import Any, NoReturn

from lazygrad.compat import catalog, probes
from lazygrad.compat.inert import hint, no
from lazygrad.tensors.tensor import Tensor

# The decorators of these packages only instruct a compiler or an exporter, so they can leave a function as it is.
_COMPILERS = re.compile(r"torch\.(_decomp|_dynamo|_export|_inductor|compiler|export|fx|jit|onnx)\.")
# Hints to TorchScript's optimizer, which packages give when they are imported.
_JIT_SWITCH = re.compile(r"torch\._C\.(_jit_(set|override)_\w+|_set_graph_executor_optimize)")
# Functions that ask whether a feature is there. In a module that is missing as a whole, nothing is switched on either.
_IS_AVAILABLE = re.compile(r"is_(\w+_)?(available|built)|is_fx_\w*tracing")
_IS_ON = re.compile(
    r"_?is_(\w+_)?(available|built|supported|enabled|initialized|compiling|tracing|exporting)|has_triton\w*"
)


def lacks(name: str) -> str:
    return f"lazygrad lacks {name}"


class Unusable(abc.ABCMeta):
    """The metaclass of a stand-in, which serves in annotations, tables and `isinstance`, and as a base class."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        """Raises, unless it is a decorator. Then the function that it decorates raises in its turn."""
        if (decorator := probes.decorator()) is None:
            cls._refuse()
        if not _COMPILERS.match(repr(cls)):
            return cls
        return (lambda function: function) if isinstance(decorator, ast.Call) else args[0]

    def _refuse(cls, *args: Any) -> NoReturn:
        raise NotImplementedError(lacks(next(repr(x) for x in cls.__mro__ if "_full_name" in vars(x))))

    __iter__ = __contains__ = __setitem__ = __enter__ = __exit__ = __index__ = __float__ = __lt__ = __gt__ = _refuse

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__") or probes.is_probe(name):
            raise AttributeError(lacks(f"{cls!r}.{name}"))
        if sys._getframe(1).f_globals.get("__name__", "").startswith("lazygrad."):  # it was passed to an operation
            cls._refuse()
        return stand_in(repr(cls), name, "members")

    def __bool__(cls) -> bool:
        """A member may be a flag, as `torch.uint16.is_floating_point` is."""
        return vars(cls).get("_kind") != "members" or cls._refuse()

    def __getitem__(cls, _: Any) -> Unusable:
        return cls

    def __instancecheck__(cls, x: Any) -> bool:
        return cls.__subclasscheck__(type(x))

    def __subclasscheck__(cls, kind: type) -> bool:
        """As in PyTorch, where it may be a base of classes that lazygrad has, or a tuple or a union of any classes."""
        if vars(cls).get("_kind") == "others":
            cls._refuse()
        return type.__subclasscheck__(cls, kind) or issubclass(kind, _present_subclasses(cls))

    def __repr__(cls) -> str:
        return vars(cls).get("_full_name") or super().__repr__()


@functools.cache
def _present_subclasses(cls: Unusable) -> tuple[type, ...]:
    places = catalog.subclasses(cls.__module__, cls.__name__)
    found = (vars(importlib.import_module(place.module)).get(place.name) for place in places)
    return tuple(x for x in found if isinstance(x, type))


@functools.cache
def stand_in(owner: str, name: str, kind: str = "classes") -> Unusable:
    members: dict[str, Any] = {
        "_full_name": f"{owner}.{name}",
        "_kind": kind,
        "__module__": owner,
        "__doc__": lacks(f"{owner}.{name}"),
    }
    members["__init_subclass__"] = classmethod(lambda cls, **options: None)
    members["__new__"] = lambda cls, *args, **kwargs: cls._refuse()  # which unpickling calls
    return Unusable(name, (Exception,) if kind == "errors" else (), members)


def in_place_of(entry: catalog.Entry, has_module: bool) -> Any:
    """What a program gets for one of PyTorch's names that lazygrad lacks. Flags and tests for features say no."""
    if entry.kind == "flags":
        return False
    if _JIT_SWITCH.fullmatch(f"{entry.module}.{entry.name}"):
        return hint
    if (_IS_AVAILABLE if has_module else _IS_ON).fullmatch(entry.name):
        return no
    return stand_in(entry.module, entry.name, entry.kind)


class _MissingMethod:
    """A descriptor that says that lazygrad lacks a method. A `__getattr__` on `Tensor` would slow every other name."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type) -> Unusable:
        if instance is not None or probes.is_probe(self.name):
            raise AttributeError(lacks(f"Tensor.{self.name}"))
        return stand_in("torch.Tensor", self.name, "others")


def explain_missing_methods() -> None:
    present = set(dir(Tensor))
    for name in catalog.tensor_members():
        if name not in present:
            setattr(Tensor, name, _MissingMethod(name))


class Operators:
    """`torch.ops.aten`. Tensor subclasses key tables by its operators and their overloads, and none can be called."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Operators:
        if name.startswith("__") or name == "overloads":
            raise AttributeError(lacks(f"{self._name}.{name}"))
        return vars(self).setdefault(name, Operators(f"{self._name}.{name}"))

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(lacks(self._name))
