"""Hooks on the tensors that history saves for the backward pass."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from lazygrad.core.base import mode
from lazygrad.core.gradients.packing import packing_with
from lazygrad.tensors.tensor import Tensor

__all__ = ["disable_saved_tensors_hooks", "save_on_cpu", "saved_tensors_hooks"]


class _Thread(threading.local):
    refusal: str | None = None  # the message of the innermost `disable_saved_tensors_hooks`

    def __init__(self) -> None:
        self.blocks: list[contextlib.AbstractContextManager[None]] = []  # the open ones


_thread = _Thread()


class saved_tensors_hooks:
    """A context in which history keeps `pack_hook(x)` in place of each tensor, until `unpack_hook` turns it back."""

    def __init__(self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]) -> None:
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook

    def __enter__(self) -> None:
        if _thread.refusal is not None:
            raise RuntimeError(_thread.refusal)
        _thread.blocks.append(packing_with(self.pack_hook, self.unpack_hook))
        _thread.blocks[-1].__enter__()

    def __exit__(self, *exception: object) -> None:
        _thread.blocks.pop().__exit__(None, None, None)


class save_on_cpu(saved_tensors_hooks):
    """A context in which saved tensors wait on the CPU. Each move from another device waits for its value."""

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        super().__init__(lambda x: (x.device, x.detach().to("cpu", copy=True)), lambda kept: kept[1].to(kept[0]))


@contextlib.contextmanager
def disable_saved_tensors_hooks(error_message: str) -> Iterator[None]:
    """A context that raises this message if it meets hooks for saved tensors."""
    if mode.saved_hooks is not None:
        raise RuntimeError(error_message)
    before, _thread.refusal = _thread.refusal, error_message
    try:
        yield
    finally:
        _thread.refusal = before
