"""Memory stays flat over a long run. The benchmark does the measuring, in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import EVERYWHERE

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
@pytest.mark.parametrize("options", [[], ["--jit"]], ids=["lazy", "jit"])
def test_training_leaves_memory_flat(device, options):
    command = [sys.executable, ROOT / "benchmarks" / "endurance.py", "--steps", "3000", *options]
    environment = os.environ | {"LAZYGRAD_BACKEND": device, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
