"""Tells a trace of each tensor and each stateful object that its function touches.

The spies stand on the classes only while some thread traces, so that other code pays nothing for them.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from lazygrad.core.base import TensorBase
from lazygrad.engine.recorder import thread

if TYPE_CHECKING:
    from lazygrad.tracing.trace import Trace

_DEFAULTS = {name: getattr(TensorBase, name) for name in ("_chain", "_base", "_requires_grad", "_result_of", "_grad")}
_lock = threading.Lock()
_tracing = 0  # threads


def current_trace() -> Trace | None:
    """This thread's, unless it is looking away."""
    trace = thread.tape.trace
    return trace if trace is not None and trace.is_looking else None


class Watched:
    """An object whose attributes lazygrad's own code reads during a step, so that a spy must tell the trace."""

    # If so, a trace that reads one attribute guards them all, and `_tables`. If not, as in a module, it guards only
    # those that it reads, with all that they hold.
    _is_guarded_whole = True

    def _is_scratch(self, name: str, value: Any) -> bool:
        """Whether the attribute is a private table, which is guarded only if `_tables` lists it."""
        return self._is_guarded_whole and name.startswith("_") and isinstance(value, dict | set)

    def _tables(self) -> Iterable[Any]:
        """The lists and dicts inside it whose items matter too."""
        return ()

    def _shown_to(self, trace: Trace, name: str, attribute: Any) -> Any:
        return attribute


def _spy_on_object(self: Watched, name: str) -> Any:
    trace = current_trace()
    if trace is not None:
        trace.is_looking = False
        try:
            is_own = name == "__dict__" or name in self.__dict__
            is_older = (is_own or not self._is_guarded_whole) and trace.guards.watch(self)
            if trace.follower is not None and trace.guards.watched.get(id(self), True) is not None:
                trace.follower.look_up(self, name, is_own and is_older, sys._getframe(1))
            if is_own and is_older:
                return self._shown_to(trace, name, object.__getattribute__(self, name))
        finally:
            trace.is_looking = True
    return object.__getattribute__(self, name)


class _TensorSpy:
    """Takes the place of one attribute of every tensor. The values stay in the tensors' dictionaries."""

    def __init__(self, name: str) -> None:
        self.name, self.default = name, _DEFAULTS.get(name)

    def __get__(self, x: Any, owner: type) -> Any:
        if x is None:
            return self.default
        trace, state = thread.tape.trace, x.__dict__  # each call here costs two more, of the trace's profile hook
        if trace is not None and trace.is_looking and id(x) not in trace.made and (source := trace.meet(x)) is not None:
            if self.name == "_grad":
                trace.read_gradient(source)
            elif self.name == "_result_of" and x is not source.tensor and source.is_leaf:
                return source.tensor  # an argument that the function also reaches by another route is one leaf
        return state[self.name] if self.name in state else self.default  # noqa: SIM401

    def __set__(self, x: Any, value: Any) -> None:
        if (trace := thread.tape.trace) is not None and trace.is_looking:
            source = trace.meet(x)
            if self.name == "_grad":
                trace.write_gradient(source, value)
        x.__dict__[self.name] = value


@contextlib.contextmanager
def spying() -> Iterator[None]:
    global _tracing
    with _lock:
        _tracing += 1
        if _tracing == 1:
            Watched.__getattribute__ = _spy_on_object  # type: ignore[method-assign, assignment]
            for name in ("_storage", "_spec", *_DEFAULTS):
                setattr(TensorBase, name, _TensorSpy(name))
    try:
        yield
    finally:
        with _lock:
            _tracing -= 1
            if not _tracing:
                del Watched.__getattribute__, TensorBase._storage, TensorBase._spec
                for name, default in _DEFAULTS.items():
                    setattr(TensorBase, name, default)
