"""Saving and loading: round trips, other tools' files, and files that must be refused."""

import io
import json
import os
import pickle
import struct
import subprocess
import sys
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from oracle import assert_same, noise

import lazygrad as lg
from lazygrad.graph.dtypes import ALL

FORMAT_1 = Path(__file__).with_name("format_1.safetensors")


def state(T):
    """Everything that both frameworks can save."""
    x = noise(T, "cpu", 3, 4)
    return {
        "dtypes": OrderedDict((dtype.name, (x.abs() * 9).to(getattr(T, dtype.name))) for dtype in ALL),
        "views": [x.t(), x[1:, ::2], x[2, 1], x[0].expand(2, 4), x[:0]],
        "parameter": T.nn.Parameter(x.clone()),
        "plain": (None, True, 2**70, -0.5, float("nan"), float("inf"), "naïve", b"\x00\xff", b"", {1, 2}, []),
        "keys": {0: "int", "0": "text", (1, "a"): "tuple", None: "none", 0.5: "float"},
        "others": [x.shape, T.bfloat16, Counter([3, 3])],
    }


def check_state(loaded):
    assert_same(loaded, state(torch), rtol=0, atol=0)
    kinds = [type(x) for x in (loaded["dtypes"], loaded["parameter"], loaded["plain"], *loaded["others"])]
    assert kinds == [OrderedDict, lg.nn.Parameter, tuple, lg.Size, lg.dtype, Counter]
    assert loaded["parameter"].requires_grad


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.mark.parametrize("T", [lg, torch])
def test_state_is_loaded_as_it_was_saved(T, path):
    T.save(state(T), path)
    check_state(lg.load(path))


@pytest.mark.parametrize("T", [lg, torch])
def test_streams(T):
    stream = io.BytesIO()
    T.save(state(T), stream)
    stream.seek(0)
    check_state(lg.load(stream))


def test_a_file_of_format_1_still_loads():
    check_state(lg.load(FORMAT_1))


@pytest.mark.parametrize("T", [lg, torch])
def test_tied_weights_stay_tied_and_are_stored_once(T, path):
    x = T.ones(1000)
    T.save({"a": x.detach(), "b": x.detach()}, path)
    loaded = lg.load(path)
    loaded["a"].zero_()
    assert not loaded["b"].any() and path.stat().st_size < 8000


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


@pytest.mark.parametrize("T", [lg, torch])
def test_tensors_go_to_the_default_device_or_where_they_are_mapped(T, path, device):
    with lg.device("cpu"):
        T.save(T.ones(2), path)
        assert [lg.load(path, to).device.type for to in (device, {"cpu": device})] == [device] * 2
    with lg.device(device):
        assert lg.load(path).device.type == device
        assert lg.load(path, map_location=lambda storage, location: storage).is_cpu


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def fill_the_disk(arrays, name, metadata):
        Path(name).write_bytes(b"half")
        raise OSError("No space left on device")

    lg.save("old", path)
    with pytest.raises(TypeError, match="Linear at 'model'.*state_dict"):
        lg.save({"model": lg.nn.Linear(1, 1)}, path)
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(RuntimeError, match="model.pt.*No space"):
        lg.save("new", path)
    assert lg.load(path) == "old" and list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path):
    link = path.with_name("latest.pt")
    link.symlink_to(path)
    lg.save(1, link)
    path.chmod(0o640)
    lg.save(2, link)
    assert (lg.load(path), link.is_symlink(), path.stat().st_mode & 0o777) == (2, True, 0o640)


def test_missing_paths(path):
    with pytest.raises(FileNotFoundError):
        lg.load(path)
    with pytest.raises(RuntimeError, match="Parent directory"):
        lg.save(1, path / "inside")


def refused(path, reason):
    with pytest.raises(RuntimeError, match=f"model.pt: .*{reason}"):
        lg.load(path)


@pytest.mark.parametrize("T", [lg, torch])
def test_truncated_files_are_refused(T, path):
    T.save(state(T), path)
    whole = path.read_bytes()
    for length in 3, 8, 40, len(whole) // 2, len(whole) - 1:
        path.write_bytes(whole[:length])
        refused(path, "truncated")


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def with_tensor(dtype, shape, data):
    return with_header({"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(data)]}}, data)


def with_tree(tree, version="1"):
    metadata = {"lazygrad.format": version, "lazygrad.tree": tree, "lazygrad.default_device": "cpu"}
    return with_header({"__metadata__": metadata})


@pytest.mark.parametrize(
    "content, reason",
    [
        (b"", "empty"),
        (b"name,value\n1,2\n", "neither"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html>", "web page"),
        (pickle.dumps({"a": 1}), "pickle"),
        (struct.pack("<Q", 2**60) + b"{}", "header"),
        (with_tensor("F32", [2**40, 2**40], b"1234"), "damaged"),
        (with_tensor("U16", [1], b"12"), "'x' has the dtype U16"),
        (with_tensor("BOOL", [1], b"\x07"), "neither 0 nor 1"),
        (with_tree("1", version="2"), "format 2.*Upgrade"),
        (with_tree('["module","os"]'), "unknown kind"),
        (with_tree('["tensor","absent","cpu",false]'), "absent"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_foreign_files_are_refused(content, reason, path):
    path.write_bytes(content)
    refused(path, reason)


class Calls:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def test_a_checkpoint_runs_no_code(path):
    folder = path.with_name("made")
    torch.save(Calls(os.mkdir, (str(folder),)), path)
    with pytest.raises(pickle.UnpicklingError, match="mkdir"):
        lg.load(path, weights_only=False)
    assert not folder.exists()


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize(
    "layout, attributes, reason",
    [
        ((0, (2**40,), (1,)), None, "does not fit"),
        ((9999, (2,), (1,)), None, "does not fit"),
        ((0, (3000,) * 3, (1, 1, 1)), None, "does not fit"),
        ((0, (2,), (-1,)), None, "impossible"),
        ((0, (2**40,) * 2, (0, 0)), None, "impossible"),
        ((0, (2,), (1,)), {"_spec": None}, "sets attributes"),
    ],
)
def test_a_checkpoint_cannot_describe_more_than_it_holds(layout, attributes, reason, path):
    arguments = (torch.zeros(10_000).storage(), *layout, False, OrderedDict())
    torch.save(Calls(torch._utils._rebuild_tensor_v2, arguments, attributes), path)
    refused(path, reason)


def test_other_archives_are_refused(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")
    refused(path, "not a PyTorch checkpoint")


TRAINING = """
import sys
import lazygrad as torch

source, destination, steps = sys.argv[1:]
torch.manual_seed(len(source))
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
parts = {"model": model, "optimizer": optimizer, "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])}
if source:
    saved = torch.load(source)
    torch.set_rng_state(saved["random"])
    for name, part in parts.items():
        part.load_state_dict(saved[name])
for step in range(int(steps)):
    if step == 3:
        torch.save({"random": torch.get_rng_state()} | {k: part.state_dict() for k, part in parts.items()}, destination)
    optimizer.zero_grad()
    loss = model(torch.randn(16, 4)).square().mean()
    loss.backward()
    optimizer.step()
    parts["schedule"].step()
    print(loss.item())
"""


def test_training_resumes_in_a_new_process(path, device):
    def train(source, steps):
        environment = os.environ | {"LAZYGRAD_BACKEND": device, "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", TRAINING, source, path, str(steps)]
        return list(map(float, subprocess.check_output(command, env=environment).split()))

    unbroken = train("", 6)
    assert train(path, 3) == pytest.approx(unbroken[3:], rel=1e-5)


def test_numpy_scalars_and_tensors_with_attributes_in_a_checkpoint(path):
    numbers = [np.float64(0.25), np.float32(1.5), np.int64(-3), np.True_]
    weight, buffer = torch.nn.Parameter(torch.ones(2)), torch.nn.Buffer(torch.arange(3))
    weight.no_decay = True
    torch.save([numbers, weight, buffer], path)
    loaded = lg.load(path)
    assert repr(loaded[0]) == repr(numbers) and isinstance(loaded[1], lg.nn.Parameter)
    assert [x.tolist() for x in loaded[1:]] == [[1, 1], [0, 1, 2]]
    for other, reason in (np.str_("a"), "not a plain number"), (torch.ones(1).cfloat(), "a dtype or a layout"):
        torch.save(other, path)
        with pytest.raises(RuntimeError, match=reason):
            lg.load(path)
