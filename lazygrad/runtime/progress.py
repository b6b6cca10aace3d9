"""Tells a person at a terminal that a long wait is the compiler's."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from lazygrad.settings import settings

QUIET_SECONDS = 1.0  # seconds before anything shows

T = TypeVar("T")


class _Wait(threading.local):
    start: float | None = None
    is_shown = False


_wait = _Wait()


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Count the stages in a block as one wait, and erase their progress line at its end."""
    _wait.start = time.perf_counter()
    try:
        yield
    finally:
        if _wait.is_shown:
            _write("")
        _wait.start, _wait.is_shown = None, False


def counted(items: Iterable[T], total: int, stage: str) -> Iterator[T]:
    for done, item in enumerate(items):
        if (
            _wait.start is not None
            and (seconds := time.perf_counter() - _wait.start) > QUIET_SECONDS
            and _has_terminal()
        ):
            _wait.is_shown = True
            _write(f"lazygrad: {stage} kernel {done + 1} of {total} ({seconds:.0f} s)")
        yield item


def _has_terminal() -> bool:
    with contextlib.suppress(AttributeError, ValueError):  # a program may have replaced or closed it
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not settings.debug
    return False


def _write(text: str) -> None:
    """Show text after the cursor, unwrapped, and put the cursor back, so the program's own line stays whole."""
    with contextlib.suppress(OSError):
        print(f"\x1b7\x1b[?7l{text}\x1b[K\x1b[?7h\x1b8", end="", file=sys.stderr, flush=True)
