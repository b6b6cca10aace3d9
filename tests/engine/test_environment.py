"""The variables of the contract, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys, lazygrad as torch
assert not {"llvmlite", "pyopencl", "cuda", "pycuda", "torch", "networkx"} & set(sys.modules)
layer = torch.nn.Linear(24, 12)
x = torch.arange(24.0).expand(9, 24) * 2
loss = torch.nn.functional.cross_entropy(layer(x).relu(), torch.arange(9))
before = torch.stats().kernels_launched
loss.backward()
torch.optim.SGD(layer.parameters(), lr=0.1).step()
stats = torch.stats()
print(x.device.type, before, stats.kernels_compiled, stats.kernels_loaded, x.sum().item())
"""


def run(tmp_path, **variables):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("LAZYGRAD_") or "BINDING" in name
    }
    environment |= {"LAZYGRAD_BACKEND": "LLVM", "LAZYGRAD_CACHE": str(tmp_path / "cache")}
    environment |= {f"LAZYGRAD_{name}": str(value) for name, value in variables.items()}
    root = Path(__file__).parents[2]
    return subprocess.run([sys.executable, "-c", PROGRAM], env=environment, cwd=root, capture_output=True, text=True)


def test_a_second_process_compiles_nothing_and_both_dump_their_kernels(device, tmp_path):
    first, second = (run(tmp_path, BACKEND=device, DUMP=tmp_path / "dump") for _ in range(2))
    assert first.stderr == second.stderr == ""
    kind, before, compiled, loaded, total = first.stdout.split()
    assert (kind, before, loaded, total) == (device, "0", "0", "4968.0")
    assert second.stdout.split()[2:4] == [compiled, compiled]
    extension = {"cpu": "ll", "opencl": "cl", "cuda": "cu"}[device]
    assert len(list((tmp_path / "dump").glob(f"*.{extension}"))) > int(compiled) > 1  # the last read adds one
    for pattern, word in (("*.graph.txt", "contract("), ("*.schedule.txt", "gemm_linear")):
        assert any(word in path.read_text() for path in (tmp_path / "dump").glob(pattern))


def test_each_debug_level_adds_to_the_last(tmp_path):
    for level in (1, 2, 3):
        result = run(tmp_path, DEBUG=level)
        shown = [word in result.stderr for word in ("because these calls are new", "GB/s", "define void @gemm")]
        assert shown == [True, level >= 2, level >= 3] and result.stdout.endswith(" 4968.0\n")


def test_eager_mode_runs_each_call_at_once(tmp_path):
    _, before, *_, total = run(tmp_path, EAGER=1).stdout.split()
    assert int(before) >= 4 and total == "4968.0"


@pytest.mark.parametrize(
    "variables, message",
    [
        ({"BACKEND": "metal"}, "llvm"),
        ({"THREADS": "0"}, "LAZYGRAD_THREADS=0, but it must be a whole number, 1 or more"),
        ({"DEBUG": "yes"}, "LAZYGRAD_DEBUG=yes"),
        ({"DUMP": f"{__file__}/folder"}, "cannot be written to"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, variables, message):
    assert message in run(tmp_path, **variables).stderr.splitlines()[-1]
