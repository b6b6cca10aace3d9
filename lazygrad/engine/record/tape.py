"""The state of recording, of which each thread has its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import ref

if TYPE_CHECKING:
    from lazygrad.core.tracer import Tracer
    from lazygrad.engine.memory.remat import RematRecorder
    from lazygrad.engine.record.lazy import Lazy
    from lazygrad.engine.record.sites import Site


class Tape:
    """What one thread has recorded. It refers to values weakly, so calls that the program drops never run."""

    def __init__(self) -> None:
        self.recent: list[ref[Lazy]] = []  # recorded since the last flush
        self.older: list[ref[Lazy]] = []  # recorded before it, and left pending
        self.gradients: list[ref[Lazy]] = []  # of the last backward pass
        self.is_walking = False  # whether code that follows pending calls is running, so that no flush may start
        self.doubtful: list[ref[Any]] = []  # the leaves of that pass and of those inside it, if a check was open
        self.state: list[ref[Lazy]] = []  # the pending values of parameters and buffers
        self.state_limit = 0  # the length at which to prune that list
        self.new_bytes = 0  # in buffers made since the size of the pending work was last checked
        # For `overlap.py`: whether a GPU's value was read since the last backward pass, and in the step before it.
        self.has_read = self.had_read = True
        self.was_split: bool | None = None  # whether the last step's forward pass was launched alone, if there was one
        self.is_ahead = False  # whether the GPU may still be running the last step
        self.expects_backward = False  # a module has been called with gradients on, since the last backward pass
        self.module_depth = 0  # how many module calls are running
        self.site: Site | None = None  # of all calls while a built-in layer runs, so that none searches the stack
        self.after_module: list[Callable[[Any], None]] = []  # hooks that get the output of each outermost module call
        self.remat_recorders: list[RematRecorder] = []  # of the checkpointed functions that are running
        self.before_flush: list[Callable[[Tape], None]] = []  # hooks that must see calls before buffers replace them
        self.effect_token: Lazy | None = None  # what the last collective gave. See `effects.py`.
        self.trace: Tracer | None = None  # while `jit` or `export` runs a function. Nothing is computed meanwhile.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tape = Tape()


thread = _Thread()
