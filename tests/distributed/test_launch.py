"""How jobs start, and how they end when a rank fails. Each must end within the 30 s that `launch` allows."""

import json
import sys
from pathlib import Path

import pytest

import lazygrad.distributed as dist
from lazygrad.distributed.run import agent
from lazygrad.distributed.run.options import job_spec, parse_args
from lazygrad.tools import launch as launcher
from lazygrad.tools.command import main

FAILING = Path(__file__).with_name("ranks") / "failing.py"
EXAMPLE = Path(__file__).parents[2] / "examples" / "data_parallel.py"
JOIN = "import lazygrad.distributed as dist; dist.init_process_group()"


@pytest.fixture
def mpiexec(run):
    pytest.importorskip("mpi4py")
    path = launcher._find_mpiexec()
    options = launcher.OPEN_MPI_OPTIONS * launcher._is_open_mpi(path)
    return lambda *program: run([path, *options, "-n", 2, sys.executable, *program], timeout=30)


@pytest.mark.parametrize(
    ("how", "shown"),
    [
        ("raises", "ValueError: the odd rank's own error"),
        ("raises before it joins", "ValueError: the odd rank's own error"),
        ("is killed", "signal 9"),
        ("exits", "rank 0 is at all_reduce (SUM) of 3 float32 elements\n  rank 1 is at the end of its program"),
        ("leaves a subgroup", "rank 0 is at barrier\n  rank 1 is at the end of its program"),
        ("never sends", "rank 0 found the other side at the end of its program in a recv with rank 1"),
        ("sends too much", "rank 0 got too many bytes for a tensor of 4 in a recv with rank 1"),
        ("is late", "rank 0 waited 1 s for the other ranks to reach"),
    ],
)
def test_a_failing_rank_ends_a_job_of_plain_mpiexec(mpiexec, how, shown):
    result = mpiexec(FAILING, how)
    assert result.returncode != 0 and shown in result.stdout, result.stdout


def test_a_rank_that_exits_before_it_joins_ends_a_launched_job(launch):
    result = launch(2, FAILING, "exits before it joins")
    assert result.returncode != 0 and "rank 1" in result.stdout, result.stdout


def test_each_rank_gets_its_place_and_the_arguments(launch, tmp_path):
    (tmp_path / "show.py").write_text(
        "import json, os, sys\n"
        "names = 'RANK', 'LOCAL_RANK', 'WORLD_SIZE', 'LOCAL_WORLD_SIZE'\n"
        "sys.stdout.write(json.dumps([*map(os.environ.get, names), *sys.argv[1:]]) + '\\n')\n"
    )
    result = launch(2, "-m", "show", "--nproc-per-node", "two words", cwd=tmp_path)
    want = [[rank, rank, "2", "2", "--nproc-per-node", "two words"] for rank in "01"]
    assert sorted(map(json.loads, result.stdout.splitlines())) == want


@pytest.mark.parametrize(("cores", "given", "shares"), [(8, None, [3, 3, 2]), (2, None, [1, 1, 1]), (8, 5, [5, 5, 5])])
def test_the_cores_are_shared_out(monkeypatch, cores, given, shares):
    monkeypatch.setattr(agent, "usable_cores", lambda: cores)
    monkeypatch.setattr(launcher, "_is_open_mpi", lambda path: True)
    monkeypatch.setattr(agent.settings, "threads", given)
    line = launcher.command_line("mpiexec", job_spec(parse_args(["--nproc-per-node=3", __file__])))
    assert [x for x in line if x.startswith("LAZYGRAD_THREADS")] == [f"LAZYGRAD_THREADS={n}" for n in shares]
    assert "--oversubscribe" in line


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ([], "required: COMMAND"),
        (["launch", "--nproc-per-node", "0", __file__], "1 or more, not '0'"),
        (["launch", "missing.py"], "there is no file missing.py"),
        (["launch", "--nnodes", "1:2", __file__], "is not supported"),
    ],
)
def test_bad_command_lines(arguments, shown, capsys):
    with pytest.raises(SystemExit) as ending:
        main(arguments)
    assert ending.value.code and shown in f"{ending.value.code} {capsys.readouterr().err}"


def test_mpi4py_is_imported_only_to_join(run):
    program = f"import sys, lazygrad; assert 'mpi4py' not in sys.modules; sys.modules['mpi4py'] = None; {JOIN}"
    assert "pip install 'mpi4py>=" in run([sys.executable, "-c", program], timeout=30).stdout


def test_without_a_process_group():
    assert not dist.is_initialized() and dist.group.WORLD is None
    with pytest.raises(ValueError, match="call lazygrad.distributed.init_process_group"):
        dist.get_rank()
    with pytest.raises(NotImplementedError, match="init_method"):
        dist.init_process_group(init_method="file:///tmp/ranks")
    with pytest.raises(ValueError, match="not 'ucc'"):
        dist.init_process_group("ucc")
    with pytest.raises(TypeError, match="timedelta"):
        dist.init_process_group(timeout=5)


def test_the_example_learns(launch, tmp_path):
    result = launch(2, EXAMPLE, "--epochs", "2", "--save", "model.safetensors", cwd=tmp_path, timeout=120)
    assert result.returncode == 0, result.stdout
    losses = [float(line.split()[3].rstrip(",")) for line in result.stdout.splitlines() if line.startswith("epoch")]
    assert len(losses) == 2 and losses[1] < losses[0] and (tmp_path / "model.safetensors").exists()
