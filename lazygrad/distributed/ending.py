"""How a rank's program ends: an error ends the whole job, and an ordinary exit is a last collective."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import signal
import sys
import traceback
from typing import Any

from lazygrad.core import deferred_checks
from lazygrad.engine.record import effects
from lazygrad.runtime.distributed.group import job
from lazygrad.runtime.distributed.world import LAUNCHED, World


def guard_the_start() -> None:
    """Handle an exit before the rank has joined. MPICH's mpiexec overlooks it, and the others would wait for ever."""
    was_launched = os.environ.pop(LAUNCHED, None) is not None  # a process that this one starts is no rank
    if os.environ.get("PMI_SIZE", "1") != "1":
        atexit.register(_at_exit_without_joining, os.getpid(), was_launched)


def _at_exit_without_joining(pid: int, was_launched: bool) -> None:
    """Kill a failed rank, or join only to leave. The latter needs `lazygrad launch`: others may never use MPI."""
    if os.getpid() != pid or job.world is not None:
        return
    if hasattr(sys, "last_value"):
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        os.kill(pid, signal.SIGKILL)  # which mpiexec does notice
    elif was_launched and "mpi4py.MPI" not in sys.modules:
        _at_exit(World())


def guard_the_end(world: World) -> None:
    """Abort the job on an uncaught error. Else the rank would wait in MPI's shutdown for ranks that wait for it."""
    earlier = sys.excepthook

    def on_error(*error: Any) -> None:
        try:
            earlier(*error)
        finally:
            if os.getpid() == world.pid:
                world.abort()

    if world.size > 1:
        sys.excepthook = on_error
    if multiprocessing.parent_process() is None:
        atexit.register(_at_exit, world)
    else:  # such a child calls no `excepthook`, and if it was forked, nothing of `atexit`
        multiprocessing.util.Finalize(None, _at_end_of_child, (world,), exitpriority=0)


def _at_end_of_child(world: World) -> None:
    """After an error, the child goes on to report it. Its end then ends the other ranks."""
    error = sys.exception()
    if error is None or (isinstance(error, SystemExit) and not error.code):
        _at_exit(world)
    elif world.size > 1:
        atexit.register(world.abort)


def _at_exit(world: World) -> None:
    if os.getpid() != world.pid:
        return
    if hasattr(sys, "last_value") or world.is_broken:  # Python has printed an error, through a hook of the program's
        return world.abort() if world.size > 1 else None
    try:
        _finish(world)
        if world.meeting is not None:
            world.meeting.say_goodbye()
    except BaseException:
        with contextlib.suppress(OSError, ValueError):
            traceback.print_exc()
        world.abort()


def _finish(world: World) -> None:
    if world.mpi.Is_finalized():
        return
    if job.groups and job.groups[-1]._root._failure is None:
        effects.launch_pending()
        deferred_checks.raise_unseen()  # or a job whose updates were skipped would end as a success
    world.leave()
    if job.nccl is not None:
        job.nccl.close()
