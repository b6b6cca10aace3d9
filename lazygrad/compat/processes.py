"""`torch.multiprocessing`: the standard module, and `spawn`."""

from __future__ import annotations

import multiprocessing
import multiprocessing.connection
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.core import deferred_checks
from lazygrad.distributed.run.workers import GRACE_SECONDS
from lazygrad.runtime.distributed.group import job


class ProcessException(Exception):
    def __init__(self, msg: str, error_index: int = 0, pid: int | None = None) -> None:
        super().__init__(msg)
        self.msg, self.error_index, self.pid = msg, error_index, pid


class ProcessRaisedException(ProcessException):
    """The function raised in one of the processes."""


class ProcessExitedException(ProcessException):
    """One of the processes ended with a status other than 0."""


def _call(function: Callable[..., Any], index: int, args: Sequence[Any], errors: Any) -> None:
    try:
        function(index, *args)
        deferred_checks.raise_unseen()
    except Exception:
        errors.put(traceback.format_exc()[-20_000:])  # so that it fits the pipe, which is read after the exit
        if job.world is not None:  # this rank must not wait at its exit for the others
            job.world.is_broken = True
        sys.exit(1)


class ProcessContext:
    def __init__(self, processes: list[Any], errors: list[Any]) -> None:
        self.processes, self._errors = processes, errors

    def pids(self) -> list[int]:
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None) -> bool:
        """Wait for one more process, and say whether all have ended. A failure ends the others, and is raised."""
        if running := {process.sentinel: process for process in self.processes if process.exitcode is None}:
            for sentinel in multiprocessing.connection.wait(list(running), timeout):
                running[sentinel].join()
        statuses = [process.exitcode for process in self.processes]
        if failed := [index for index, status in enumerate(statuses) if status]:
            # Ranks end with status 1 when they lose another, so one that was killed or has raised is the cause.
            self._fail(min(failed, key=lambda index: (statuses[index] > 0, self._errors[index].empty())))
        return None not in statuses

    def _fail(self, index: int) -> None:
        for process in self.processes:
            process.terminate()
        deadline = time.monotonic() + GRACE_SECONDS
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
        failed, errors = self.processes[index], self._errors[index]
        if errors.empty():
            raise ProcessExitedException(f"process {index} ended with exit code {failed.exitcode}", index, failed.pid)
        raise ProcessRaisedException(f"process {index} raised:\n{errors.get()}", index, failed.pid)


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Call `fn(i, *args)` in each of `nprocs` new processes."""
    context: Any = multiprocessing.get_context(start_method)
    errors = [context.SimpleQueue() for _ in range(nprocs)]
    processes = [context.Process(target=_call, args=(fn, i, args, errors[i]), daemon=daemon) for i in range(nprocs)]
    for process in processes:
        process.start()
    started = ProcessContext(processes, errors)
    while join and not started.join():
        pass
    return None if join else started


start_processes = spawn


def set_sharing_strategy(new_strategy: str) -> None:
    """A hint: shared memory always travels as a file descriptor."""
