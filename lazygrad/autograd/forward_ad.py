"""Forward-mode differentiation with dual tensors, which carry a tangent through each call."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, NamedTuple

from lazygrad.core.base import mode
from lazygrad.tensors.tensor import Tensor
from lazygrad.transforms.forward import Forward

__all__ = ["UnpackedDualTensor", "dual_level", "enter_dual_level", "exit_dual_level", "make_dual", "unpack_dual"]


class UnpackedDualTensor(NamedTuple):
    primal: Tensor
    tangent: Tensor | None


class _Thread(threading.local):
    entered: contextlib.ExitStack | None = None


_thread = _Thread()


def enter_dual_level() -> int:
    """Start the level at which `make_dual` gives tangents, and return its number."""
    if any(level.has_tangents for level in mode.levels):
        raise RuntimeError("Nested forward mode AD is not supported by dual_level. Nest func.jvp instead.")
    _thread.entered = contextlib.ExitStack()
    _thread.entered.enter_context(Forward().opened_for_all_threads())
    return 0


def exit_dual_level(*, level: int | None = None) -> None:
    """End the level, and drop all of its tangents."""
    if _thread.entered is None or level not in (None, 0):
        raise RuntimeError("exit_dual_level: that is not the last level that this thread has entered")
    entered, _thread.entered = _thread.entered, None
    entered.close()


class dual_level(contextlib.ContextDecorator):
    """A context manager or a decorator, inside which tensors may have tangents."""

    def __enter__(self) -> int:
        return enter_dual_level()

    def __exit__(self, *exception: object) -> None:
        exit_dual_level()


def _level(name: str, number: int | None) -> Any:
    """The forward level, or None if there is none."""
    if not any(level.has_tangents for level in mode.levels) or (number is not None and number < 0):
        return None
    if number not in (None, 0):
        raise RuntimeError(f"{name}: there is no forward level {number}")
    if not mode.levels[-1].has_tangents:
        raise NotImplementedError(f"{name} inside vmap or func.grad needs a level inside those too. Use func.jvp.")
    return mode.levels[-1]


def make_dual(tensor: Tensor, tangent: Tensor, *, level: int | None = None) -> Tensor:
    """A tensor with the storage of `tensor`, and with that tangent."""
    if (forward := _level("make_dual", level)) is None:
        raise RuntimeError("make_dual: there is no forward level. Call it inside `with dual_level():`.")
    return forward.dual(tensor, tangent)


def unpack_dual(tensor: Tensor, *, level: int | None = None) -> UnpackedDualTensor:
    """A view of the tensor that has no tangent, and the tangent or None."""
    forward = _level("unpack_dual", level)
    if forward is None or (tangent := forward.shown_tangent(tensor)) is None:
        return UnpackedDualTensor(tensor, None)
    return UnpackedDualTensor(forward.shown_primal(tensor), tangent)
