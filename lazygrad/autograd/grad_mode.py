"""Turns the recording of gradient history off and on, for a block or for a function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator
from typing import Any

from lazygrad.core.base import mode
from lazygrad.core.mode_switch import ModeSwitch


class _Switch(ModeSwitch):
    """A mode switch that is a decorator too."""

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with _Switch(self._grad, self._inference):
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            return (yield from self._resumed(function(*args, **kwargs)))

        return functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call)

    def _resumed(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Drive a generator so that the mode holds while it runs, and not while it waits."""
        resume: Callable[[Any], Any] = steps.send
        message = None
        while True:
            try:
                with _Switch(self._grad, self._inference):
                    item = resume(message)
            except StopIteration as stop:
                return stop.value
            try:
                resume, message = steps.send, (yield item)
            except BaseException as error:
                resume, message = steps.throw, error


class _Bare(_Switch):
    """A switch that also decorates without parentheses."""

    def __new__(cls, function: Any = None, **_: Any) -> Any:
        return cls()(function) if callable(function) else super().__new__(cls)


class no_grad(_Bare):
    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(_Bare):
    def __init__(self) -> None:
        super().__init__(True)


class inference_mode(_Bare):
    """As `no_grad`, and `enable_grad` inside it has no effect. It also stops tangents."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode, mode)


class set_grad_enabled(_Switch):
    """Sets the grad mode. It takes effect at once, so it works as a plain call too."""

    def __init__(self, mode: bool) -> None:
        super().__init__(bool(mode))
        super().__enter__()

    def __enter__(self) -> None:
        if not self._undo:
            super().__enter__()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self._undo:
            self.__exit__()
        return super().__call__(function)


def is_grad_enabled() -> bool:
    return mode.grad


def is_inference_mode_enabled() -> bool:
    return mode.inference
