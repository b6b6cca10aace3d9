"""Each example runs, and its result is right."""

import re

import classify
import matplotlib.cbook
import numpy as np
import pytest
import safetensors.torch
from huggingface_hub import hf_hub_download
from mnist_beside_pytorch import on_pytorch
from oracle import assert_same
from PIL import Image

import lazygrad

PORTRAIT = matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
MILITARY_UNIFORM = 652


def final_accuracy(output):
    return float(re.fullmatch(r"test accuracy: (\d\.\d{4})", output.splitlines()[-1])[1])


def test_mnist_reaches_its_accuracy(run_example):
    assert final_accuracy(run_example("mnist")) >= 0.95


def test_mnist_refuses_bad_arguments(run_example):
    assert "nowhere is not a folder" in run_example("mnist", "--data", "nowhere", status=1)
    assert "--epochs must be" in run_example("mnist", "--epochs", "0", status=2)


def test_both_frameworks_learn_alike(run_example):
    rows = [line.split() for line in run_example("mnist_beside_pytorch", "--epochs", "1").splitlines()[1:]]
    assert [row[0] for row in rows] == ["lazygrad", "PyTorch"]
    ours, theirs = (float(row[-1]) for row in rows)
    assert theirs > 0.9 and ours == pytest.approx(theirs, abs=0.01)


def test_one_kernel_is_shown_in_each_language(run_example):
    _, cuda, opencl, llvm = re.split(r"===== .* =====", run_example("inspect_kernels"))
    assert "__global__" in cuda and "__kernel" in opencl and "define void" in llvm


def test_spiral_is_learnt_and_plotted(run_example, tmp_path):
    assert final_accuracy(run_example("spiral")) >= 0.97
    with Image.open(tmp_path / "spiral.png") as plot:
        pixels = np.asarray(plot.convert("RGB"), int).reshape(-1, 3)
    tinted = pixels[np.ptp(pixels, axis=1) > 20]
    assert min(np.bincount(tinted.argmax(1), minlength=3)) > len(pixels) / 8  # a region of each colour


def test_neural_operator_learns_and_plots(run_example, tmp_path):
    output = run_example("neural_operator", "--steps", "120")
    coarse, fine = map(float, re.findall(r"test error on \d+ points: (\d\.\d{4})", output))
    assert coarse < 0.1 and fine < 0.1  # the initial state, taken as the answer, is off by over 1
    with Image.open(tmp_path / "neural_operator.png") as plot:
        assert (np.ptp(np.asarray(plot.convert("RGB"), int), axis=2) > 100).sum() > 2000  # pixels of coloured curves


@pytest.fixture(scope="module")
def weights():
    try:
        return hf_hub_download(*classify.WEIGHTS)
    except OSError as error:
        pytest.skip(f"{classify.WEIGHTS[0]} cannot be downloaded: {error}")


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)  # PoCL is too slow to compile it on every run
def test_pretrained_resnet_gives_pytorchs_logits(weights, device):
    def logits(script, state):
        model = script.ResNet18().eval()
        model.load_state_dict(state)
        with script.torch.no_grad():
            return model(script.read_image(PORTRAIT))

    want = logits(on_pytorch(classify), safetensors.torch.load_file(weights))
    with lazygrad.device(device):
        assert_same(logits(classify, lazygrad.load(weights)), want, rtol=0, atol=1e-3)


def test_a_portrait_is_classified(run_example, weights):
    assert MILITARY_UNIFORM in [int(line.split()[1]) for line in run_example("classify", PORTRAIT).splitlines()]


def test_what_is_not_an_image_is_refused(run_example, tmp_path):
    (tmp_path / "notes.jpg").write_text("words")
    assert "notes.jpg cannot be read as an image" in run_example("classify", "notes.jpg", status=1)
