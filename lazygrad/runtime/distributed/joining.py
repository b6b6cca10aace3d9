"""Starts MPI, and joins processes that mpiexec did not start into one communicator."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from lazygrad.runtime.distributed import pmi
from lazygrad.runtime.distributed.errors import DistError
from lazygrad.runtime.distributed.rendezvous import Address, Hello, Meeting, meet
from lazygrad.runtime.extras import install_command

MODULE = "mpi4py.MPI"
MANAGER_PREFIXES = ("PMI_", "PMIX_", "OMPI_COMM_WORLD_")  # of the variables by which mpiexec and srun reach MPI
CONNECT_SECONDS = 120  # for MPI to connect ranks that have all met


class Invitation(NamedTuple):
    """Where a rank meets the others, and as which."""

    address: Address
    rank: int
    size: int
    timeout: float


@dataclass
class _Start:
    manager: subprocess.Popen[bytes] | None = None  # the process that has given this one a job name
    is_inherited: bool = False  # MPI was started before a fork


_start = _Start()
os.register_at_fork(after_in_child=lambda: setattr(_start, "is_inherited", MODULE in sys.modules))


def is_managed(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether mpiexec, or another process manager that MPI knows, started this process."""
    return any(name in environment for name in ("PMI_FD", "PMI_PORT", "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE"))


def import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError, OSError) as error:  # mpi4py raises RuntimeError if it finds no MPI library
        reason = str(error).partition("\n")[0]
        raise RuntimeError(
            f"lazygrad.distributed needs mpi4py and an MPI library ({reason}). "
            f"Install them with: {install_command('distributed')}."
        ) from error
    return MPI


@contextlib.contextmanager
def own_job_name() -> Iterator[None]:
    """If MPI starts in here, this process can later connect to others. `pmi` says why it otherwise cannot."""
    ours, theirs = socket.socketpair()
    with theirs:  # in a session of its own, since MPI still needs it after Ctrl-C
        command = [sys.executable, "-I", "-S", pmi.__file__]
        _start.manager = subprocess.Popen(
            command, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, start_new_session=True
        )
    variables = {"PMI_FD": str(ours.detach()), "PMI_RANK": "0", "PMI_SIZE": "1"}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]


def join(invitation: Invitation) -> tuple[Any, Meeting]:
    """A communicator of all ranks, and their meeting, which a thread watches from now on."""
    mpi = _start_alone()
    port = mpi.Open_port()
    hello = Hello(os.environ.get("TORCHELASTIC_RUN_ID", ""), "rank", invitation.size, invitation.rank, port)
    meeting = meet(invitation.address, hello, invitation.timeout)
    threading.Thread(target=_watch, args=(meeting,), name="lazygrad rendezvous", daemon=True).start()
    problem = f"MPI has not connected rank {invitation.rank} to the others in {CONNECT_SECONDS} s"
    alarm = threading.Timer(CONNECT_SECONDS, _give_up, [problem])  # MPI's calls below have no limit
    alarm.start()
    try:
        comm = _merged(mpi, invitation.rank, meeting.notes)
    finally:
        alarm.cancel()
    mpi.Close_port(port)
    return comm, meeting


def _start_alone() -> Any:
    if MODULE not in sys.modules:
        with own_job_name():
            import_mpi()
    mpi = import_mpi()
    if _start.is_inherited:
        raise DistError('MPI was started before this process was forked. Start the ranks with the method "spawn".')
    if mpi.get_vendor()[0] == "Open MPI":
        raise DistError("Open MPI joins only ranks that mpiexec started. Use mpiexec or lazygrad launch, or MPICH.")
    if _start.manager is None:
        raise DistError(
            "MPI was started for this process alone, so it cannot join the other ranks. Import mpi4py.MPI only after "
            "init_process_group, or start the ranks with mpiexec."
        )
    return mpi


def _merged(mpi: Any, rank: int, ports: list[str]) -> Any:
    """Merge neighbouring blocks of 1, 2, 4, ... ranks. The upper block accepts, so that no port is used twice."""
    comm, width = mpi.COMM_SELF, 1
    while width < len(ports):
        upper = rank - rank % (2 * width) + width
        if upper < len(ports):
            both = comm.Accept(ports[upper]) if rank >= upper else comm.Connect(ports[upper])
            comm = both.Merge(high=rank >= upper)
        width *= 2
    return comm


def _watch(meeting: Meeting) -> None:
    try:
        while not meeting.poll(None):
            pass
    except DistError as error:
        _give_up(str(error))


def _give_up(problem: str) -> NoReturn:
    """End this process from another thread. The main one may be inside MPI, where no exception reaches it."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        print(f"lazygrad: {problem}, so the job ends.", file=sys.stderr, flush=True)
    os._exit(1)
