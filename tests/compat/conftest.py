"""The tests here run programs in processes of their own, since `torch` is PyTorch in this one."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """Where Python is told to keep no bytecode, compiling the package would be most of each process's time."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path, "LAZYGRAD_BACKEND": "cpu"}
    if variables.pop("PYTHONDONTWRITEBYTECODE", None):
        variables["PYTHONPYCACHEPREFIX"] = str(tmp_path_factory.mktemp("bytecode"))
    return variables


@pytest.fixture
def python(environment, tmp_path):
    """Runs Python in a folder of the test's own. Unless `status` is None, it must end with that."""

    def python(*arguments, status=0, **variables):
        line = [sys.executable, *map(str, arguments)]
        result = subprocess.run(
            line, env=environment | variables, cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
        assert status in (None, result.returncode), result.stdout + result.stderr
        return result

    return python


@pytest.fixture
def run(python):
    return lambda *arguments, **options: python("-m", "lazygrad", "run", *arguments, **options)


@pytest.fixture
def write(tmp_path):
    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
        return name

    return write
