"""The only code that patches classes: it reports reads of tensors and of `Watched` objects to the thread's tracer.

A traced function can reach a tensor or a module by any route, and an operation reads a tensor's fields directly, so the
first sign that one is used is such a read. Hooks that stayed installed would turn each read, in every program, into a
Python call. So they are installed only while some thread traces. Other threads pass through them unchanged.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from lazygrad.core.base import TensorBase
from lazygrad.core.tracer import Watched, current_tracer, tracing
from lazygrad.engine.recorder import thread

_DEFAULTS = {
    name: getattr(TensorBase, name) for name in ("_chain", "_history_base", "_wants_gradient", "_result_of", "_grad")
}
_lock = threading.Lock()


def _get_attribute(self: Watched, name: str) -> Any:
    if (tracer := current_tracer()).is_listening:
        tracer.is_listening = False  # `suspended` would take several more calls for each attribute
        try:
            if tracer.on_attribute(self, name, name == "__dict__" or name in self.__dict__, sys._getframe(1)):
                return self._shown_to(tracer, name, object.__getattribute__(self, name))
        finally:
            tracer.is_listening = True
    return object.__getattribute__(self, name)


class _TensorField:
    """A descriptor for one field of every tensor. The values stay in the tensors' dictionaries."""

    def __init__(self, name: str) -> None:
        self.name, self.default = name, _DEFAULTS.get(name)

    def __get__(self, x: Any, owner: type) -> Any:
        if x is None:
            return self.default
        tracer, state = thread.tape.trace, x._instance_dict  # a call here costs two more, of jit's profile hook
        is_reported = tracer is not None and tracer.is_listening and id(x) not in tracer.made
        if is_reported and (replacement := tracer.on_tensor_read(x, self.name)) is not None:  # type: ignore[union-attr]
            return replacement
        return state[self.name] if self.name in state else self.default  # noqa: SIM401

    def __set__(self, x: Any, value: Any) -> None:
        if (tracer := thread.tape.trace) is not None and tracer.is_listening:
            tracer.on_tensor_write(x, self.name, value)
        x._instance_dict[self.name] = value


@contextlib.contextmanager
def installed() -> Iterator[None]:
    with _lock:
        tracing.append(None)
        if len(tracing) == 1:
            Watched.__getattribute__ = _get_attribute  # type: ignore[method-assign, assignment]
            for name in ("_storage", "_spec", *_DEFAULTS):
                setattr(TensorBase, name, _TensorField(name))
    try:
        yield
    finally:
        with _lock:
            tracing.pop()
            if not tracing:
                del Watched.__getattribute__, TensorBase._storage, TensorBase._spec
                for name, default in _DEFAULTS.items():
                    setattr(TensorBase, name, default)
