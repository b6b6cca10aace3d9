"""The processes of one host's ranks: starting them, passing on their output, and ending them."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO, Any

from lazygrad.distributed.run.options import JobSpec
from lazygrad.runtime.distributed.joining import MANAGER_PREFIXES

GRACE_SECONDS = 15  # between asking a rank to end and killing it


class ChildFailedError(Exception):
    """A rank has ended with a status other than 0."""


class SignalException(Exception):
    """The launcher has got a signal, and has ended its ranks."""

    def __init__(self, msg: str, sigval: signal.Signals) -> None:
        super().__init__(msg)
        self.sigval = sigval


class Workers:
    """Each rank has a session of its own, so that whatever it has started can be ended with it."""

    def __init__(self, spec: JobSpec, logs: Path) -> None:
        self._spec, self._logs = spec, logs
        self._processes: dict[str, subprocess.Popen[bytes]] = {}  # by rank
        self._copiers: list[threading.Thread] = []

    def start(self, local_rank: int, variables: dict[str, str]) -> None:
        # A launcher that srun or mpiexec started is their process. Its ranks are not.
        inherited = {name: x for name, x in os.environ.items() if not name.startswith(MANAGER_PREFIXES)}
        streams, files = self._spec.streams, contextlib.ExitStack()
        is_shown, targets, teed = local_rank in streams.shown, dict[str, Any](), {}
        with files:
            for mask, name in ((1, "stdout"), (2, "stderr")):
                path = self._logs / str(local_rank) / f"{name}.log"
                if mask & (streams.teed[local_rank] | streams.redirected[local_rank]):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    if is_shown and mask & streams.teed[local_rank]:
                        targets[name], teed[name] = subprocess.PIPE, path
                    else:
                        targets[name] = files.enter_context(path.open("wb"))
                elif not is_shown:
                    targets[name] = subprocess.DEVNULL
            process = subprocess.Popen(self._spec.command, env=inherited | variables, start_new_session=True, **targets)
        self._processes[variables["RANK"]] = process
        for name, path in teed.items():
            arguments = getattr(process, name), path, getattr(sys, name), f"[{self._spec.role}{local_rank}]:"
            self._copiers.append(threading.Thread(target=_tee, args=arguments, daemon=True))
            self._copiers[-1].start()

    def have_finished(self) -> bool:
        """Whether all ranks have ended well. Raises if any has failed."""
        statuses = {rank: process.poll() for rank, process in self._processes.items()}
        if failures := [_ending(rank, status) for rank, status in statuses.items() if status]:
            raise ChildFailedError(", ".join(failures))
        return None not in statuses.values()

    def stop(self, how: signal.Signals) -> None:
        running = [process for process in self._processes.values() if process.poll() is None]
        deadline = time.monotonic() + GRACE_SECONDS
        try:
            _signal(running, how)
            for process in running:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
        finally:  # a second Ctrl-C does not wait
            _signal([process for process in running if process.poll() is None], signal.SIGKILL)
        for process in running:
            process.wait()
        for copier in self._copiers:
            copier.join(1)  # a child of the rank may still hold the pipe


def _signal(processes: list[subprocess.Popen[bytes]], how: signal.Signals) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, how)


def _ending(rank: str, status: int) -> str:
    return f"rank {rank} was ended by signal {-status}" if status < 0 else f"rank {rank} exited with status {status}"


def _tee(pipe: IO[bytes], path: Path, console: IO[str], prefix: str) -> None:
    with pipe, path.open("wb", buffering=0) as log:
        for line in pipe:
            log.write(line)
            with contextlib.suppress(OSError):  # the rank would block on a pipe that nothing empties
                console.write(prefix + line.decode(errors="replace"))
                console.flush()
