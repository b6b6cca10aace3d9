"""Whatever a file holds, `load` gives a result or its own error, quickly and in little memory."""

import contextlib
import io
import json
import pickle
import struct
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from capped import capped
from checkpoints import tar_checkpoint
from fuzzing import damaged, fuzzing, with_an_odd_value
from hypothesis import given
from hypothesis import strategies as st

import lazygrad as lg


def sample(T):
    x = T.arange(6.0).view(2, 3)
    p, others = T.nn.Parameter(x), [{3}, b"a", x.shape, np.float32(1), np.ones(2), x.device, x.dtype]
    p.no_decay = True
    return {"x": x, "view": x.T[1:], "p": p, (1, 2): others, "state": T.nn.PReLU().state_dict()}


def saved(T, state, **options):
    T.save(state, stream := io.BytesIO(), **options)
    return stream.getvalue()


def as_safetensors(state):
    with tempfile.TemporaryDirectory() as folder:
        lg.save(state, path := Path(folder, "state.safetensors"))
        return path.read_bytes()


def entries(checkpoint):
    with zipfile.ZipFile(io.BytesIO(checkpoint)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(files, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(f"archive/{name}", content)
    return stream.getvalue()


def split(content):
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def joined(header, data):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def with_tree(content, text):
    header, data = split(content)
    header["__metadata__"]["lazygrad.tree"] = text
    return joined(header, data)


def load(content):
    with capped():
        return lg.load(io.BytesIO(content), map_location="cpu")


@st.composite
def damaged_files(draw, kind):
    with lg.device("cpu"):
        if kind == "tar":
            content = tar_checkpoint()
        elif kind in ("zip", "pickle", "legacy"):
            content = saved(torch, sample(torch), _use_new_zipfile_serialization=kind != "legacy")
        else:
            content = as_safetensors(sample(lg))
    if kind == "pickle":  # with the archive's checksums right
        files = entries(content)
        return zipped(files | {"data.pkl": draw(damaged(files["data.pkl"]))})
    if kind in ("zip", "bytes", "legacy", "tar"):
        return draw(damaged(content))
    header, data = split(content)
    if (key := f"lazygrad.{kind}") in (metadata := header["__metadata__"]):
        metadata[key] = json.dumps(draw(with_an_odd_value(json.loads(metadata[key]))))
        return joined(header, data)
    if kind == "plain":
        del header["__metadata__"]
    return joined(draw(with_an_odd_value(header)), data)


@pytest.mark.parametrize(
    "kind", ["bytes", "header", "plain", "tree", "views", "attributes", "zip", "pickle", "legacy", "tar"]
)
@fuzzing
@given(data=st.data())
def test_any_damage_gives_a_result_or_a_refusal(kind, data):
    content = data.draw(damaged_files(kind))
    with contextlib.suppress(pickle.UnpicklingError):
        load(content)


DEEP, DOUBLED = b")" + b"\x85" * 200_000, b")" + b"2\x86" * 60
ROWS = entries(saved(torch, torch.ones(1).expand(2**27)))
EXPANDED = ROWS["data.pkl"][2:-1]  # the opcodes that make that tensor


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (b"}" + DEEP + b"Ns", "nested too deeply"),
        (b"(" + DEEP + b"\x91", "nested too deeply"),
        (b"\x8f(" + DEEP + b"\x90", "nested too deeply"),
        (b"}(" + DOUBLED + b"Nu", "far more than it holds"),
        (b"cbuiltins\nset\n]" + DOUBLED + b"a\x85R", "far more than it holds"),
        (b"cbuiltins\nset\n" + EXPANDED + b"\x85R", "set of a Tensor"),
        (b"cbuiltins\nset\n" + EXPANDED + b"R", "no tuple of arguments"),
        (EXPANDED + b"NNs", "no dict"),
        (b"cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R", "bytearray of a int"),
        (b"cbuiltins\nbytes\nJ\xff\xff\xff\x7f\x85\x81", "bytes of a int"),
        (b"ctorch\nFloatTensor\nJ\xff\xff\xff\x7f\x85R", "FloatTensor of a int"),
        (b"cnumpy\nndarray\nJ\xff\xff\xff\x7f\x85R", "calls a type"),
        (b"ccollections\nOrderedDict\n]" + EXPANDED + b"a\x85R", "OrderedDict of a list"),
        (b"ccollections\nOrderedDict\n)R}Vappend\ncbuiltins\nbytearray\nsbJ\xff\xff\xff\x7fa", "no list"),
        (b"ctorch._tensor\n_rebuild_from_type_v2\n(cbuiltins\nset\nctorch\nTensor\n)NtR", "not for tensors"),
        (b"ctorch._utils\n_rebuild_parameter_with_state\n(" + EXPANDED + b"\x89N}V_storage\nNstR", "uses itself"),
        (b"ctorch\nload\n", "no code is run"),
        (b"\x8e" + struct.pack("<Q", 2**60), "damaged"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_pickle_cannot_describe_more_than_it_holds(code, reason):
    with pytest.raises(RuntimeError, match=reason):
        load(zipped(ROWS | {"data.pkl": b"\x80\x02" + code + b"."}))


def test_compression_cannot_hide_a_huge_pickle():
    with pytest.raises(RuntimeError, match="claims? far more"):
        load(zipped({"data.pkl": b"}" * 2_000_000, "padding": bytes(range(256)) * 40}, zipfile.ZIP_DEFLATED))


def test_tensors_together_cannot_claim_too_much():
    x = torch.zeros(10_000)
    with pytest.raises(RuntimeError, match="together claim far more"):
        load(saved(torch, [x.as_strided((3000, 3000), (1, 1), n) for n in range(100)]))


def test_a_checkpoint_of_many_small_things_still_loads():
    rows = {(str(n), n): row for n, row in enumerate(torch.arange(600.0).view(-1, 2))}
    loaded = load(zipped(entries(saved(torch, [rows, set(range(50_000))])), zipfile.ZIP_DEFLATED))
    assert loaded[0]["299", 299].tolist() == [598, 599] and len(loaded[1]) == 50_000


@pytest.mark.parametrize(
    ("tree", "reason"),
    [
        ('["list",' * 100_000 + "1" + "]" * 100_000, "nested too deeply"),
        ('["list"' + ',["array","0"]' * 9 + "]", "twice"),
    ],
    ids=["deep", "repeated"],
)
def test_a_tree_cannot_describe_more_than_it_holds(tree, reason):
    with pytest.raises(RuntimeError, match=reason):
        load(with_tree(as_safetensors([np.ones(9)]), tree))
