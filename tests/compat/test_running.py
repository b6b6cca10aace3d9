"""`lazygrad run` starts and ends a program as `python` does, and its children get lazygrad too."""

import os
import runpy
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import EVERYWHERE

from lazygrad.compat import catalog
from lazygrad.compat.version import VERSION

PROGRAMS = Path(__file__).with_name("programs")
slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
SURROUNDINGS = """
    import atexit, os, pickle, sys
    class Own: pass
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own())))))
    print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
    def fail(): raise KeyError("missing")
    fail()
"""


@pytest.mark.parametrize(
    "program",
    [
        ["app/main.py", "--", "--dump", "-m", "-h"],
        pytest.param(["-m", "app.main", "--help"], marks=slow),
        pytest.param(["-m", "app"], marks=slow),
    ],
)
def test_a_program_sees_what_python_shows_it(python, run, write, program):
    write("app/main.py", SURROUNDINGS), write("app/__main__.py", SURROUNDINGS), write("app/__init__.py")
    got, want = run(*program, status=1), python(*program, status=1)
    assert got.stdout == want.stdout
    assert got.stderr.splitlines() == [line for line in want.stderr.splitlines() if "<frozen runpy>" not in line]


def test_a_pickled_checkpoint_of_format_1_still_loads(run, write):
    """It names classes and functions by their modules, so those must stay importable from there."""
    program = """
        import sys, torch
        saved = torch.load(sys.argv[1], weights_only=False)
        print(saved["args"].rate, saved["model"](torch.ones(1, 2)).tolist())
    """
    assert run(write("main.py", program), Path(__file__).with_name("pickled_1.pt")).stdout == "0.5 [[7.0]]\n"


@slow
@pytest.mark.parametrize(
    ("code", "status"),
    [("raise SystemExit(7)", 7), ("import signal; signal.raise_signal(2)", -signal.SIGINT), ("def broken(:", 1)],
)
def test_a_program_ends_as_under_python(python, run, write, code, status):
    script = write("main.py", code)
    assert run(script, status=status).stderr == python(script, status=status).stderr


@slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["absent.py"], "there is no file absent.py"),
        (["-m", "absent.module"], "there is no module absent.module"),
        (["--report", "absent/page.html", "main.py"], "there is no folder"),
        (["."], "has no __main__.py"),
        (["--dump", "main.py", "main.py"], "--dump needs a folder"),
    ],
)
def test_bad_arguments_get_one_line(run, write, arguments, message):
    write("main.py")
    (line,) = run(*arguments, status=1).stderr.splitlines()
    assert message in line


def test_names(run, tmp_path):
    assert "checked" in run("--dump", "kernels", "--report", "page.html", PROGRAMS / "names.py").stdout
    assert "return x if torch.jit.is_tracing()" in (tmp_path / "page.html").read_text()
    assert list((tmp_path / "kernels").rglob("*.ll"))


def test_what_lazygrad_lacks(run):
    assert "checked" in run(PROGRAMS / "lacking.py").stdout


def test_the_catalog_is_of_the_installed_pytorch():
    import torch

    make_catalog = SimpleNamespace(**runpy.run_path(PROGRAMS.with_name("make_catalog.py")))
    assert all(map(catalog.has_module, make_catalog.files() - {"torch"}))
    for name in "torch.nn", "torch.nn.functional", "torch.linalg", "torch.optim":
        public = [x for x, member in vars(sys.modules[name]).items() if make_catalog.has_identity(member)]
        assert public and all(catalog.find(name, x) for x in public)
    assert torch.__version__.startswith(VERSION.partition("+")[0])


@slow
def test_names_where_pytorch_is_not_installed(python, tmp_path):
    import torch

    for entry in Path(torch.__file__).parents[1].iterdir():
        if not entry.name.startswith(("torch", "functorch")):
            (tmp_path / entry.name).symlink_to(entry)
    assert "No module named 'torch'" in python("-S", "-c", "import torch", status=1).stderr
    path = os.pathsep.join([str(tmp_path), str(PROGRAMS.parents[2])])
    assert "checked" in python("-S", "-m", "lazygrad", "run", PROGRAMS / "names.py", PYTHONPATH=path).stdout


def test_cuda_names_the_chosen_backend(run, device):
    if device != "cpu":
        assert "checked" in run(PROGRAMS / "gpu.py", LAZYGRAD_BACKEND=device).stdout
    else:
        assert "the chosen backend is the CPU's" in run(PROGRAMS / "gpu.py", status=1).stderr


@slow
def test_a_backend_that_cannot_start_is_an_error(run, write):
    script = write("main.py", "import torch; torch.ones(1)")
    assert "LAZYGRAD_BACKEND=absent" in run(script, status=1, LAZYGRAD_BACKEND="absent").stderr


@slow
def test_children_get_lazygrad(run, write, environment, tmp_path):
    write("own/sitecustomize.py", "import os; os.environ['CUSTOMIZED'] = str(os.getpid())")
    path = os.pathsep.join([environment["PYTHONPATH"], str(tmp_path / "own")])
    assert "checked" in run(PROGRAMS / "children.py", PYTHONPATH=path).stdout


@slow
def test_under_launch(python, write):
    pytest.importorskip("mpi4py")
    script = """
        import torch, torch.distributed as dist
        from torch.nn.parallel import DistributedDataParallel
        dist.init_process_group("gloo")
        model = DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.full((1, 1), dist.get_rank() + 1.0)).sum().backward()
        print(f"{torch.__version__} {model.module.weight.grad.item()}")
    """
    result = python("-m", "lazygrad", "launch", "--nproc-per-node", 2, "-m", "lazygrad", "run", write("a.py", script))
    assert result.stdout.count("+lazygrad 1.5") == 2
