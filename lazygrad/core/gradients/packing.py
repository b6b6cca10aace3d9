"""Hooks for saved tensors: the program packs what a gradient will read, and unpacks it in the backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from lazygrad.core.base import Tensor, TensorBase, mode
from lazygrad.core.gradients.hooks import hooks_at
from lazygrad.core.mode_switch import ModeSwitch
from lazygrad.core.tracer import current_tracer
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.recorder import thread


class Guard(Protocol):
    """It remembers enough of a tensor to tell whether the hooks have changed it."""

    def check(self, unpacked: Tensor) -> None: ...

    def passed(self, x: Tensor) -> Tensor:
        """`x`, as a tensor that raises when it is read if the last check has failed."""


class SavedHooks(NamedTuple):
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]
    guard: Callable[[Tensor], Guard] | None  # None if the hooks are known to keep values
    checkpoints: int  # how many were open at the start. One that opens later decides for itself what is saved.


hooked: list[SavedHooks] = []  # of all threads. While it is empty, a call skips the slower `mode`.


@contextlib.contextmanager
def packing_with(pack: Callable[[Any], Any], unpack: Callable[[Any], Any], guard: Any) -> Iterator[None]:
    hooks = SavedHooks(pack, unpack, guard, len(thread.tape.remat_recorders))
    hooked.append(hooks)
    try:
        with _innermost(hooks):
            yield
    finally:
        hooked.remove(hooks)


@contextlib.contextmanager
def _innermost(hooks: SavedHooks | None) -> Iterator[None]:
    before, mode.saved_hooks = mode.saved_hooks, hooks
    try:
        yield
    finally:
        mode.saved_hooks = before


def active_hooks() -> SavedHooks | None:
    hooks = mode.saved_hooks
    if hooks is None or hooks.checkpoints != len(thread.tape.remat_recorders):
        return None
    if mode.levels or mode.scope is not None:
        raise NotImplementedError("hooks for saved tensors are not supported inside a transform such as func.grad")
    return hooks


class Packed:
    """What the pack hook has made of one tensor."""

    def __init__(self, hooks: SavedHooks, x: Tensor, is_as_in_pytorch: bool = True) -> None:
        """If PyTorch may save another tensor in its place, hooks that change it would give another gradient there."""
        current_tracer().give_up("it has hooks for saved tensors")
        self._unpack, self._spec = hooks.unpack, x._spec
        with _innermost(None), ModeSwitch(False):
            self._packed = hooks.pack(x)
            is_kept = isinstance(self._packed, TensorBase) and self._packed._storage is x._storage
            self.guard = None if is_as_in_pytorch or hooks.guard is None else hooks.guard(x)
            self._kept = self._packed if is_kept and self._packed._chain == x._chain else None

    def value(self) -> Lazy:
        with _innermost(None), ModeSwitch(False):
            x: Any = self._unpack(self._packed)
            if not isinstance(x, TensorBase):
                raise TypeError(f"an unpack hook must return a tensor, not {type(x).__name__}")
            if x.shape != self._spec.shape:
                raise RuntimeError(f"an unpack hook gave shape {tuple(x.shape)} for {tuple(self._spec.shape)}")
            is_checked = x is not self._kept
            x = x.to(self._spec.device, self._spec.dtype)  # type: ignore[attr-defined]
            if self.guard is None or not is_checked:
                return x._value()
            self.guard.check(x)
            return self.guard.passed(x)._value()


def probe_hooks(tensors: Sequence[Tensor], edges: Sequence[Any]) -> None:
    """For work that keeps what it needs for itself, where PyTorch would pack these tensors.

    A gradient that reaches one of the edges raises if the hooks change any of them.
    """
    hooks = active_hooks() if hooked and mode.grad else None
    edges = [edge for edge in edges if type(edge) is tuple]
    if hooks is None or hooks.guard is None or not edges:
        return
    waiting = [Packed(hooks, x, is_as_in_pytorch=False) for x in tensors]
    guards = [x.guard for x in waiting if x.guard is not None]

    def check(gradient: Tensor) -> Tensor:
        while waiting:
            waiting.pop().value()
        for guard in guards:
            gradient = guard.passed(gradient)
        return gradient

    for edge in edges:
        hooks_at(edge)[check] = check
