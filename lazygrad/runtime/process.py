"""Threads, forks and shutdown: what the runtime needs to know about the process around it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import inspect
import math
import os
import signal
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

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


class _Interrupt:
    """A Ctrl-C that came during a plan, and waits until the tensors have the plan's results.

    Raised any earlier, it would leave work pending that has already overwritten its inputs.
    """

    def __init__(self) -> None:
        self.held = False
        self.handler: Any = None  # the program's, between `hold` and `release`

    def hold(self) -> None:
        """It runs in every training step, so it goes without the wrappers of `signal`, which take ten times as long."""
        is_main = threading.get_ident() == threading.main_thread().ident
        if is_main and self.handler is None and callable(handler := _signal.getsignal(_signal.SIGINT)):
            self.handler = handler
            _signal.signal(_signal.SIGINT, self._note)

    def release(self) -> None:
        if threading.get_ident() == threading.main_thread().ident:
            handler, self.handler = self.handler, None
            _signal.signal(_signal.SIGINT, handler)

    def would_raise(self) -> bool:
        """Whether the program leaves Ctrl-C to Python."""
        return (self.handler or signal.getsignal(signal.SIGINT)) is signal.default_int_handler

    def _note(self, number: int, frame: object) -> None:
        self.held = True

    def deliver(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self.held = False
            if callable(handler := signal.getsignal(signal.SIGINT)):
                handler(signal.SIGINT, inspect.currentframe())


interrupt = _Interrupt()


def fork_safe_lock() -> threading.RLock:
    """A lock that a forked child finds open, even if another of its parent's threads held it."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def keep_forever(value: object) -> None:
    """Never free `value`, not even when the interpreter shuts down."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def fail_at_exit() -> None:
    """Make the exit status 1, from a handler that runs at exit. Python still closes its files first."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def usable_cores(root: Path = Path("/")) -> int:
    """Those in the affinity mask, up to what a container may keep busy. More threads than that would be throttled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min([cores, *map(_quota, _control_groups(root))]))


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's groups and their ancestors. A container sees its own group as the top one."""
    with contextlib.suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # version 2 names none
                group = Path(path.lstrip("/"))
                for mount in {controllers, "cpu" if controllers else ""}:
                    yield from (root / "sys/fs/cgroup" / mount / x for x in (group, *group.parents))


def _quota(group: Path) -> float:
    """In cores. A group without a limit gives "max" in version 2, and -1 in version 1."""
    for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf


def _open_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]  # as `logging` does for its own locks


os.register_at_fork(after_in_child=_open_locks)
