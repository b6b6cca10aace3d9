"""The ways in which a public call reaches a tracer, a handler or its implementation."""

from __future__ import annotations

import functools
import inspect
from types import FunctionType
from typing import Any

import numpy as np

from lazygrad.core.overriding import conventions
from lazygrad.core.overriding.protocol import PLAIN_TYPES, DisableTorchFunction, active_modes, handle, overriders, state


class Route:
    """Takes a call of one public function to a tracer, a handler or the implementation."""

    entry: Any
    func: Any  # what handlers are told was called

    def __init__(self, name: str, run: FunctionType) -> None:
        self.name, self.run = name, run

    def take(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if state.tracer is not None:
            return state.tracer.record(self.entry, args, kwargs)
        for x in (*args, *kwargs.values()) if kwargs else args:
            if type(x) not in PLAIN_TYPES:
                return self.dispatch(args, kwargs)
        return self.dispatch(args, kwargs) if state.modes else self.run(*args, **kwargs)

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = overriders((*args, *kwargs.values()))
        if operands or active_modes():
            return self.report(operands, args, kwargs)
        return self.run(*args, **kwargs)

    def report(self, operands: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return handle(self.func, operands, args, kwargs)


class ByKeyword(Route):
    """For what PyTorch writes in Python: handlers get required arguments by position, and all others by keyword."""

    def report(self, operands: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names, required, defaults = self._parameters
        named = dict(zip(names, args, strict=False), **kwargs)
        if len(named) == len(args) + len(kwargs) and all(name in named for name in required):
            args = () if self.name.startswith("nn.init.") else tuple(named.pop(name) for name in required)
            kwargs = defaults | named
        return handle(self.func, operands, args, kwargs)

    @functools.cached_property
    def _parameters(self) -> tuple[list[str], list[str], dict[str, Any]]:
        parameters = inspect.signature(self.entry).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        return names, [name for name in names if name not in defaults], defaults


class Operator(Route):
    """For a binary operator. As in PyTorch, a `TypeError` becomes `NotImplemented`, so Python tries the other side."""

    def report(self, operands: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:  # only the operator itself takes an array
            return handle(self.entry if isinstance(args[-1], np.ndarray) else self.func, operands, args, kwargs)
        except TypeError:
            return NotImplemented


class Opaque(Route):
    """For a function that takes tensors as mere data. Of its operands, only a method's `self` may handle it."""

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = overriders(args[:1]) if self.name.startswith("Tensor.") else []
        if operands or active_modes():
            return self.report(operands, args, kwargs)
        with DisableTorchFunction():
            return self.run(*args, **kwargs)


class Hidden(Route):
    """For a function that no handler hears of, nor of the calls that it makes."""

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with DisableTorchFunction():
            return self.run(*args, **kwargs)


class Unreported(Route):
    """For a function that only a tracer hears of. Handlers get the calls that it makes."""

    def dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.run(*args, **kwargs)


def route_for(name: str) -> type[Route]:
    if name in conventions.HIDDEN:
        return Hidden
    if name in conventions.OPAQUE:
        return Opaque
    if name in conventions.OPERATORS:
        return Operator
    return ByKeyword if conventions.passes_keywords(name) else Route
