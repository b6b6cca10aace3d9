"""Runs the module calls whose output a profiled block drops, since a profile of `model(x)` is meant to time them.

An output is not held while the program has it, because that would change what the plans store.
"""

from __future__ import annotations

import weakref
from functools import partial
from itertools import chain
from typing import Any

from lazygrad.core.base import Storage, mode
from lazygrad.engine import recorder
from lazygrad.engine.record.lazy import Lazy
from lazygrad.tensors.state import tensors_in


class DroppedOutputs:
    """Watches this thread's module calls, from its creation until `stop`."""

    def __init__(self) -> None:
        self._tape = recorder.thread.tape
        self._watched: list[weakref.ref[Any]] = []  # a callback is called only while its reference lives
        self._unread: list[Lazy] = []
        self._tape.after_module.append(self._watch)

    def _watch(self, output: Any) -> None:
        """Called with the output of each outermost module call."""
        if self._tape.trace is None and not mode.levels:
            self.run()
            self._watched += [weakref.ref(x, partial(self._keep_if_unread, x._storage)) for x in tensors_in(output)]

    def run(self) -> None:
        """Compute what has been dropped so far. Each module call does so, as equal calls in one plan would merge."""
        if self._unread:
            unread, self._unread = self._unread, []
            recorder.flush(unread, extra_outputs=False)

    def _keep_if_unread(self, storage: Storage, _: object) -> None:
        value, calls = storage.value, (ref() for ref in chain(reversed(self._tape.recent), self._tape.older))
        if value.buffer is None and not value.deferred and not any(x and value in x.inputs for x in calls):
            self._unread.append(value)

    def stop(self) -> None:
        self._tape.after_module.remove(self._watch)
        self._watched, self._unread = [], []
