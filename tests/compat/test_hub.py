"""Fetching weights, from a file that stands for the server."""

import hashlib

import pytest
import torch

from lazygrad.compat import hub


def test_weights_are_fetched_once_and_only_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "home"))
    torch.save({"w": torch.ones(2)}, served := tmp_path / "model-00000000.pth")
    with pytest.raises(RuntimeError, match="invalid hash"):
        hub.load_state_dict_from_url(served.as_uri(), check_hash=True)
    assert not list((tmp_path / "home/hub/checkpoints").iterdir())

    served = served.rename(tmp_path / f"model-{hashlib.sha256(served.read_bytes()).hexdigest()[:8]}.pth")
    for _ in range(2):
        assert hub.load_state_dict_from_url(served.as_uri(), check_hash=True)["w"].tolist() == [1, 1]
        served.unlink(missing_ok=True)
