"""Runs the module calls whose output a profiled block drops, since a profile of `model(x)` is meant to time them.

An output is not held while the program has it, because that would change what the plans store.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from lazygrad.core.base import Storage, mode
from lazygrad.engine import recorder
from lazygrad.engine.flush.storage import is_free
from lazygrad.engine.record.lazy import Lazy
from lazygrad.tensors.state import tensors_in


class DroppedOutputs:
    """Watches this thread's module calls, from its creation until `stop`."""

    def __init__(self) -> None:
        self._tape = recorder.thread.tape
        self._watched: list[weakref.ref[Any]] = []  # a callback is called only while its reference lives
        self._unread: dict[object, list[Lazy]] = {}  # the dropped values of each module call
        self._tape.after_module.append(self._watch)

    def stop(self) -> None:
        self._tape.after_module.remove(self._watch)
        self._watched, self._unread = [], {}

    def run(self) -> None:
        """Compute what has been dropped so far, a module call at a time. In one plan, equal calls would be merged."""
        while self._unread:
            recorder.flush(self._unread.pop(next(iter(self._unread))), extra_outputs=False)

    def _watch(self, output: Any) -> None:
        if self._tape.trace is None and not mode.levels:
            self.run()
            call = object()
            self._watched += [weakref.ref(x, partial(self._dropped, call, x._storage)) for x in tensors_in(output)]

    def _dropped(self, call: object, storage: Storage, _: object) -> None:
        """Keep the value of a tensor that has died, unless it has been computed or a later call reads it."""
        value = storage.value
        if value.buffer is None and not value.deferred and not self._is_read(value):
            self._unread.setdefault(call, []).append(value)

    def _is_read(self, value: Lazy) -> bool:
        """Whether a pending call computes from the value or from a view of it. The output may itself be such a view."""
        views = {value}
        for ref in self._tape.older + self._tape.recent:
            if (x := ref()) is not None and not views.isdisjoint(x.inputs):
                if not is_free(x):
                    return True
                views.add(x)
        return False
