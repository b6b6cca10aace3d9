"""Threads, forks and shutdown: what the runtime needs to know about the process around it."""

from __future__ import annotations

import ctypes
import os
import threading
import weakref

_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()


class ForkGuard:
    """Stands for a GPU driver, whose threads and state do not survive `fork`."""

    def __init__(self, driver: str) -> None:
        self.driver = driver
        self.started = False
        self.forked = False
        os.register_at_fork(after_in_child=self._note_fork)

    def check(self) -> None:
        if self.forked:
            raise RuntimeError(
                f"{self.driver} cannot work in this process, which was forked after its parent had started "
                f'{self.driver}. Use the "spawn" start method of multiprocessing, or the "cpu" device.'
            )

    def _note_fork(self) -> None:
        self.forked = self.started


def fork_safe_lock() -> threading.RLock:
    """A lock that a forked child finds open, even if another of its parent's threads held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def keep_forever(value: object) -> None:
    """Never free `value`, not even when the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _open_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]  # as `logging` does for its own locks


os.register_at_fork(after_in_child=_open_locks)
