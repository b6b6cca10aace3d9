"""Sends the calls of chosen functions elsewhere while that is needed, and costs nothing while it is not.

This is a trick on CPython: it assigns to `__code__`. A wrapper would slow every call of every program. To rebind names
later would miss `from torch.nn.functional import linear`, and break tables that are keyed by `Tensor.add`. With other
code a function keeps its identity, so every reference to it follows, however old.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, TypeAlias

Route: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_lock = threading.RLock()  # the collector may call `release` at any point
_own_code: dict[FunctionType, CodeType] = {}
_holders = 0
_is_redirected = False


def copy_of(function: FunctionType) -> FunctionType:
    """Another function that runs the same code, and is not redirected."""
    code = _own_code.get(function, function.__code__)
    copy = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def register(function: FunctionType, route: Route) -> None:
    """Between `hold` and `release`, a call of the function calls `route(args, kwargs)`."""
    with _lock:
        vars(function).setdefault("__wrapped__", copy_of(function))  # where `inspect` finds its parameters meanwhile
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_route": route}
        code = _own_code.setdefault(function, function.__code__)
        if _is_redirected:
            function.__code__ = _trampoline(len(code.co_freevars))


def is_active() -> bool:
    """Whether a handler or a tracer may be listening. It hears only of public functions, not of bare composites."""
    return _is_redirected


def hold() -> None:
    """Redirect the registered functions, in all threads, until each `hold` has had its `release`."""
    global _holders, _is_redirected
    with _lock:
        _holders += 1
        if not _is_redirected:
            for function, code in _own_code.items():
                function.__code__ = _trampoline(len(code.co_freevars))
            _is_redirected = True


def release() -> None:
    global _holders, _is_redirected
    with _lock:
        _holders -= 1
        if not _holders:
            _is_redirected = False
            for function, code in _own_code.items():
                function.__code__ = code


@functools.cache
def _trampoline(cells: int) -> CodeType:
    """Code that calls the route. It runs with any globals, and must have as many free variables as what it replaces."""
    names = ", ".join(f"cell{n}" for n in range(cells))
    source = (
        f"def enclose({names}):\n"
        "    def redirected(*args, _route, **kwargs):\n"
        "        return _route(args, kwargs)\n"
        f"        [{names}]\n"
        "    return redirected\n"
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), namespace)
    return namespace["enclose"](*range(cells)).__code__
