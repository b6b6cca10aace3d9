"""Saving and loading: round trips, other tools' files, and files that must be refused."""

import io
import json
import os
import pickle
import struct
import subprocess
import sys
import tempfile
import zipfile
from collections import OrderedDict
from unittest import mock

import numpy as np
import pytest
import torch
from checkpoints import Calls, check_state, state

import lazygrad as lg
from lazygrad.serialization import storages


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.mark.parametrize("T", [lg, torch])
@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}], ids=str)
def test_state_is_loaded_as_it_was_saved(T, options, path):
    T.save(state(T), path, **options)
    check_state(lg.load(path))


@pytest.mark.parametrize("T", [lg, torch])
def test_streams(T):
    stream = io.BytesIO()
    T.save(state(T), stream)
    stream.seek(0)
    check_state(lg.load(stream))


@pytest.mark.parametrize("T", [lg, torch])
def test_tied_weights_stay_tied_and_are_stored_once(T, path):
    x = T.ones(1000)
    T.save({"a": x.detach(), "b": x.detach()}, path)
    loaded = lg.load(path)
    loaded["a"].zero_()
    assert not loaded["b"].any() and path.stat().st_size < 8000


@pytest.mark.parametrize("T", [lg, torch])
def test_tensors_go_to_the_default_device_or_where_they_are_mapped(T, path, device):
    with lg.device("cpu"):
        T.save(T.ones(2), path)
        assert [lg.load(path, to).device.type for to in (device, {"cpu": device})] == [device] * 2
    with lg.device(device):
        assert lg.load(path).device.type == device
        assert lg.load(path, map_location=lambda storage, location: storage).is_cpu


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def fill_the_disk(storage):
        yield b"half"
        raise OSError("No space left on device")

    lg.save("old", path)
    with pytest.raises((pickle.PicklingError, AttributeError), match="lambda"):
        lg.save({"f": lambda: 0}, path)
    with pytest.raises(IndexError):
        lg.save([lg.ones(2), lg.ones(2)[lg.ones(1).long() * 5]], path)
    monkeypatch.setattr(storages.SavedStorage, "chunks", fill_the_disk)
    with pytest.raises(RuntimeError, match="model.pt.*No space"):
        lg.save(lg.ones(2), path)
    assert lg.load(path) == "old" and list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path):
    link = path.with_name("latest.pt")
    link.symlink_to(path)
    lg.save(1, link)
    path.chmod(0o640)
    lg.save(2, link)
    assert (lg.load(path), link.is_symlink(), path.stat().st_mode & 0o777) == (2, True, 0o640)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors"])
def test_an_open_handle_sees_what_is_saved(tmp_path, suffix):
    with tempfile.NamedTemporaryFile(dir=tmp_path, suffix=suffix) as file:
        for value in 1, 2:
            lg.save(value, file.name)
            assert lg.load(io.BytesIO(os.pread(file.fileno(), 1 << 20, 0))) == value
        with pytest.raises(IndexError):
            lg.save([lg.ones(2), lg.ones(2)[lg.ones(1).long() * 5]], file.name)
        assert lg.load(file.name) == 2 and [*map(str, tmp_path.iterdir())] == [file.name]


def test_a_failed_copy_into_an_open_file_leaves_the_draft(path, monkeypatch):
    monkeypatch.setattr("shutil.copyfile", mock.Mock(side_effect=OSError("No space left on device")))
    with path.open("wb"), pytest.raises(RuntimeError, match="No space left.* is whole in ") as caught:
        lg.save(1, path)
    assert lg.load(str(caught.value).rpartition(" is whole in ")[2]) == 1


@pytest.mark.parametrize("is_zip", [True, False])
def test_an_open_file_is_flushed(path, is_zip):
    with path.open("wb") as file:
        lg.save(1, file, _use_new_zipfile_serialization=is_zip)
        assert lg.load(path) == 1


def test_the_last_of_several_archives_is_not_taken_for_the_first(path):
    with path.open("wb") as file:
        lg.save(1, file)
        start = file.tell()
        lg.save(2, file)
    refused(path, "several zip archives")
    with path.open("rb") as file:
        file.seek(start)
        assert lg.load(file) == 2


def test_missing_paths(path):
    with pytest.raises(FileNotFoundError):
        lg.load(path)
    with pytest.raises(RuntimeError, match="Parent directory"):
        lg.save(1, path / "inside")


def refused(path, reason):
    with pytest.raises(RuntimeError, match=f"model.pt: .*{reason}"):
        lg.load(path)


@pytest.mark.parametrize("T", [lg, torch])
@pytest.mark.parametrize("is_zip", [True, False])
def test_truncated_files_are_refused(T, is_zip, path):
    T.save(state(T), path, _use_new_zipfile_serialization=is_zip)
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


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_checkpoint_runs_code_only_if_it_is_trusted(is_zip, path, monkeypatch):
    folder = path.with_name("made")
    torch.save(Calls(os.mkdir, (str(folder),)), path, _use_new_zipfile_serialization=is_zip)
    for options in {}, {"weights_only": True}, {"pickle_module": pickle}:
        with pytest.raises(pickle.UnpicklingError, match="mkdir"), lg.serialization.safe_globals([os.mkdir]):
            lg.load(path, **options)
    with monkeypatch.context() as patch, pytest.raises(pickle.UnpicklingError, match="mkdir"):
        patch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "1")
        lg.load(path, weights_only=False)
    assert not folder.exists()
    lg.load(path, weights_only=False)
    assert folder.exists()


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


@pytest.mark.parametrize("T", [lg, torch])
def test_numpy_numbers_and_arrays_load_by_default(T, path):
    table = np.arange(6, dtype=np.uint16).reshape(2, 3)
    data = [np.float64(0.25), np.int64(-3), np.True_, table, table.T, table[:0], table.astype(">f4"), np.array(2.0)]
    T.save(data, path)
    assert repr(lg.load(path)) == repr(torch.load(path, weights_only=False))
    for other in np.str_("a"), np.array([{}]):
        T.save(other, path)
        refused(path, "not a plain number")


@pytest.mark.filterwarnings("ignore")
def test_dtypes_and_layouts_that_lazygrad_lacks_are_named(path):
    x = torch.ones(2)
    for other, name in (x.chalf(), "complex32"), (x.to_sparse(), "sparse"), (x.to(torch.uint16), "uint16"):
        torch.save(other, path)
        for trusted in False, True:
            with pytest.raises(RuntimeError, match=f"a dtype or a layout.*{name}"):
                lg.load(path, weights_only=not trusted)
