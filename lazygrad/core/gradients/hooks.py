"""The handle that takes a hook away again."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from lazygrad.weak import WeakKeys

_ids = itertools.count()
tensor_hooks_used: set[bool] = set()  # empty until a tensor gets its first hook, so that no pass has to look for one
# The living nodes that hand their gradients to the program, as that of a `Function` does.
showing_nodes: WeakKeys[Any, bool] = WeakKeys()


class RemovableHandle:
    def __init__(self, hooks: dict[Any, Any]) -> None:
        self.hooks, self.id = hooks, next(_ids)

    def remove(self) -> None:
        self.hooks.pop(self.id, None)

    def __enter__(self) -> RemovableHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def add_hook(hooks: dict[Any, Any], hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
    handle, later = RemovableHandle(hooks), list(hooks) if prepend else []
    hooks[handle.id] = hook
    for key in later:
        hooks[key] = hooks.pop(key)
    return handle


def without_tensor_hooks(hooks: dict[int, dict[Any, Any]]) -> dict[int, dict[Any, Any]]:
    """A node's hooks, less those that the program has put on its results. Only those have integers as keys."""
    return {
        position: {key: hook for key, hook in table.items() if position < 0 or type(key) is not int}
        for position, table in hooks.items()
    }
