"""`torch.jit`. Scripted code is Python too, so it runs as that, and is compiled like the rest of the program."""

# ruff: noqa: F401, UP035
from __future__ import annotations

import builtins
import typing
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from lazygrad.compat.inert import no, no_effect, unchanged
from lazygrad.nn import Module

script_method = script_if_tracing = _script_if_tracing = export = unused = interface = unchanged
_overload = _overload_method = freeze = optimize_for_inference = unchanged
is_scripting = is_tracing = no
optimized_execution = no_effect


class Attribute(NamedTuple):
    """It stands for its value once its module is scripted."""

    value: Any
    type: Any


class ScriptModule(Module):
    """The base class that older scripted models have."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value.value if builtins.isinstance(value, Attribute) else value)


def script(obj: Any, *args: Any, **kwargs: Any) -> Any:
    for module in obj.modules() if builtins.isinstance(obj, Module) else ():
        for name, x in list(vars(module).items()):
            if builtins.isinstance(x, Attribute):
                setattr(module, name, x.value)
    return obj


def trace(func: Any, *args: Any, **kwargs: Any) -> Any:
    return func


def ignore(drop: Any = False, **kwargs: Any) -> Any:
    return unchanged if builtins.isinstance(drop, bool) else drop


def annotate(the_type: Any, the_value: Any) -> Any:
    return the_value


def isinstance(obj: Any, target_type: Any) -> bool:
    """As the built-in, and it looks into `List[...]`, `Dict[...]`, `Tuple[...]` and `Optional[...]`."""
    if builtins.isinstance(target_type, tuple):
        return any(isinstance(obj, kind) for kind in target_type)
    origin, parts = typing.get_origin(target_type), typing.get_args(target_type)
    if origin is None:
        return builtins.isinstance(obj, target_type)
    if origin not in (list, dict, tuple):
        return isinstance(obj, parts)
    if not builtins.isinstance(obj, origin):
        return False
    if origin is tuple:
        return len(obj) == len(parts) and all(map(isinstance, obj, parts))
    columns = [obj, obj.values()] if origin is dict else [obj]
    return all(isinstance(x, kind) for column, kind in zip(columns, parts, strict=True) for x in column)


class Future:
    def __init__(self, value: Any) -> None:
        self._value = value

    def __class_getitem__(cls, _: Any) -> type:
        return cls

    def wait(self) -> Any:
        return self._value


def fork(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Future:
    return Future(func(*args, **kwargs))


wait = Future.wait


class TracerWarning(Warning):
    """Programs filter it."""
