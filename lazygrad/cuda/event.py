"""Marks in a program, for timing it."""

from __future__ import annotations

import time

from lazygrad import execution
from lazygrad.engine import recorder


class Event:
    """Recording one launches the pending work that the program holds, and waits for it. So it is complete at once."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> None:
        if interprocess:
            raise NotImplementedError("Event: interprocess=True is not supported")
        self._timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: None = None) -> None:
        self.wait(stream)
        recorder.flush_held()
        execution.synchronize()
        self._seconds = time.perf_counter()

    def wait(self, stream: None = None) -> None:
        if stream is not None:
            raise NotImplementedError("Event: `stream` is not supported")

    def synchronize(self) -> None:
        """There is nothing left to wait for."""

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds, by the host's clock."""
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with enable_timing=True")
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be recorded before their elapsed time is known")
        return (end_event._seconds - self._seconds) * 1000
