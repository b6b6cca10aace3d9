"""How a rank's program ends: an error ends the whole job, and an ordinary exit is a last collective."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import traceback
from typing import Any

from lazygrad.engine import effects
from lazygrad.runtime.distributed.group import job
from lazygrad.runtime.distributed.world import World
from lazygrad.tensors import faults


def guard_the_end(world: World) -> None:
    """Left alone, a rank that raises would wait in MPI's shutdown for ranks that wait for it."""
    earlier = sys.excepthook

    def on_error(*error: Any) -> None:
        try:
            earlier(*error)
        finally:
            if os.getpid() == world.pid:
                world.abort()

    if world.size > 1:
        sys.excepthook = on_error
    atexit.register(_at_exit, world)


def _at_exit(world: World) -> None:
    if os.getpid() != world.pid:
        return
    if hasattr(sys, "last_value") or world.is_broken:  # Python has printed an error, through a hook of the program's
        return world.abort() if world.size > 1 else None
    try:
        _finish(world)
    except BaseException:
        with contextlib.suppress(OSError, ValueError):
            traceback.print_exc()
        world.abort()


def _finish(world: World) -> None:
    if world.mpi.Is_finalized():
        return
    if job.groups and job.groups[-1]._failure is None:
        effects.launch_pending()
        faults.raise_pending()  # or a job whose updates were skipped would end as a success
    world.leave()
    if job.nccl is not None:
        job.nccl.close()
