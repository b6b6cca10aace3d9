"""`torch.jit`. Scripted code is Python too, so it runs as that, and is compiled like the rest of the program."""

# ruff: noqa: F401, UP035
from __future__ import annotations

import builtins
import typing
from collections.abc import Callable
from typing import Any, Final

from lazygrad.compat.inert import no_effect, unchanged
from lazygrad.compat.scripting.functions import (
    Error,
    ScriptFunction,
    ignore,
    is_scripting,
    script_if_tracing,
    script_method,
    unused,
)
from lazygrad.compat.scripting.modules import (
    Attribute,
    RecursiveScriptModule,
    ScriptModule,
    TracedModule,
    freeze,
    optimize_for_inference,
    scripted,
)
from lazygrad.compat.scripting.tracing import TracerWarning, TracingCheckError, is_tracing, trace, trace_module
from lazygrad.nn import Module

export = interface = _overload = _overload_method = unchanged
optimized_execution = no_effect
_script_if_tracing, TopLevelTracedModule = script_if_tracing, TracedModule


def script(obj: Any, *args: Any, **kwargs: Any) -> Any:
    """Script a module or a function. The other arguments only help TorchScript to infer types."""
    if builtins.isinstance(obj, Module):
        return scripted(obj)
    return ScriptFunction(obj) if callable(obj) and not builtins.isinstance(obj, type | ScriptFunction) else obj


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
