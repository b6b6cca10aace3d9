"""Scripted functions. They run as Python, with TorchScript's rules for what goes in and comes out."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import threading
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lazygrad.compat.scripting.containers import exported, mapped
from lazygrad.core.overriding import protocol
from lazygrad.tensors.tensor import Tensor


class _State(threading.local):
    is_scripting = False


_state = _State()
_CONVERTED_FROM: dict[Any, Any] = {float: (int, np.number, Tensor), int: (np.integer, Tensor), bool: (int, Tensor)}


class Error(Exception):
    """Scripted code has called a function that is marked `unused`."""


def is_scripting() -> bool:
    return _state.is_scripting


@contextlib.contextmanager
def _scripting(wanted: bool) -> Iterator[None]:
    before, _state.is_scripting = _state.is_scripting, wanted
    try:
        yield
    finally:
        _state.is_scripting = before


@functools.lru_cache(1024)
def _parameter_types(function: Callable[..., Any]) -> dict[str, Any]:
    """The annotations that may call for a conversion."""
    try:
        kinds = typing.get_type_hints(function)
    except (NameError, TypeError):  # an annotation names something local, or it is no function
        given = getattr(function, "__annotations__", {})
        kinds = {name: getattr(builtins, x, None) if isinstance(x, str) else x for name, x in given.items()}
    return {name: x for name, x in kinds.items() if x in _CONVERTED_FROM or typing.get_args(x)}


def _as_type(x: Any, kind: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType) and len(parts) == 2 and types.NoneType in parts:
        return _as_type(x, parts[parts[0] is types.NoneType])
    if origin is list and parts and isinstance(x, list | tuple):
        return [_as_type(item, parts[0]) for item in x]
    if origin is tuple and type(x) is tuple and len(parts) == len(x) and ... not in parts:
        return tuple(map(_as_type, x, parts))
    if origin is dict and parts and type(x) is dict:
        return {key: _as_type(item, parts[1]) for key, item in x.items()}
    return kind(x) if isinstance(x, _CONVERTED_FROM.get(kind, ())) else x


def _round(x: Any, *digits: int) -> Any:
    return float(round(x)) if isinstance(x, int | float) and not digits else round(x, *digits)


def _with_float_round(function: Any) -> Callable[..., Any]:
    """The function, or a copy of it in which `round` gives a float, as TorchScript's does."""
    plain = getattr(function, "__func__", function)
    if not inspect.isfunction(plain) or "round" not in plain.__code__.co_names:
        return function
    scope = {"round": _round} | plain.__globals__
    copy = types.FunctionType(plain.__code__, scope, None, plain.__defaults__, plain.__closure__)
    copy.__kwdefaults__ = plain.__kwdefaults__
    return copy if plain is function else types.MethodType(copy, function.__self__)


def run_scripted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call scripted code. A call from Python copies lists and dicts both ways, and gives the annotated types."""
    if _state.is_scripting:
        return _with_float_round(function)(*args, **kwargs)
    args, kwargs = mapped(lambda x: x, (args, kwargs))
    if kinds := _parameter_types(getattr(function, "__func__", function)):
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.arguments.update({name: _as_type(x, kinds[name]) for name, x in bound.arguments.items() if name in kinds})
        args, kwargs = bound.args, bound.kwargs
    with _scripting(True):
        result = _with_float_round(function)(*args, **kwargs)
    return exported(_as_type(result, kinds.get("return")))


class ScriptFunction:
    """What `script` and `trace` make of a function. A trace records its call whole, so its branches stay open."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if protocol.state.tracer is not None:
            return protocol.state.tracer.record(self, args, kwargs)
        return run_scripted(self._function, *args, **kwargs)

    def __reduce__(self) -> str:
        """It is copied and pickled as a function is, by its name."""
        return self.__qualname__  # type: ignore[attr-defined]


def _decorated(target: Any, around: Callable[..., Any]) -> Any:
    """A function, a method of any kind or a property, whose calls go through `around(function, args, kwargs)`."""
    if isinstance(target, staticmethod | classmethod):
        return type(target)(_decorated(target.__func__, around))
    if isinstance(target, property):
        return target.getter(_decorated(target.fget, around))
    if not inspect.isfunction(target):
        return target

    @functools.wraps(target)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        return around(target, args, kwargs)

    return decorated


def _as_python(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with _scripting(False):
        return function(*args, **kwargs)


def _unless_scripting(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if _state.is_scripting:
        raise Error(f"{function.__qualname__} is marked as unused, so scripted code cannot call it")
    return function(*args, **kwargs)


def unused(fn: Any) -> Any:
    return _decorated(fn, _unless_scripting)


def ignore(drop: Any = False, **kwargs: Any) -> Any:
    """A decorator for what runs as plain Python even when scripted code calls it. With `drop` it is `unused`."""
    if not isinstance(drop, bool):
        return _decorated(drop, _as_python)
    return unused if drop or kwargs.get("drop_on_export") else ignore


def script_method(fn: Any) -> Any:
    return _decorated(fn, lambda function, args, kwargs: ScriptFunction(function)(*args, **kwargs))


def script_if_tracing(fn: Any) -> Any:
    def around(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return (function if protocol.state.tracer is None else ScriptFunction(function))(*args, **kwargs)

    return _decorated(fn, around)
