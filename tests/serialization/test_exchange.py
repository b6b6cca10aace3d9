"""What survives a checkpoint, from lazygrad to itself, from PyTorch and to PyTorch."""

import argparse
import collections
import enum
import gc
import gzip
import io
import pickle
import struct
import tracemalloc
import weakref
import zipfile

import numpy as np
import pytest
import torch
from checkpoints import DIRECTION_IDS, DIRECTIONS, Calls, saved, state, tar_checkpoint
from oracle import assert_same, noise

import lazygrad as lg
from lazygrad.serialization import storages

both_ways = pytest.mark.parametrize(("writer", "reader"), DIRECTIONS, ids=DIRECTION_IDS)
both_formats = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


def views(T, device="cpu"):
    flat, image = T.arange(24.0, device=device), T.arange(24.0, device=device).view(1, 2, 3, 4)
    return {
        "part first": flat[3:9].view(2, 3).T,
        "flat": flat,
        "others": [flat[::5], flat[7], flat[:4].expand(2, 4), flat.unfold(0, 4, 2), flat[5:5], flat.view(4, 6).diag()],
        "channels last": (last := image.contiguous(memory_format=T.channels_last)),
        "of that": last[0, 1],
    }


def layout(tree):
    tensors = [x for value in tree.values() for x in (value if isinstance(value, list) else [value])]
    return [(x.tolist(), x.stride(), x.storage_offset()) for x in tensors if x.numel()]


@both_ways
@both_formats
def test_views_stay_views(writer, reader, is_zip, device):
    place = device if writer is lg else "cpu"
    file = saved(writer, views(writer, place), _use_new_zipfile_serialization=is_zip)
    got, want = reader.load(file, device if reader is lg else "cpu"), views(torch)
    assert layout(got) == layout(want)
    for tree in got, want:
        tree["part first"].mul_(2)
        tree["of that"].neg_()
    assert layout(got) == layout(want)


@both_ways
def test_a_conjugate_stays_a_view(writer, reader):
    x = writer.tensor([1j, 2j, 3j], device="cpu")
    conjugate, whole = reader.load(saved(writer, [x[1:].conj(), x]), "cpu")
    whole.mul_(2)
    assert conjugate.is_conj() and conjugate.tolist() == [-4j, -6j]


def test_a_tensor_that_fills_its_storage_is_loaded_as_a_plain_stored_one(device):
    x = torch.ones(2, 3, 4, 5)
    for loaded in lg.load(saved(torch, [x, x.detach(), x.to(memory_format=torch.channels_last)]), device):
        assert not loaded._chain and loaded._storage.value.buffer is not None


@both_formats
def test_pytorch_opens_plain_data_with_its_defaults(is_zip, tmp_path):
    def sample(T):
        content = state(T) | {"more": [bytearray(b"ab"), 1j, T.strided, T.FloatTensor, T.device("cuda", 1)]}
        return content | {"plain": [x for x in content["plain"] if x != b""]}  # PyTorch refuses its own empty bytes

    with lg.device("cpu"):
        lg.save(sample(lg), path := tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    for mmap in {False, is_zip}:
        assert repr(torch.load(path, mmap=mmap)) == repr(sample(torch))
    more = lg.load(saved(torch, sample(torch)))["more"]
    assert more == [bytearray(b"ab"), 1j, lg.strided, lg.FloatTensor, lg.device("cuda:1")]


def test_pytorch_opens_what_was_on_any_device(device):
    with lg.device(device):
        file = saved(lg, [lg.ones(1), lg.ones(1, device="cpu")])
        assert [x.device.type for x in lg.load(file)] == [device, "cpu"]
    file.seek(0)
    places = []
    torch.load(file, lambda storage, location: places.append(location) or storage)
    assert places == ["cuda:0" if device == "cuda" else "cpu", "cpu"]


def test_the_meta_device():
    x = torch.ones(2, 3)
    with lg.device("meta"):
        assert lg.load(saved(torch, x)).sum().item() == 6
    assert lg.load(saved(torch, x.T), "meta").stride() == (1, 3)
    for writer, reader in DIRECTIONS:
        loaded = reader.load(saved(writer, writer.ones(2, 3, device="meta").T))
        assert (loaded.is_meta, loaded.shape, loaded.stride()) == (True, (3, 2), (1, 3))


@both_ways
def test_attributes_and_identity_survive(writer, reader):
    weight, plain = writer.nn.Parameter(writer.ones(2), False), writer.ones(1, requires_grad=True) * 2
    weight.no_decay, plain.mean, plain.owner = True, 0.5, weight
    buffer = writer.nn.Buffer(writer.zeros(1), persistent=False)
    weight, again, plain, buffer = reader.load(saved(writer, [weight, weight, plain, buffer]), "cpu")
    assert type(weight) is reader.nn.Parameter and weight is again is plain.owner and not weight.requires_grad
    assert (weight.no_decay, plain.mean, plain.requires_grad, plain.is_leaf) == (True, 0.5, True, True)
    assert isinstance(buffer, reader.nn.Buffer) and buffer.persistent is False


@pytest.mark.filterwarnings("ignore:TypedStorage")
@both_ways
@both_formats
def test_bare_storages(writer, reader, is_zip):
    x = writer.arange(6.0, device="cpu").view(2, 3)
    content = [x.storage(), x, writer.ones(2, device="cpu").untyped_storage()]
    storage, x, alone = reader.load(saved(writer, content, _use_new_zipfile_serialization=is_zip), "cpu")
    assert (len(storage), storage.dtype, storage.data_ptr()) == (6, reader.float32, x.data_ptr())
    assert (alone.nbytes(), alone.device.type) == (8, "cpu")


def test_memory_that_is_shared_with_numpy_is_saved_as_it_is_now():
    x = lg.from_numpy(array := np.zeros((2, 3), order="F"))
    array[0, 1] = 5
    loaded = lg.load(saved(lg, [x, x[0]]))
    array[0, 2] = 7
    assert [y.tolist() for y in loaded] == [[[0, 5, 0], [0, 0, 0]], [0, 5, 0]] and loaded[0].stride() == (1, 2)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_what_is_loaded_is_freed_without_the_collector(name, tmp_path):
    lg.save({"x": lg.ones(2)}, tmp_path / name)
    gc.disable()
    try:
        storage = weakref.ref(lg.load(tmp_path / name)["x"]._storage)
        assert storage() is None
    finally:
        gc.enable()


def test_a_version_compares_as_pytorchs_does():
    version = lg.load(saved(torch, theirs := torch.torch_version.TorchVersion("2.13.0+cpu")))
    for other in "2.9", "2.13.0", "2.13.0+cpu", "2.13.0rc1", "2.13.0.post1", (2, 14):
        assert (version < other, version == other) == (theirs < other, theirs == other)


class Tagged(lg.Tensor):
    pass


def test_a_subclass_of_tensor_keeps_its_type():
    x = lg.arange(3.0).as_subclass(Tagged)
    x.unit = "m"
    with pytest.raises(RuntimeError, match="Tagged"):
        lg.load(saved(lg, x))
    with lg.serialization.safe_globals([Tagged]):
        loaded = lg.load(saved(lg, x))
    assert (type(loaded), loaded.unit, loaded.tolist()) == (Tagged, "m", [0, 1, 2])


@both_ways
def test_a_state_dict_keeps_the_versions_of_its_modules(writer, reader):
    def versioned(T):
        class Versioned(T.nn.Linear):
            _version = 3

            def _load_from_state_dict(self, state, prefix, metadata, *others):
                self.seen = metadata.get("version")
                super()._load_from_state_dict(state, prefix, metadata, *others)

        return T.nn.Sequential(T.nn.ReLU(), Versioned(1, 1))

    loaded, model = reader.load(saved(writer, versioned(writer).state_dict()), "cpu"), versioned(reader)
    assert loaded._metadata == versioned(torch).state_dict()._metadata
    model.load_state_dict(loaded)
    assert model[1].seen == 3
    model.load_state_dict(dict(loaded))
    assert model[1].seen is None


@pytest.mark.parametrize("T", [lg, torch])
def test_a_subclass_converts_what_is_loaded_into_it(T):
    class Rounding(T.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            args = (args[0], args[1].round()) if function is T.Tensor.copy_ else args
            return super().__torch_function__(function, types, args, kwargs)

    layer = T.nn.PReLU()
    layer.weight = T.nn.Parameter(T.ones(1).as_subclass(Rounding))
    layer.load_state_dict({"weight": T.tensor([2.75])})
    assert layer.weight.item() == 3


class Settings(dict):
    pass


class Mode(enum.IntEnum):
    FAST = 1


Stats = collections.namedtuple("Stats", "mean std")


@both_ways
@both_formats
def test_other_objects_need_consent_and_keep_their_types(writer, reader, is_zip):
    settings = Settings(lr=1)
    settings.best = 0.9
    for x in settings, Mode.FAST, Stats(0, 1), collections.defaultdict(list), argparse.Namespace(width=6):
        file = saved(writer, x, _use_new_zipfile_serialization=is_zip)
        with pytest.raises(pickle.UnpicklingError, match=type(x).__name__):
            reader.load(file)
        file.seek(0)
        loaded = reader.load(file, weights_only=False)
        assert (type(loaded), loaded, getattr(loaded, "best", 0)) == (type(x), x, getattr(x, "best", 0))


@both_ways
def test_functions_and_named_results(writer, reader):
    F, x = writer.nn.functional, writer.arange(3.0)
    content = [writer.tanh, F.gelu, F.logsigmoid, writer.special.erf, writer.linalg.norm, x.topk(2)]
    *functions, top = reader.load(saved(writer, content), "cpu", weights_only=False)
    got = [function(reader.arange(3.0, device="cpu")).sum().item() for function in functions]
    assert got == pytest.approx([function(x).sum().item() for function in content[:-1]], rel=1e-5)
    assert top.indices.tolist() == [2, 1]


def test_a_generator_goes_on_from_where_it_was():
    generator = lg.Generator().manual_seed(3)
    lg.rand(2, generator=generator)
    loaded = lg.load(saved(lg, generator), weights_only=False)
    assert lg.rand(3, generator=loaded).tolist() == lg.rand(3, generator=generator).tolist()
    for writer, reader in DIRECTIONS:
        assert reader.load(saved(writer, writer.Generator().manual_seed(7)), weights_only=False).initial_seed() == 7


def test_a_missing_module_of_the_program_raises_its_own_error():
    file = saved(torch, Mode.FAST, _use_new_zipfile_serialization=False)
    with pytest.raises(ModuleNotFoundError, match="absent"):
        lg.load(io.BytesIO(file.read().replace(__name__.encode(), b"absent")), weights_only=False)


def rewritten(file, change):
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(stream := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name.partition("/")[2], old.read(name)))
    return io.BytesIO(stream.getvalue())


def test_a_file_without_checksums_loads_and_a_wrong_checksum_does_not():
    x = torch.full((9,), 1.5)
    torch.serialization.set_crc32_options(False)
    try:
        assert_same(lg.load(saved(torch, x)), x)
    finally:
        torch.serialization.set_crc32_options(True)
    with pytest.raises(RuntimeError, match="CRC"):
        lg.load(io.BytesIO(saved(torch, x).read().replace(struct.pack("<f", 1.5), bytes(4), 1)))


def test_a_file_from_a_big_endian_machine():
    changed = {"byteorder": b"big", "data/0": struct.pack(">3f", 1, 2, 3)}
    file = rewritten(saved(torch, torch.zeros(3)), changed.get)
    assert lg.load(file).tolist() == [1, 2, 3]


def test_tensors_from_devices_that_lazygrad_lacks():
    file = rewritten(saved(torch, [torch.ones(1), torch.device("mps")]), lambda _, data: data.replace(b"cpu", b"mps"))
    with pytest.raises(RuntimeError, match="tensors on mps; pass map_location"):
        lg.load(file)
    file.seek(0)
    x, place = lg.load(file, "cpu")
    assert (x.tolist(), place.type) == ([1], "mps")
    xla = Calls(torch._utils._rebuild_device_tensor_from_cpu_tensor, (torch.ones(1), torch.half, "xla:0", False))
    assert lg.load(saved(torch, xla), "cpu").dtype is lg.half


@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_the_other_ways_to_rebuild_a_tensor():
    x = torch.arange(6.0)
    old = Calls(torch.FloatTensor, (), (x.storage(), 1, (2,), (2,)))
    recipes = [
        old,
        Calls(torch.nn.Parameter, (), (x, None, None, False, False)),
        Calls(torch.nn.Parameter, (x, True)),
        Calls(torch._utils._rebuild_tensor, (x.storage(), 2, (2,), (1,))),
        Calls(torch._utils._rebuild_tensor_v3, (x.clone().untyped_storage(), 1, (2,), (1,), False, {}, torch.float32)),
        x._neg_view(),
    ]
    want = torch.load(saved(torch, recipes), weights_only=False)
    for trusted in False, True:
        got = lg.load(saved(torch, recipes), weights_only=not trusted)
        assert [(y.tolist(), y.requires_grad) for y in got] == [(y.tolist(), y.requires_grad) for y in want]


@pytest.mark.filterwarnings("ignore")
def test_the_tar_format_of_the_first_releases(tmp_path):
    (path := tmp_path / "old.pth").write_bytes(tar_checkpoint())
    got, want = lg.load(path), torch.load(path, weights_only=False)
    assert layout(got)[0] == layout(want)[0] and got["part"].tolist() == want["part"].tolist() == [3, 4]
    assert isinstance(got["weight"], lg.nn.Parameter)


@both_ways
def test_one_stream_holds_several_checkpoints_of_the_old_format(writer, reader):
    stream = io.BytesIO()
    for n in 1, 2:
        writer.save(writer.ones(n), stream, _use_new_zipfile_serialization=False)
    stream.seek(0)
    assert [len(reader.load(stream, "cpu")) for _ in range(2)] == [1, 2]
    with pytest.raises(EOFError):
        reader.load(stream)


@both_ways
def test_streams_that_are_compressed_or_have_other_data_first(writer, reader, tmp_path):
    with gzip.open(tmp_path / "a.gz", "wb") as file:
        file.write(b"header")
        writer.save(writer.ones(2), file)
    with gzip.open(tmp_path / "a.gz") as file:
        file.read(6)
        assert reader.load(file, "cpu").tolist() == [1, 1]


@pytest.mark.parametrize("zip64_from", [zipfile.ZIP64_LIMIT, 100])
def test_records_are_aligned_so_that_pytorch_can_map_them(zip64_from, tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", zip64_from)
    lg.save([lg.arange(n, dtype=lg.int16) for n in (1, 7, 300, 33)], path := tmp_path / "a.pt")
    loaded = torch.load(path, "cpu", mmap=True)
    assert [x.data_ptr() % 64 for x in loaded] == [0] * 4
    assert_same(lg.load(path), loaded)


@both_formats
def test_storages_move_in_chunks(is_zip, tmp_path, monkeypatch, device):
    monkeypatch.setattr(storages, "CHUNK_BYTES", 1 << 18)
    monkeypatch.setattr(storages, "READ_BYTES", 1 << 18)
    x, path = noise(lg, device, 1000, 1001).realize(), tmp_path / "a.pt"
    for _ in range(2):  # the first turn compiles
        tracemalloc.start()
        lg.save(x, path, _use_new_zipfile_serialization=is_zip)
        loaded = lg.load(path, device)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes // 2 and lg.equal(loaded, x)


def test_named_results_and_containers_keep_their_kind(tmp_path):
    x, listed = lg.ones(2, device="cpu"), lg.nn.ParameterList([lg.ones(1, device="cpu")])
    listed.scale = lg.nn.Parameter(x)
    lg.save([x.sort(), x.topk(1), x.min(0), x.cummax(0), listed], tmp_path / "ours.pt")
    *results, theirs = loaded = torch.load(tmp_path / "ours.pt", weights_only=False)
    assert [type(result).__name__ for result in results] == ["sort", "topk", "min", "cummax"] and len(theirs) == 1
    torch.save(loaded, tmp_path / "theirs.pt")
    back = lg.load(tmp_path / "theirs.pt", weights_only=False)
    assert type(back[0]) is type(x.sort()) and len(back[-1]) == 1 and back[-1].scale.shape == (2,)
