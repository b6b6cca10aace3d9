"""`lazygrad launch`: starts the ranks of a job on this host."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from typing import Any

from lazygrad.distributed.run import run_as_command
from lazygrad.distributed.run.agent import rank_variables
from lazygrad.distributed.run.options import JobSpec, add_arguments, job_spec
from lazygrad.runtime.distributed.world import LAUNCHED
from lazygrad.runtime.extras import install_command

# By default Open MPI refuses root and more ranks than cores, and ties each rank's threads to a single core.
OPEN_MPI_OPTIONS = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


def add_parser(subparsers: Any) -> None:
    summary = "run a script as this host's ranks of a job"
    parser = subparsers.add_parser(
        "launch",
        help=summary,
        description=f"{summary.capitalize()}. It takes the options of torchrun. Each rank gets its variables, such as "
        "RANK, LOCAL_RANK and WORLD_SIZE, and a share of the cores.",
        allow_abbrev=False,
    )
    add_arguments(parser)
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    """Replace this process with mpiexec, or launch as torchrun does where the options ask for more than it has."""
    try:
        spec = job_spec(options)
    except (ValueError, RuntimeError) as error:
        sys.exit(f"lazygrad launch: {error}")
    if spec.nodes > 1 or spec.restarts or not spec.streams.are_plain or ":" in spec.command:  # mpiexec's separator
        return run_as_command(options, "lazygrad launch")
    mpiexec = _find_mpiexec()
    os.execv(mpiexec, command_line(mpiexec, spec))


def command_line(mpiexec: str, spec: JobSpec) -> list[str]:
    """The mpiexec command. It lists each rank as a program, the only way to set its variables that all MPIs have."""
    line = [mpiexec, *OPEN_MPI_OPTIONS * _is_open_mpi(mpiexec)]
    for rank in range(spec.ranks):
        variables = rank_variables(spec, [spec.ranks], 0, rank, 0) | {LAUNCHED: "1"}
        line += ["-n", "1", "env", *map("=".join, variables.items()), *spec.command, ":"]
    return line[:-1]


def _find_mpiexec() -> str:
    """The path of mpiexec. That of this Python's environment comes first, as mpi4py prefers the library there."""
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))]
    found = shutil.which("mpiexec", path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if found is None:
        sys.exit(f"lazygrad launch: there is no mpiexec. Install it with: {install_command('distributed')}.")
    return found


def _is_open_mpi(mpiexec: str) -> bool:
    version = subprocess.run([mpiexec, "--version"], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return any(name in version.stdout + version.stderr for name in ("Open MPI", "OpenRTE", "open-mpi"))
