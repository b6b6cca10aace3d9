"""Hooks for saved tensors: the program packs what a gradient will read, and unpacks it in the backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lazygrad.core.base import Tensor, TensorBase, mode
from lazygrad.core.mode_switch import ModeSwitch
from lazygrad.core.tracer import current_tracer
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.recorder import thread


class SavedHooks(NamedTuple):
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]
    checkpoints: int  # how many were open at the start. One that opens later decides for itself what is saved.


hooked: list[SavedHooks] = []  # of all threads. While it is empty, a call skips the slower `mode`.


@contextlib.contextmanager
def packing_with(pack: Callable[[Any], Any], unpack: Callable[[Any], Any]) -> Iterator[None]:
    hooks = SavedHooks(pack, unpack, len(thread.tape.remat_recorders))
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

    def __init__(self, hooks: SavedHooks, x: Tensor) -> None:
        current_tracer().give_up("it has hooks for saved tensors")
        self._unpack, self._spec = hooks.unpack, x._spec
        with _innermost(None), ModeSwitch(False):
            self._packed = hooks.pack(x)

    def value(self) -> Lazy:
        with _innermost(None), ModeSwitch(False):
            x: Any = self._unpack(self._packed)
            if not isinstance(x, TensorBase):
                raise TypeError(f"an unpack hook must return a tensor, not {type(x).__name__}")
            if x.shape != self._spec.shape:
                raise RuntimeError(f"an unpack hook gave shape {tuple(x.shape)} for {tuple(self._spec.shape)}")
            return x.to(self._spec.device, self._spec.dtype)._value()  # type: ignore[attr-defined]
