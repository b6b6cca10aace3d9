"""The protocol by which the library reports to `jit` and `export` while they run a function."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

from lazygrad.core.base import Edge, Storage, TensorBase
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.recorder import thread


class Tracer:
    """Receives what a traced function does besides recording calls.

    The methods here are the behaviour of untraced code, so a caller need not ask whether there is a trace:
    `current_tracer().repeat(action)` simply runs the action when there is none.
    """

    is_listening = False  # False while the tracer runs code of its own, which is no part of the function
    why_unreadable = ""  # the error message for a read of a tensor's values
    made: Container[int] = ()  # the ids of the tensors that the function has made, whose reads are not reported

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        before, self.is_listening = self.is_listening, False
        try:
            yield
        finally:
            self.is_listening = before

    def repeat(self, action: Callable[..., Any], *arguments: Any) -> None:
        """Change Python's state by calling `action`, now and in each replay."""
        action(*arguments)

    def draw(self, action: Callable[[], Sequence[Any]]) -> Sequence[Any]:
        """The numbers that `action` gives, such as a random key. Each replay calls it for new ones."""
        return action()

    def guard(self, reader: Callable[[], Any], value: Any) -> None:
        """Allow a replay only while `reader()` gives `value`."""

    def refuse(self, reason: str) -> None:
        """Finish this call as one plan, but never replay it."""

    def give_up(self, reason: str) -> None:
        """Stop tracing, and run the rest of this call as plain Python."""

    def on_flush(self) -> None:
        """The function asked for its pending work to run, which has to wait until it returns."""

    def on_upload(self, value: Lazy) -> None:
        """The function made a tensor from data on the host."""

    def on_tensor_read(self, x: TensorBase, name: str) -> Any:
        """A field of a tensor that is not in `made` is about to be read. Returns a value to read instead, or None."""

    def on_tensor_write(self, x: TensorBase, name: str, value: Any) -> None:
        """A field of a tensor is about to be set."""

    def on_attribute(self, owner: Watched, name: str, is_own: bool, frame: FrameType) -> bool:
        """`frame` looks up an attribute of `owner` or of its class. Returns whether to pass it through `_shown_to`."""
        return False

    def on_member(self, owner: Watched, name: str, frame: FrameType) -> None:
        """`frame` looks up a name in the registries of `owner`, such as a module's `_parameters`."""

    def on_offset_read(self, x: TensorBase) -> None:
        """Python is learning where a view starts in its storage."""

    def on_shared_write(self, storage: Storage) -> None:
        """A storage that NumPy or another process may reach is about to be written."""

    def on_gradient(self, roots: Sequence[Edge], inputs: Sequence[TensorBase]) -> None:
        """A backward pass for chosen inputs is about to start."""

    def on_setting_read(self, group: dict[str, Any], name: str) -> None:
        """The function reads an item of an optimizer's parameter group."""

    def on_setting_write(self, group: dict[str, Any], name: str) -> None:
        """The function sets such an item, by `repeat`."""

    def on_scheduler_step(self, scheduler: Any) -> None:
        """The function steps a scheduler, by `repeat`. That may change any setting of its optimizer."""


_UNTRACED = Tracer()
tracing: list[None] = []  # an item for each trace of any thread. To test it is quicker than to call `is_tracing`.


def current_tracer(even_suspended: bool = False) -> Tracer:
    """This thread's tracer, or one that ignores everything if there is none or it is suspended."""
    tracer = thread.tape.trace
    return tracer if tracer is not None and (tracer.is_listening or even_suspended) else _UNTRACED


def is_tracing() -> bool:
    """Whether this thread is inside a traced function, where no value can be computed or waited for."""
    return thread.tape.trace is not None


class Watched:
    """An object whose attributes lazygrad's own code reads during a step, such as a module or an optimizer.

    `jit` learns of the program's reads from its source. It learns of these from `Tracer.on_attribute`.
    """

    # Whether reading one attribute guards them all, and `_guarded_tables`. A module guards only those read.
    _is_guarded_whole = True
    # The attributes that are dicts of further attributes. The `__getattr__` that reads them calls `report_member`.
    _lazygrad_registries: tuple[str, ...] = ()

    def _is_scratch(self, name: str, value: Any) -> bool:
        """Whether the attribute is a private table, which is guarded only if `_guarded_tables` lists it."""
        return self._is_guarded_whole and name.startswith("_") and isinstance(value, dict | set)

    def _guarded_tables(self) -> Iterable[Any]:
        """The lists and dicts inside it whose items are guarded too."""
        return ()

    def _shown_to(self, tracer: Tracer, name: str, attribute: Any) -> Any:
        """What a traced function gets in place of an attribute."""
        return attribute


def report_member(owner: Watched, name: str) -> dict[str, Any]:
    """Report that a member is looked up. Returns the owner's `__dict__`, a plain read of which would guard it whole."""
    if (tracer := current_tracer()).is_listening:
        with tracer.suspended():
            tracer.on_member(owner, name, sys._getframe(1).f_back or sys._getframe(1))
    return object.__getattribute__(owner, "__dict__")


def registries_of(owner: Watched) -> dict[str, dict[str, Any]]:
    own = vars(owner)
    return {key: own[key] for key in type(owner)._lazygrad_registries if key in own}
