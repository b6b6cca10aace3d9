"""The fixed programs in `cases/` agree with PyTorch."""

import shutil

import pytest
from runtime.handwritten import run_python

from differential.cases import barriers, errors, gradients, jitted, kernels, transforms, views
from differential.checking import check

SUBJECTS = barriers, errors, gradients, jitted, kernels, transforms, views
PROGRAMS = {name: source for subject in SUBJECTS for name, source in subject.PROGRAMS.items()}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_agrees_with_pytorch(device, name):
    counts = check(PROGRAMS[name], device)
    assert counts.total() > 0 == counts["left open"]


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
def test_programs_with_barriers_agree_under_oclgrind(tmp_path):
    code = """
        from differential.cases.barriers import PROGRAMS
        from differential.checking import check
        from lazygrad.runtime.backends import open_device
        print(open_device("opencl").description, {check(x, "opencl", True).total() > 0 for x in PROGRAMS.values()})
    """
    log = tmp_path / "log"
    assert run_python(code, ["oclgrind", "--data-races", "--log", str(log)]) == "Oclgrind Simulator {True}"
    assert log.read_text() == ""
