"""Objects that act when a backward pass has ended, as those that exchange gradients between ranks do."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol
from weakref import ref

from lazygrad.core.base import Tensor


class Watcher(Protocol):
    def _after_backward(self, reached: Collection[int]) -> None:
        """Called after a pass, with the `identities` of the leaves whose gradients the pass has added to."""


class _Thread(threading.local):
    reached: list[Tensor] | None = None  # the leaves that the outermost running pass has reached


watchers: dict[ref[Watcher], None] = {}  # in the order that they came, which is the same on all ranks
_thread = _Thread()


def watch(watcher: Watcher) -> None:
    watchers.setdefault(ref(watcher, lambda dead: watchers.pop(dead, None)))


def identities(tensors: Iterable[Tensor]) -> Iterable[int]:
    """A key for each tensor. It is that of its dictionary, which the stand-in that `jit` makes for it shares."""
    return (id(x._instance_dict) for x in tensors)


def run_watched(backward: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
    """Run a backward pass, then tell the watchers. One that a `Function` starts counts as part of the outer one."""
    if _thread.reached is not None:
        _thread.reached += (reached := backward(*arguments))
        return reached
    inner: list[Tensor] = []
    _thread.reached = inner
    try:
        reached = backward(*arguments) + inner
    finally:
        _thread.reached = None
    found = set(identities(reached))
    for reference in list(watchers):
        if (watcher := reference()) is not None:
            watcher._after_backward(found)
    return reached
