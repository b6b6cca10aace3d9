"""A thread that ends the job when work for NCCL fails or takes too long.

NCCL's kernels wait for ever on a broken network, and so does the thread that waits for them, inside the driver. It
cannot be given an exception. Releasing the kernels would hand it results that were never received.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from lazygrad.runtime.cuda.side_stream import Event, SideStream
from lazygrad.runtime.distributed.errors import DistError
from lazygrad.runtime.distributed.world import World

POLL_SECONDS = 0.1


@dataclass
class _Work:
    name: str
    timeout: float
    started: float
    end: Event | None = None  # None until NCCL's call has returned


class Watchdog:
    """Polls NCCL's unfinished work. It never takes the driver's lock, which a thread that is stuck holds."""

    def __init__(self, world: World, stream: SideStream, check: Callable[[], None]) -> None:
        """`check` raises DistError if NCCL has met an error."""
        self._world, self._stream, self._check = world, stream, check
        self._unfinished: deque[_Work] = deque()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="lazygrad NCCL watchdog", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def watching(self, name: str) -> Iterator[None]:
        """Times a call of NCCL, which can block while it connects, and then the work that the call has queued."""
        work = _Work(name, self._world.timeout, time.monotonic())
        self._unfinished.append(work)
        try:
            yield
        finally:
            work.end = self._stream.mark()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        self._stream.adopt_thread()
        try:
            while not self._stopped.wait(POLL_SECONDS):
                self._poll()
        except RuntimeError as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            self._world.abort(through_mpi=False)

    def _poll(self) -> None:
        while self._unfinished and (end := self._unfinished[0].end) is not None and self._stream.has_reached(end):
            self._unfinished.popleft()
        if self._unfinished:  # otherwise nothing waits, and another rank may have closed its connections in good order
            self._check()
            oldest = self._unfinished[0]
            if time.monotonic() - oldest.started > oldest.timeout:
                raise DistError(f"rank {self._world.rank} waited {oldest.timeout:g} s for NCCL to finish {oldest.name}")
