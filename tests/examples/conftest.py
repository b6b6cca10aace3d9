"""The examples run as users run them, and import each other by name."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "examples"))


@pytest.fixture
def run_example(tmp_path):
    def run(name, *arguments, status=0):
        command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
        environment = os.environ | {"LAZYGRAD_BACKEND": "cpu", "PYTHONPATH": str(ROOT)}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        return result.stderr if status else result.stdout

    return run
