"""The tests start real jobs. Most run the checks in `ranks/`, many to a job, since starting one takes a second."""

import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RANKS = Path(__file__).with_name("ranks")
sys.path.append(str(RANKS))


def _run(command, timeout, cwd=None, **variables):
    """The finished process, with both of its streams in `stdout`. A job that hangs is ended, and fails the test."""
    path = os.pathsep.join([str(ROOT), *filter(None, sys.path)])
    environment = os.environ | {"LAZYGRAD_BACKEND": "cpu", "PYTHONPATH": path} | variables
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command, environment = list(map(str, command)), {name: x for name, x in environment.items() if x is not None}
    with subprocess.Popen(command, env=environment, cwd=cwd, text=True, start_new_session=True, **streams) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # on which mpiexec ends the ranks
            pytest.fail(f"no end after {timeout} s:\n{process.communicate(timeout=20)[0]}", pytrace=False)
    return subprocess.CompletedProcess(command, process.returncode, output)


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Where Python is told to keep no bytecode, compiling the package would be most of each process's time."""
    bytecode = {"PYTHONDONTWRITEBYTECODE": None, "PYTHONPYCACHEPREFIX": str(tmp_path_factory.mktemp("bytecode"))}
    return functools.partial(_run, **bytecode) if sys.dont_write_bytecode else _run


@pytest.fixture(scope="session")
def launch(run):
    pytest.importorskip("mpi4py")

    def launch(ranks, *program, timeout=30, **options):
        return run(
            [sys.executable, "-m", "lazygrad", "launch", "--nproc-per-node", ranks, *program], timeout, **options
        )

    return launch


@pytest.fixture(scope="session")
def run_checks(launch):
    """Runs checks, each named as `module` or `module.function`, and fails with all that the ranks printed."""

    def run_checks(ranks, *names, backend="gloo", timeout=240, **options):
        result = launch(ranks, RANKS / "main.py", backend, timeout - 5, *names, timeout=timeout, **options)
        print(result.stdout)
        if result.returncode or result.stdout.count("all checks passed") != ranks:
            pytest.fail(f"exit status {result.returncode}:\n{result.stdout}", pytrace=False)

    return run_checks
