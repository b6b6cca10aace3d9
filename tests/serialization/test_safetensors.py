"""A name that ends in `.safetensors` gives a file that other tools read, and that loses nothing in silence."""

import collections

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoints import check_state, state
from oracle import assert_same

import lazygrad as lg


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_state_is_loaded_as_it_was_saved(path):
    lg.save(state(lg), path)
    check_state(lg.load(path))
    with path.open("wb") as file:
        lg.save(state(lg), file)
    assert "parameter" in safetensors.torch.load_file(path)
    with path.open("rb") as file:
        check_state(lg.load(file))


def test_arrays_and_names_that_collide(path):
    lg.save({"a.b": lg.ones(1), "a": {"b": np.arange(4, dtype=np.uint32)[::2]}, "__metadata__": np.float32(2)}, path)
    loaded = lg.load(path)
    assert (loaded["a.b"].tolist(), loaded["a"]["b"].tolist()) == ([1.0], [0, 2])
    assert repr(loaded["__metadata__"]) == "np.float32(2.0)"


def test_state_dicts_pass_to_and_from_other_tools(path):
    theirs, ours = (T.nn.BatchNorm1d(3).bfloat16().state_dict() for T in (torch, lg))
    lg.save(ours, path)
    assert_same(dict(sorted(ours.items())), dict(sorted(safetensors.torch.load_file(path).items())))
    safetensors.torch.save_file(theirs, path)
    assert_same(lg.load(path), dict(sorted(theirs.items())))


def test_views_attributes_and_versions_survive(path, device):
    flat, model = lg.arange(12.0, device=device).bfloat16(), lg.nn.Linear(1, 1)
    model.weight.scale = lg.ones(1)
    views = {"rows": flat[2:8].view(2, 3), "some": flat[4::3], "tied": flat[4::3]}
    lg.save(views | {"weight": model.weight, "state": model.state_dict()}, path)
    assert safetensors.torch.load_file(path)["some"].tolist() == [4, 7, 10]
    loaded = lg.load(path)
    loaded["rows"].neg_()
    assert loaded["some"].tolist() == loaded["tied"].tolist() == [-4, -7, 10]
    assert loaded["weight"].scale.item() == 1 and loaded["state"]._metadata == {"": {"version": 1}}


@pytest.mark.parametrize(
    "x", [lg.nn.ReLU(), collections.defaultdict(list), lg.ones(2).max(0)], ids=lambda x: type(x).__name__
)
def test_what_it_cannot_hold_is_refused(x, path):
    with pytest.raises(TypeError, match=f"{type(x).__name__} at 'a.0'.*does not end in"):
        lg.save({"a": [x]}, path)
    assert not path.exists()
