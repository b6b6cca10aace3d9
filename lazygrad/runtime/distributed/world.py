"""This process among those that mpiexec started: joining them, agreeing with them, and ending the job.

Before any exchange, every rank tells all others what it is about to do, and so does a rank that exits. So ranks that
disagree all get an error, and none enters an exchange that another will never join.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from lazygrad.runtime.extras import install_command

LAUNCHED = "LAZYGRAD_LAUNCHED"  # a variable by which `lazygrad launch` tells a process that it is a rank
EXIT = "the end of its program"
INTENT_BYTES = 192
SPIN_SECONDS = 0.02  # a longer wait sleeps, so that it leaves the core to the rank that is late
LAST_WORDS_SECONDS = 0.3  # mpiexec drops the output that it has not forwarded by the time of an abort


class DistError(RuntimeError):
    """The ranks of a job have disagreed, or an exchange between them has failed."""


class World:
    def __init__(self) -> None:
        self.mpi = _import_mpi()
        self.rank, self.size = self.mpi.COMM_WORLD.rank, self.mpi.COMM_WORLD.size
        _check_launcher(os.environ, self.size)
        self.comm = self.mpi.COMM_WORLD.Dup()  # the program may use MPI too
        host = self.comm.Split_type(self.mpi.COMM_TYPE_SHARED, key=self.rank)
        self.local_rank, self.local_size = host.rank, host.size
        host.Free()
        self.pid = os.getpid()
        self.takes_any_thread = self.mpi.Query_thread() >= self.mpi.THREAD_SERIALIZED  # a lock makes them take turns
        self.is_broken = False  # an exchange was left half done, so no other can follow
        self.timeout = math.inf  # in seconds, of the exchange that was last agreed on
        self._abandoned: list[Any] = []  # requests that timed out. MPI may still write to the memory that they hold.
        self._intents = bytearray(INTENT_BYTES * self.size)

    def agree(self, intent: str, timeout: float) -> None:
        """Wait until every rank has said what it does next, and raise unless all say this."""
        if os.getpid() != self.pid:
            raise DistError(f"a forked process, such as a DataLoader's worker, cannot take part in {intent}")
        if not (self.takes_any_thread or self.mpi.Is_thread_main()):
            raise DistError(f"this MPI library takes calls only from the thread that started it, so not {intent} here")
        own, self.timeout = _encoded(intent), timeout
        with self.exchanging():
            if not _finishes(self.comm.Iallgather(own, self._intents), timeout):
                raise DistError(f"rank {self.rank} waited {timeout:g} s for the other ranks to reach {intent}")
        if self._intents != own * self.size:
            raise DistError(_disagreement(self._intents))

    def wait(self, request: Any) -> None:
        """Poll a request to its end. MPI's own wait would not yield a core that ranks share."""
        deadline = time.monotonic() + self.timeout
        while not request.Test():
            if time.monotonic() > deadline:
                self._abandoned.append(request)
                raise DistError(f"rank {self.rank} waited {self.timeout:g} s for MPI to finish a transfer")
            os.sched_yield()

    @contextlib.contextmanager
    def exchanging(self) -> Iterator[None]:
        if self.is_broken:
            raise DistError("an earlier exchange between the ranks was left unfinished, so the job cannot go on")
        self.is_broken = True
        yield
        self.is_broken = False

    def leave(self) -> None:
        """Wait for every rank to exit. There is no limit, since one may go on working alone for long."""
        self.agree(EXIT, math.inf)

    def abort(self, through_mpi: bool = True) -> NoReturn:
        """End every process of the job. The cause has been printed.

        A thread that may not call MPI ends only this process, on which mpiexec ends the others.
        """
        with contextlib.suppress(OSError, ValueError):  # the program may have closed them
            sys.stdout.flush()
            print(f"lazygrad: rank {self.rank} of {self.size} failed, so the job ends.", file=sys.stderr, flush=True)
        time.sleep(LAST_WORDS_SECONDS)
        if through_mpi and not self.mpi.Is_finalized():
            self.mpi.COMM_WORLD.Abort(1)
        os._exit(1)


def launch_command(ranks: int | str) -> str:
    script = sys.argv[0] if sys.argv and os.path.isfile(sys.argv[0]) else "script.py"
    return f"lazygrad launch --nproc-per-node {ranks} {script}"


def _import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:  # mpi4py raises RuntimeError if it finds no MPI library
        reason = str(error).partition("\n")[0]
        raise RuntimeError(
            f"lazygrad.distributed needs mpi4py and an MPI library ({reason}). "
            f"Install them with: {install_command('distributed')}."
        ) from error
    return MPI


def _check_launcher(environment: Mapping[str, str], size: int) -> None:
    """Raise if the launcher started processes that MPI does not know of. Each would train a model of its own."""
    for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if environment.get(name, str(size)) != str(size):
            raise RuntimeError(
                f"mpiexec started {environment[name]} processes, but MPI sees {size}: that mpiexec belongs to another "
                "MPI library than the one that mpi4py loaded. Use that library's mpiexec, or: "
                + launch_command(environment[name])
            )
    if (wanted := environment.get("WORLD_SIZE", str(size))) != str(size):
        raise RuntimeError(
            f"WORLD_SIZE is {wanted}, but MPI sees {size}. lazygrad's ranks find each other through MPI, so torchrun "
            f"cannot start them. Use: {launch_command(wanted)}"
        )


def _finishes(request: Any, timeout: float) -> bool:
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if waited > timeout:
            return False
        if waited < SPIN_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 100, 0.01))
    return True


def _encoded(intent: str) -> bytes:
    text = intent.encode()
    if len(text) > INTENT_BYTES:
        text = text[: INTENT_BYTES - 12] + b"... %08x" % zlib.crc32(text)
    return text.ljust(INTENT_BYTES)


def _disagreement(intents: bytearray) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, start in enumerate(range(0, len(intents), INTENT_BYTES)):
        ranks.setdefault(intents[start : start + INTENT_BYTES].decode(errors="replace").rstrip(), []).append(rank)
    lines = [
        f"rank {first} {f'and {len(others)} more are' if others else 'is'} at {intent}"
        for intent, (first, *others) in ranks.items()
    ]
    return "\n  ".join(["the ranks must make the same collective calls in the same order, but", *lines])
