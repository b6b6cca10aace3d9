"""Events on the host, such as compiles, copies and launches, which the profiler listens to."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple


class Activity(NamedTuple):
    kind: str
    name: str
    start: float  # by `time.perf_counter`
    end: float
    thread: int
    details: dict[str, Any]


listeners: list[Callable[[Activity], None]] = []


def ended(kind: str, name: str, start: float, **details: Any) -> None:
    for listener in tuple(listeners):
        listener(Activity(kind, name, start, time.perf_counter(), threading.get_native_id(), details))
