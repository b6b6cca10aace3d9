"""Tables of hooks, and the handle that takes one away again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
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


def hooks_at(edge: tuple[Any, int]) -> dict[Any, Any]:
    """The table of hooks on one result of a node, which is made if there is none."""
    node, position = edge
    node.hooks = node.hooks or {}
    return node.hooks.setdefault(position, {})


def add_own_hook(edges: Iterable[Any], hook: Callable[..., None]) -> None:
    """Give the results among the edges a hook that ignores its gradient, and so needs no strides for that."""
    for edge in edges:
        if type(edge) is tuple:
            hooks_at(edge)[hook] = hook


def tensor_hooks(hooks: dict[int, dict[Any, Any]]) -> list[Callable[..., Any]]:
    """Of a node's hooks, those that the program has put on its results. Only those have integers as keys."""
    return [hook for place, table in hooks.items() if place >= 0 for key, hook in table.items() if type(key) is int]


def show_none(table: dict[Any, Any]) -> None:
    """Call the program's hooks on a tensor that a pass has reached with no gradient."""
    for hook in tensor_hooks({0: table}):
        if hook(None) is not None:
            raise RuntimeError("a hook can't replace a None gradient with a non-None value")


def without_tensor_hooks(hooks: dict[int, dict[Any, Any]]) -> dict[int, dict[Any, Any]]:
    """A node's hooks, less its `tensor_hooks`."""
    return {
        position: {key: hook for key, hook in table.items() if position < 0 or type(key) is not int}
        for position, table in hooks.items()
    }
