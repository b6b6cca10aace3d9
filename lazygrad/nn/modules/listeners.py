"""Tells running checkpoints of the modules and the hooks that are called, which may read Python's state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol


class CallListener(Protocol):
    def before_forward(self, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None: ...

    def around_hook(self, hook: Any, run: Callable[..., Any], /, *arguments: Any) -> Any:
        """Call `run`, which stands for the hook, and return its result."""


call_listeners: list[CallListener] = []  # of all threads


def announce_forward(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    for listener in tuple(call_listeners):
        listener.before_forward(module, args, kwargs)


def announced(hook: Callable[..., Any]) -> Callable[..., Any]:
    """What to call in place of a forward hook."""
    run = hook
    for listener in tuple(call_listeners):
        run = functools.partial(listener.around_hook, hook, run)
    return run
