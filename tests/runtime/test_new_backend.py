"""A backend is added as CONTRIBUTING.md says, to a copy of the package: two files of its own, and one row."""

import shutil
from pathlib import Path

import pytest
from conftest import BACKENDS
from runtime.handwritten import run_python

import lazygrad
from lazygrad.runtime.backends import can_start

ROW = """
    Backend(
        name="toy",
        device_type="toy",
        printer="lazygrad.codegen.render.toy:print_toy",
        language="Toy C",
        suffix="toy",
        packages=("toy-driver",),
        typical_target=Target("toy", 4),
        autocast_dtype=dtypes.bfloat16,
    ),"""

PRINTER = """
from dataclasses import replace
from lazygrad.codegen.render import c, dialects

TOY = replace(dialects.OPENCL, entry="// Toy C\\n" + dialects.OPENCL.entry)

def print_toy(kernel, target):
    return c.render(kernel, TOY)
"""

# It borrows OpenCL's driver to run its kernels.
RUNTIME = """
from dataclasses import replace
from lazygrad.runtime.opencl import device as opencl

def device_count():
    return 1

def open_device(index):
    device = opencl.open_device(0)
    device.name, device.target = "toy:0", replace(device.target, backend="toy")
    return device
"""


@pytest.fixture(scope="module")
def with_toy(tmp_path_factory):
    """The start of a program that imports the copy."""
    package = tmp_path_factory.mktemp("toy") / "lazygrad"
    shutil.copytree(Path(lazygrad.__file__).parent, package, ignore=shutil.ignore_patterns("*.pyc.*"))
    table = package / "graph/registry.py"
    table.write_text(table.read_text().replace("_ROWS = [", f"_ROWS = [{ROW}"))
    (package / "codegen/render/toy.py").write_text(PRINTER)
    (package / "runtime/toy").mkdir()
    (package / "runtime/toy/device.py").write_text(RUNTIME)
    return f"import sys; sys.path.insert(0, {str(package.parent)!r}); import lazygrad as torch"


def test_its_kernels_are_written_with_no_device(with_toy):
    code = f"""
        {with_toy}
        [kernel] = torch.kernels(torch.arange(8.0, device="cpu").exp(), backend="toy")
        print("// Toy C" in kernel.source, torch.device("toy:1").index, torch.get_autocast_dtype("toy"))
    """
    assert run_python(code) == "True 1 lazygrad.bfloat16"


def test_it_is_chosen_by_its_priority_and_trains(with_toy, tmp_path):
    if "opencl" not in BACKENDS or not can_start("opencl"):
        pytest.skip("the toy backend needs an OpenCL driver")
    code = f"""
        {with_toy}
        from lazygrad.tools.command import main
        torch.manual_seed(0)
        w = torch.rand(3, requires_grad=True)
        (w - 2).square().sum().backward()
        torch.optim.SGD([w], lr=0.5).step()
        torch.save(w, {str(tmp_path / "w.pt")!r})
        w = torch.load({str(tmp_path / "w.pt")!r})
        print(w.device, [round(x, 4) for x in w.tolist()])
        main(["devices"])
    """
    shown = run_python(code, LAZYGRAD_DUMP=str(tmp_path / "dump"))
    assert shown.startswith("toy:0 [2.0, 2.0, 2.0]\ntoy\n  toy:0 ") and "Default device: toy:0" in shown
    assert {"// Toy C" in path.read_text() for path in tmp_path.glob("dump/*.toy")} == {True}
