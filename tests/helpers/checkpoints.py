"""Samples for the tests of files."""

import io
import pickle
import struct
import tarfile
from collections import Counter, OrderedDict

import torch
from oracle import assert_same, noise

import lazygrad as lg
from lazygrad.graph.dtypes import REAL

# The framework that writes, and the one that reads.
DIRECTIONS = [(lg, lg), (torch, lg), (lg, torch)]
DIRECTION_IDS = ["ours", "from_pytorch", "to_pytorch"]


def state(T):
    """Everything that both frameworks can save."""
    x = noise(T, "cpu", 3, 4)
    return {
        "dtypes": OrderedDict((dtype.name, (x.abs() * 9).to(getattr(T, dtype.name))) for dtype in REAL),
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


class Calls:
    def __init__(self, *recipe):
        self.recipe = recipe

    def __reduce__(self):
        return self.recipe


def saved(T, x, **options):
    T.save(x, stream := io.BytesIO(), **options)
    stream.seek(0)
    return stream


def tar_checkpoint():
    """A transposed parameter and a part of its storage, in the format of PyTorch's first releases."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, x):
            return x[3:] if isinstance(x, str) and x.startswith("id:") else None

    def dumped(*values):
        stream = io.BytesIO()
        for x in values:
            stream.write(x) if isinstance(x, bytes) else Pickler(stream, 2).dump(x)
        return stream.getvalue()

    storage = (1, "cpu", torch.FloatStorage), struct.pack("<q6f", 6, *range(6))
    matrix = (3, 1, torch.FloatTensor), struct.pack("<6q", 2, 3, 2, 1, 3, 0)
    part = (4, 2, torch.FloatTensor), struct.pack("<4q", 1, 2, 1, 1)
    members = {
        "storages": dumped(1, *storage, [(2, 1, 2, 4)]),
        "tensors": dumped(2, *matrix, *part),
        "pickle": dumped(OrderedDict(weight=Calls(torch.nn.Parameter, ("id:3",)), part="id:4")),
    }
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w", format=tarfile.PAX_FORMAT) as tar:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return stream.getvalue()
