"""Popular libraries, unmodified and installed side by side, give PyTorch's results under `lazygrad run`."""

import json
from pathlib import Path

import pytest
from conftest import EVERYWHERE

from lazygrad.trees import tree_flatten

pytestmark = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
PROGRAM = Path(__file__).with_name("programs") / "libraries.py"
RESUMABLE = ["lora", "lightning", "accelerate"]
OTHERS = ["diffusers", "sentences", "picture", "whisper"]
SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPYCACHEPREFIX": "",  # use the bytecode that was installed with the libraries
    "PYTHONDONTWRITEBYTECODE": "1",
}


def assert_same(got, want, task):
    (values, structure), (expected, expected_structure) = tree_flatten(got), tree_flatten(want)
    assert structure == expected_structure and values == pytest.approx(expected, rel=1e-4, abs=1e-5), task


def second_half(result):
    """What a run gives that resumes halfway."""
    return result | {"logged": {name: series[len(series) // 2 :] for name, series in result["logged"].items()}}


def test_tasks_follow_pytorch_and_each_framework_resumes_from_the_others_checkpoint(python, run, tmp_path):
    """It is one test, since each process takes several seconds to import the libraries."""

    def results(start, folder, checkpoints, tasks):
        start(PROGRAM, tmp_path / folder, tmp_path / checkpoints, *tasks, **SETTINGS)
        found = json.loads((tmp_path / folder / "results.json").read_text())
        assert ("lazygrad" in found["version"]) == (start is run)
        return found

    want, got = results(python, "theirs", "none", RESUMABLE + OTHERS), results(run, "ours", "none", RESUMABLE + OTHERS)
    for task in RESUMABLE + OTHERS:
        assert_same(got[task], want[task], task)
    for resumed in results(run, "ours again", "theirs", RESUMABLE), results(python, "theirs again", "ours", RESUMABLE):
        for task in RESUMABLE:
            assert_same(resumed[task], second_half(want[task]), f"{task}, resumed in {resumed['version']}")
