"""Signals, forks, shutdown and cores: what the runtime needs from the process around it.

This is the only module that replaces a program's signal handlers. Python runs a handler between any two instructions,
and one that reads a tensor in the middle of a plan would find it half updated. So `interrupt.hold` swaps in a handler
that only notes the signal, and `interrupt.resume` puts the program's back and calls it. It uses `_signal`, the C module
under `signal`, whose wrappers would cost microseconds in every flush.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import inspect
import math
import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_lost_drivers: set[str] = set()


# The signals on which programs save a checkpoint or give up, and their handlers in a program that sets none.
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGTSTP", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGVTALRM", "SIGXCPU"
_SIGNALS = tuple(int(signal.Signals[name]) for name in _NAMES)
_UNHANDLED = (signal.default_int_handler, *[_signal.SIG_DFL] * (len(_SIGNALS) - 1))


class ForkGuard:
    """Refuses a GPU driver in a forked child, since its threads and state do not survive. `driver` is the backend."""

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
        if self.forked:
            _lost_drivers.add(self.driver.lower())


def is_lost(device: str) -> bool:
    """Whether the device of that name cannot work in this process, because it was started before a fork."""
    return bool(_lost_drivers) and device.partition(":")[0] in _lost_drivers


class _Interrupt:
    """Signals that came during a plan, and wait until the tensors have the plan's results.

    Any earlier, Ctrl-C would leave work pending that has already overwritten its inputs, and a program's own handler
    that saves a checkpoint would run that work a second time.
    """

    def __init__(self) -> None:
        self.held = False
        self.handler: dict[int, Any] | None = None  # the program's, by signal, between `hold` and `release`
        self._waiting: list[int] = []

    def hold(self, may_raise: bool = False) -> None:
        """Defer signals until `resume`. With `may_raise`, Python's own handler of Ctrl-C stays, and can still raise."""
        handlers = tuple(map(_signal.getsignal, _SIGNALS))
        if (may_raise and handlers == _UNHANDLED) or not _is_main_thread():
            return
        held = self.handler or {}
        for number, handler in zip(_SIGNALS, handlers[:1] if handlers == _UNHANDLED else handlers):  # noqa: B905
            if callable(handler) and number not in held and not (may_raise and handler is signal.default_int_handler):
                held[number], self.handler = handler, held
                _signal.signal(number, self._note)
                self.handler = held  # the handler may have run just then, and ended a flush of its own

    def release(self) -> None:
        """Put the program's handlers back. The signals that have waited stay noted."""
        if self.handler is not None and _is_main_thread():
            try:
                for number, handler in reversed([*self.handler.items()]):
                    _signal.signal(number, handler)
            except BaseException:  # from a handler that is back in place
                self.release()
                raise
            self.handler = None

    def resume(self) -> None:
        """Give the program its handlers back, and the signals that have waited."""
        if self.handler is not None:
            self.release()
        if self.held:
            self.deliver()

    @contextlib.contextmanager
    def insisting(self) -> Iterator[None]:
        """Make sure that a Ctrl-C ends the block, even if a finalizer drops it or NumPy makes another error of it."""
        if not _is_main_thread() or _signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        raised: list[KeyboardInterrupt] = []

        def handler(number: int, frame: object) -> None:
            raised.append(KeyboardInterrupt())
            raise raised[-1]

        try:
            _signal.signal(signal.SIGINT, handler)
            yield
        finally:
            _signal.signal(signal.SIGINT, signal.default_int_handler)
            if raised:
                raise raised.pop() from None

    def would_raise(self) -> bool:
        """Whether the program leaves Ctrl-C to Python."""
        return (self.handler or {}).get(signal.SIGINT, signal.getsignal(signal.SIGINT)) is signal.default_int_handler

    def _note(self, number: int, frame: object) -> None:
        self.held = True
        self._waiting.append(number)

    def note_ctrl_c(self) -> None:
        """Note a Ctrl-C that native code has taken, to be delivered with the other signals."""
        self._note(signal.SIGINT, None)

    def deliver(self) -> None:
        """Call the program's handler for each signal that has waited."""
        if _is_main_thread() and self.handler is None:
            waiting, self._waiting, self.held = self._waiting, [], False
            with contextlib.ExitStack() as handlers:  # each runs, even if an earlier one raises
                for number in reversed(dict.fromkeys(waiting)):
                    if callable(handler := signal.getsignal(number)):
                        handlers.callback(handler, number, inspect.currentframe())


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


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


def fail_now() -> None:
    """End a child process with status 1."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


@contextlib.contextmanager
def short_switch_interval() -> Iterator[None]:
    """Let threads that make many short native calls get the GIL back soon. By default each waits 5 ms for it."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(min(before, 2e-4))
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores in the affinity mask, up to a container's quota. More threads than that would be throttled."""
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
    """A control group's CPU quota, in cores. One without a limit gives "max" in version 2, and -1 in version 1."""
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
