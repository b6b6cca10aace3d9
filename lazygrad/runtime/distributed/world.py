"""This process among the ranks of its job: joining them, agreeing with them, and ending the job.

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
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from lazygrad.runtime.distributed import joining
from lazygrad.runtime.distributed.errors import DistError
from lazygrad.runtime.distributed.rendezvous import Meeting

LAUNCHED = "LAZYGRAD_LAUNCHED"  # a variable by which `lazygrad launch` tells a process that it is a rank
EXIT = "the end of its program"
INTENT_BYTES = 192
FAREWELL = 0  # the tag of the empty message that a rank sends to all others when it exits
SPIN_SECONDS = 0.02  # a longer wait sleeps, so that it leaves the core to the rank that is late
LAST_WORDS_SECONDS = 0.3  # mpiexec drops the output that it has not forwarded by the time of an abort


class Team:
    """Ranks that exchange among themselves. `rank` counts within them, and `ranks` has their numbers in the world."""

    def __init__(self, world: World, comm: Any, ranks: Sequence[int]) -> None:
        self.world, self.comm, self.ranks = world, comm, tuple(ranks)
        self.rank, self.size = comm.rank, comm.size
        self._own, self._intents = b"", bytearray(INTENT_BYTES * self.size)

    def agree(self, intent: str, timeout: float) -> None:
        """Wait until every rank has said what it does next, and raise unless all say this."""
        world = self.world
        world.check_caller(intent)
        world.timeout = timeout
        with world.exchanging():
            if not finishes(self.announce(intent).Test, timeout):
                raise DistError(f"rank {world.rank} waited {timeout:g} s for the other ranks to reach {intent}")
        self.check_agreement()

    def announce(self, intent: str) -> Any:
        self._own = _encoded(intent)
        return self.comm.Iallgather(self._own, self._intents)

    def check_agreement(self) -> None:
        if self._intents != self._own * self.size:
            raise DistError(_disagreement(self._intents, self.ranks))


class World:
    def __init__(self, invitation: joining.Invitation | None = None) -> None:
        """Without an invitation, the ranks are those that MPI knows of from the start."""
        self.meeting: Meeting | None
        comm, self.meeting = (None, None) if invitation is None else joining.join(invitation)
        self.mpi = joining.import_mpi()
        self.local_rank = self.local_size = None  # MPI knows them only of ranks that were started together
        if comm is None:
            _check_launcher(os.environ, self.mpi.COMM_WORLD.size)
            comm = self.mpi.COMM_WORLD.Dup()  # the program may use MPI too
            host = comm.Split_type(self.mpi.COMM_TYPE_SHARED, key=comm.rank)
            self.local_rank, self.local_size = host.rank, host.size
            host.Free()
        self.comm, self.rank, self.size = comm, comm.rank, comm.size
        self.teams = [Team(self, comm, range(self.size))]  # the first has all ranks
        self.pid = os.getpid()
        self.takes_any_thread = self.mpi.Query_thread() >= self.mpi.THREAD_SERIALIZED  # a lock makes them take turns
        self.is_broken = False  # an exchange was left half done, so no other can follow
        self.timeout = math.inf  # in seconds, of the exchange that was last agreed on
        self._abandoned: list[Any] = []  # requests that timed out. MPI may still write to the memory that they hold.

    def split(self, ranks: Sequence[int]) -> Team | None:
        """A team of these ranks in this order, or None on the others. All ranks must ask together."""
        if self.rank not in ranks:
            self.comm.Split(self.mpi.UNDEFINED)
            return None
        self.teams.append(Team(self, self.comm.Split(0, ranks.index(self.rank)), ranks))
        return self.teams[-1]

    def check_caller(self, intent: str) -> None:
        if os.getpid() != self.pid:
            raise DistError(f"a forked process, such as a DataLoader's worker, cannot take part in {intent}")
        if not (self.takes_any_thread or self.mpi.Is_thread_main()):
            raise DistError(f"this MPI library takes calls only from the thread that started it, so not {intent} here")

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
        """Wait for every rank to exit. There is no limit, since one may go on working alone for long.

        Another rank may be waiting for this one in any team, or for a message, so all of those are told.
        """
        others = [rank for rank in range(self.size) if rank != self.rank]
        with self.exchanging():
            farewells = [self.comm.Isend(b"", rank, FAREWELL) for rank in others]
            unheard = {team: team.announce(EXIT) for team in self.teams}

            def all_have_left() -> bool:
                for team in [team for team, request in unheard.items() if request.Test()]:
                    team.check_agreement()
                    del unheard[team]
                return not unheard

            finishes(all_have_left, math.inf)
            farewells += [self.comm.Irecv(bytearray(), rank, FAREWELL) for rank in others]
            finishes(lambda: self.mpi.Request.Testall(farewells), math.inf)

    def has_left(self, rank: int) -> bool:
        return self.comm.Iprobe(rank, FAREWELL)

    def abort(self, through_mpi: bool = True) -> NoReturn:
        """End every process of the job. The cause has been printed.

        A thread that may not call MPI ends only this process, on which mpiexec ends the others. Ranks that have met at
        a rendezvous notice that by themselves.
        """
        with contextlib.suppress(OSError, ValueError):  # the program may have closed them
            sys.stdout.flush()
            print(f"lazygrad: rank {self.rank} of {self.size} failed, so the job ends.", file=sys.stderr, flush=True)
        time.sleep(LAST_WORDS_SECONDS)
        if through_mpi and self.meeting is None and not self.mpi.Is_finalized():
            self.mpi.COMM_WORLD.Abort(1)
        os._exit(1)


def launch_command(ranks: int | str) -> str:
    script = sys.argv[0] if sys.argv and os.path.isfile(sys.argv[0]) else "script.py"
    return f"lazygrad launch --nproc-per-node {ranks} {script}"


def _check_launcher(environment: Mapping[str, str], size: int) -> None:
    """Raise if the launcher started processes that MPI does not know of. Each would train a model of its own."""
    for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):
        if environment.get(name, str(size)) != str(size):
            raise RuntimeError(
                f"mpiexec started {environment[name]} processes, but MPI sees {size}: that mpiexec belongs to another "
                "MPI library than the one that mpi4py loaded. Use that library's mpiexec, or: "
                + launch_command(environment[name])
            )
    if joining.is_managed(environment) and (wanted := environment.get("WORLD_SIZE", str(size))) != str(size):
        raise RuntimeError(f"WORLD_SIZE is {wanted}, but mpiexec started {size}. Use: {launch_command(wanted)}")


def finishes(is_done: Callable[[], bool], timeout: float) -> bool:
    start = time.monotonic()
    while not is_done():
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


def _disagreement(intents: bytearray, members: Sequence[int]) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, start in zip(members, range(0, len(intents), INTENT_BYTES), strict=True):
        ranks.setdefault(intents[start : start + INTENT_BYTES].decode(errors="replace").rstrip(), []).append(rank)
    lines = [
        f"rank {first} {f'and {len(others)} more are' if others else 'is'} at {intent}"
        for intent, (first, *others) in ranks.items()
    ]
    return "\n  ".join(["the ranks must make the same collective calls in the same order, but", *lines])
