"""`lazygrad launch`: starts the ranks of a job on this host, by way of mpiexec."""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from typing import Any, NoReturn

from lazygrad.runtime.backends import device_count
from lazygrad.runtime.distributed.world import LAUNCHED
from lazygrad.runtime.extras import install_command
from lazygrad.runtime.process import usable_cores
from lazygrad.settings import settings

# By default Open MPI refuses root and more ranks than cores, and ties each rank's threads to a single core.
OPEN_MPI_OPTIONS = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]


def add_parser(subparsers: Any) -> None:
    summary = "run a script as several ranks on this host"
    parser = subparsers.add_parser(
        "launch",
        help=summary,
        description=f"{summary.capitalize()}. Each gets RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE and a share of "
        "the cores. For several hosts, use mpiexec itself.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--nproc-per-node",
        "--nproc_per_node",
        type=_count,
        default=1,
        metavar="N",
        help='how many ranks to start, or "gpu" for one on each CUDA device (default: 1)',
    )
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("script", help="the Python file to run")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="what the script is given")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> NoReturn:
    """Replace this process with mpiexec, so that signals reach it and its exit status is the job's."""
    if not options.module and not os.path.exists(options.script):
        sys.exit(f"lazygrad launch: there is no file {options.script}")
    program = [*["-m"] * options.module, options.script, *options.arguments]
    if ":" in program:
        sys.exit('lazygrad launch: mpiexec takes the argument ":" for its own, so a script cannot be given it')
    mpiexec = _find_mpiexec()
    os.execv(mpiexec, command_line(mpiexec, options.nproc_per_node, program))


def command_line(mpiexec: str, ranks: int, program: Sequence[str]) -> list[str]:
    """The mpiexec command. It lists each rank as a program, the only way to set its variables that all MPIs have."""
    line = [mpiexec, *OPEN_MPI_OPTIONS * _is_open_mpi(mpiexec)]
    cores = usable_cores()
    for rank in range(ranks):
        threads = settings.threads or max(cores // ranks + (rank < cores % ranks), 1)
        places = [f"RANK={rank}", f"LOCAL_RANK={rank}", f"WORLD_SIZE={ranks}", f"LOCAL_WORLD_SIZE={ranks}"]
        variables = [*places, f"LAZYGRAD_THREADS={threads}", f"{LAUNCHED}=1"]
        # Unbuffered, since a rank that is killed for another's error would lose what it had printed.
        line += ["-n", "1", "env", *variables, sys.executable, "-u", *program, ":"]
    return line[:-1]


def _count(text: str) -> int:
    if text == "gpu":
        if not (count := device_count("cuda")):
            raise argparse.ArgumentTypeError("there is no CUDA device")
        return count
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f'it must be "gpu" or a whole number, 1 or more, not {text!r}')
    return int(text)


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
