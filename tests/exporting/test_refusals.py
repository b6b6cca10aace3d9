"""What cannot be exported gets an error that says why, and leaves the model and an earlier export as they were."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import EVERYWHERE

import lazygrad as torch
from lazygrad import nn
from lazygrad.exporting import weights

ONE_RANK_EXPORTS = """
import lazygrad as torch
import lazygrad.distributed as dist

dist.init_process_group("gloo")
if dist.get_rank() == 0:
    try:
        torch.export(lambda x: dist.all_reduce(x) or x, torch.ones(3), "out")
    except NotImplementedError as error:
        print(error)
dist.all_reduce(x := torch.ones(2))
print(x.tolist())
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "fn, error, message",
    [
        (lambda x: x * x.sum().item(), RuntimeError, "export: a tensor's values cannot be read"),
        (lambda x: x if x.sum() > 0 else -x, RuntimeError, "export: a tensor's values cannot be read"),
        (lambda x: x[x > 0], RuntimeError, "a shape that depends on data"),
        (lambda x: x + torch.randn(3), NotImplementedError, "random numbers"),
        (nn.Dropout(), NotImplementedError, r"call eval\(\)"),
        (lambda x: x + np.random.default_rng().random(), RuntimeError, "numbers from outside lazygrad"),
        (lambda x: x + torch.tensor(np.random.default_rng().random(3)), RuntimeError, "numbers from outside"),
        (lambda x: None, TypeError, "returns no tensor"),
        (lambda x: {"y": x, "n": 3}, TypeError, "out_n must be a tensor, not int"),
        (lambda x: torch.export(abs, x, "unused"), RuntimeError, "inside a jitted or an exported function"),
        ("model.pt", TypeError, "a function or a module, not str"),
    ],
)
def test_functions(fn, error, message, tmp_path):
    with pytest.raises(error, match=message):
        torch.export(fn, torch.ones(3), tmp_path / "new")
    assert not list(tmp_path.iterdir()) and (torch.ones(2) + 1).tolist() == [2, 2]


@pytest.mark.parametrize(
    "options, message",
    [
        *(({"name": name}, "the name must be") for name in ("", "7up", "a b", "../up", "x\n", "é", "_x", None)),
        *(({"threads": count}, "threads must be") for count in (0, 1.5, True, 1 << 20)),
        ({"cpu": "z80"}, "cpu must be one of host, .*neon"),
        ({"example_inputs": np.ones(3)}, "in_x must be a tensor, not ndarray"),
        ({"example_inputs": (0.5,)}, "in_x must be a tensor, not float. Make it one"),
    ],
)
def test_arguments(options, message, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        torch.export(**{"fn": lambda x: x, "example_inputs": torch.ones(3), "folder": tmp_path} | options)


def _rebind(model, x):
    model.weight.data = model.weight + 1
    return x


def _step(model, x):
    model.weight.grad = x[0]
    torch.optim.SGD([model.weight], lr=0.1).step()
    return x


@pytest.mark.parametrize(
    "fn",
    [
        lambda model, x: model(x),
        lambda model, x: model.running_mean[1:].add_(1),
        lambda model, x: (x * model.weight).sum().backward() or x,
        _rebind,
        _step,
    ],
)
def test_writes_to_state_are_undone(fn, tmp_path):
    model = nn.BatchNorm1d(3)
    before = {name: x.tolist() for name, x in model.state_dict().items()}
    with pytest.raises(RuntimeError, match="Take the state as an input"):
        torch.export(lambda x: fn(model, x), torch.ones(4, 3), tmp_path)
    assert {name: x.tolist() for name, x in model.state_dict().items()} == before and model.weight.grad is None


class Remembering(nn.Module):
    def __init__(self, first, update):
        super().__init__()
        self.register_buffer("memory", first)
        self.update = update

    def forward(self, x):
        self.memory = x if self.memory is None else self.update(self.memory, x)
        return x - self.memory


@pytest.mark.parametrize("has_first, update", [(True, torch.add), (False, torch.add), (False, lambda old, x: old)])
def test_state_that_a_module_rebinds(has_first, update, tmp_path):
    model = Remembering(first := torch.ones(3) if has_first else None, update)
    with pytest.raises(RuntimeError, match="a second call of the function did other work"):
        torch.export(model, torch.ones(3), tmp_path)
    assert model.memory is first


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
def test_a_collective_is_refused_and_never_runs(tmp_path):
    pytest.importorskip("mpi4py")
    (tmp_path / "job.py").write_text(ONE_RANK_EXPORTS)
    line = [sys.executable, "-m", "lazygrad", "launch", "--nproc-per-node", "2", "job.py"]
    environment = os.environ | {"LAZYGRAD_BACKEND": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    shown = subprocess.check_output(line, cwd=tmp_path, env=environment, text=True, timeout=120)
    assert "has a collective" in shown and shown.count("[2.0, 2.0]") == 2


def test_a_counter_in_python(tmp_path):
    counter = itertools.count(1)
    with pytest.raises(RuntimeError, match="keeps state"):
        torch.export(lambda x: x * next(counter), torch.ones(3), tmp_path)


@pytest.mark.parametrize("failing", ["write", *range(3)])
def test_a_failure_to_write_leaves_the_earlier_export(failing, tmp_path, monkeypatch):
    torch.export(lambda x: x, torch.ones(3), tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before, replace, calls = contents(tmp_path), os.replace, itertools.count()

    def fail(*arguments):
        raise OSError(28, "No space left on device")

    if failing == "write":
        monkeypatch.setattr(weights, "_checksum", fail)
    else:
        monkeypatch.setattr(os, "replace", lambda *paths: (fail if next(calls) == failing else replace)(*paths))
    with pytest.raises(RuntimeError, match="export: cannot write to .*No space left"):
        torch.export(lambda x: (x, x), torch.ones(5), tmp_path)
    assert contents(tmp_path) == before


def test_a_file_or_a_folder_in_the_way_is_kept(tmp_path):
    (tmp_path / "model.o").mkdir()
    (tmp_path / "model.o/file").write_text("mine")
    for folder, reason in (tmp_path, "model.o is a folder"), (tmp_path / "model.o/file", "File exists"):
        with pytest.raises(RuntimeError, match=f"cannot write to .*{reason}"):
            torch.export(lambda x: x, torch.ones(3), folder)
    assert os.listdir(tmp_path) == ["model.o"] and contents(tmp_path / "model.o") == {"file": b"mine"}


def test_a_step_that_jit_would_run_as_plain_python(tmp_path):
    weight = torch.ones(3, device="cpu", requires_grad=True)
    weight.grad = torch.ones(3, device="cpu")
    optimizer = torch.optim.SGD([weight], lr=0.5, momentum=0.9, dampening=0.5)
    with pytest.raises(RuntimeError, match="first step with dampening"):
        torch.export(lambda x: optimizer.step() or x * weight, torch.ones(3, device="cpu"), tmp_path)
    assert weight.tolist() == [1, 1, 1]
