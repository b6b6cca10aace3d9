"""Programs that print under `lazygrad run` what they print with PyTorch."""

from pathlib import Path

import pytest

PROGRAMS = Path(__file__).with_name("programs")


@pytest.mark.parametrize("name", ["scripted", "operators", "probes"])
def test_program_agrees_with_pytorch(python, run, name):
    expected = python(PROGRAMS / f"{name}.py").stdout.splitlines()
    assert expected and run(PROGRAMS / f"{name}.py").stdout.splitlines() == expected
