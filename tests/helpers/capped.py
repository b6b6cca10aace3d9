"""Caps on memory and time, for tests of what must be refused before it uses either up."""

import contextlib
import mmap
import resource
import signal
from pathlib import Path


class OverTheCap(BaseException):
    """No handler for errors takes it for a refusal."""


@contextlib.contextmanager
def limited(kind, amount):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (amount, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def capped(memory=True, seconds=20):
    """At most a GiB more of data, and so much CPU time. A GPU's driver cannot work under the cap on memory."""

    def stop(number, frame):
        raise OverTheCap(f"it has taken {seconds} s of CPU time")

    data = int(Path("/proc/self/statm").read_text().split()[5]) * mmap.PAGESIZE
    handler = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        with limited(resource.RLIMIT_DATA, data + (1 << 30)) if memory else contextlib.nullcontext():
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
