"""Names for stretches of a program."""

from __future__ import annotations

import contextlib
import time

from lazygrad.engine.record.lazy import next_serial
from lazygrad.runtime import activity


class record_function(contextlib.ContextDecorator):
    """Names a block or a function in any profile that is running. It runs no pending work, so it splits no kernel."""

    def __init__(self, name: str, args: str | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f"record_function takes a name, not {type(name).__name__}")
        self.name, self.args = name, args
        self._starts: list[tuple[float, int]] = []

    def _recreate_cm(self) -> record_function:
        return record_function(self.name, self.args)  # a decorated function may run in several threads

    def __enter__(self) -> record_function:
        self._starts.append((time.perf_counter(), next_serial()))
        return self

    def __exit__(self, *exception: object) -> None:
        start, first = self._starts.pop()
        details = {} if self.args is None else {"args": str(self.args)}
        activity.ended("range", self.name, start, serials=range(first, next_serial()), **details)
