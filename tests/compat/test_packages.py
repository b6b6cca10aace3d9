"""Model packages from PyPI train unmodified under `lazygrad run`, and follow PyTorch's losses."""

import json
from pathlib import Path

import pytest
from conftest import EVERYWHERE

from lazygrad.runtime.backends import open_device

pytestmark = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
TRAINING = Path(__file__).with_name("programs") / "training.py"
PACKAGES = ["conformer", "mambapy", "pytorch_tcn", "torchdiffeq", "transformers"]


def test_losses(python, run, device):
    if open_device(device).target.emulates_threads:
        pytest.skip("OpenCL on a CPU would compile these for minutes")
    want = json.loads(python(TRAINING, *PACKAGES, CUDA_VISIBLE_DEVICES="").stdout)
    got = json.loads(run(TRAINING, *PACKAGES, LAZYGRAD_BACKEND=device).stdout)
    assert "lazygrad" in got["version"] and "lazygrad" not in want["version"]
    assert got["device"] == ("cpu" if device == "cpu" else "cuda")
    for name in PACKAGES:
        assert want[name][4] < 0.995 * want[name][0], f"{name} does not learn, so its gradients would go unchecked"
        assert got[name] == pytest.approx(want[name], rel=1e-4), name
