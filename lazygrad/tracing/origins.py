"""Classifies code and objects by the module that they come from, which decides how a trace guards them."""

from __future__ import annotations

import datetime
import enum
import functools
import numbers
import sys
import threading
import types
from typing import Any

import numpy as np


class Origin(enum.Enum):
    PROGRAM = enum.auto()  # whatever it reads is guarded
    OWN = enum.auto()  # lazygrad's, which tells the trace itself what matters
    TRUSTED = enum.auto()  # it reads only what it is given
    IGNORED = enum.auto()  # it has no say in results, and neither has anything that it calls
    LOADING = enum.auto()  # it hands out other data in each call


_PACKAGES = {
    "lazygrad": Origin.OWN,
    **dict.fromkeys(["numpy", "contextlib", "re"], Origin.TRUSTED),
    **dict.fromkeys(["lazygrad.distributions", "lazygrad.utils.data.dataset"], Origin.PROGRAM),
    **dict.fromkeys(["lazygrad.utils.data.dataloader", "lazygrad.utils.data.sampler"], Origin.LOADING),
    "lazygrad.serialization": Origin.LOADING,
    **dict.fromkeys(
        ["abc", "enum", "inspect", "linecache", "logging", "traceback", "typing", "warnings"], Origin.IGNORED
    ),
    **dict.fromkeys(["importlib", "_frozen_importlib", "_frozen_importlib_external"], Origin.IGNORED),
}
_DEPENDENCIES = {"cuda", "llvmlite", "ml_dtypes", "mpi4py", "networkx", "pycuda", "pyopencl", "pytools"}
_DEPENDENCIES |= sys.stdlib_module_names

# Native code that keeps nothing for itself, so that it goes by its arguments alone. Any other may read a clock, a file
# or state of its own. A leading underscore is left out, as in `_operator`.
_STATELESS_PACKAGES = frozenset(
    {"abc", "array", "binascii", "bisect", "builtins", "cmath", "codecs", "collections", "contextvars", "datetime"}
    | {"functools", "hashlib", "heapq", "itertools", "json", "math", "ml_dtypes", "numpy", "operator", "pickle"}
    | {"random", "re", "sre", "statistics", "string", "struct", "thread", "types", "typing", "unicodedata"}
    | {"warnings", "weakref", "zlib"}
)
_OUTSIDE_NAMES = frozenset(
    {"input", "locked", "now", "utcnow", "today", "fromfile", "start_new_thread", "start_joinable_thread"}
)
_HARMLESS_NAMES = frozenset(
    {"fspath", "_path_normpath", "text_encoding", "_getframe", "exc_info", "exception", "getrecursionlimit", "intern"}
    | {"write", "flush"}  # as `print`, they happen only in a trace
)

_IMMUTABLE_TYPE = 1 << 8  # a flag that classes written in Python never have
_VALUES = (
    *(types.NoneType, types.EllipsisType, types.NotImplementedType, numbers.Number, str, bytes, range),
    *(np.generic, np.dtype, enum.Enum, datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
    *(types.CodeType, types.GenericAlias, types.UnionType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(type(threading.Lock()), type(threading.RLock()), np.finfo, np.iinfo),
)


@functools.cache
def origin_of(module: str) -> Origin:
    if module.startswith("namedtuple_"):  # the made-up module of a named tuple's `__new__`
        return Origin.OWN
    while module and module not in _PACKAGES:
        module = module.rpartition(".")[0]
    return _PACKAGES.get(module, Origin.PROGRAM)


def is_programs(module: Any) -> bool:
    """Whether a `__module__` or a `__name__`, which can be anything, is that of code whose reads are guarded."""
    return type(module) is not str or origin_of(module) is Origin.PROGRAM


def is_dependency(module: str) -> bool:
    """Whether lazygrad calls this module for its own work."""
    return module.partition(".")[0] in _DEPENDENCIES


def asks_outside(function: Any) -> bool:
    """Whether a native function may give another answer though no object has changed."""
    name = getattr(function, "__name__", "")
    if name in _OUTSIDE_NAMES or name in _HARMLESS_NAMES:
        return name in _OUTSIDE_NAMES
    return _home_of(function, name).partition(".")[0].lstrip("_") not in _STATELESS_PACKAGES


def _home_of(function: Any, name: str) -> str:
    """The module of a native function, or of the class that defines a native method."""
    if type(module := getattr(function, "__module__", None)) is str:
        return module
    owner = getattr(function, "__self__", function)
    kinds = (owner if issubclass(type(owner), type) else type(owner)).__mro__
    return next((x.__module__ for x in kinds if is_native(x) and name in vars(x)), type(function).__module__)


def is_immutable(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def is_native(kind: type) -> bool:
    """Whether the class itself is not written in Python, so that its instances may hold more than attributes."""
    return is_immutable(kind) or type(vars(kind).get("__new__")) is types.BuiltinFunctionType


def is_value(x: Any) -> bool:
    """Whether the object is immutable, and all that it holds."""
    kind = type(x)
    if issubclass(kind, tuple | frozenset):
        return all(map(is_value, x))
    return is_value((x.start, x.stop, x.step)) if kind is slice else is_value_type(kind)


def is_value_type(kind: type) -> bool:
    return issubclass(kind, _VALUES) and kind is not np.void
