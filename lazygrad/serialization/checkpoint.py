"""Reads PyTorch's zip checkpoints. Their pickle can reach only the stand-ins listed here, so it runs no code."""

from __future__ import annotations

import functools
import math
import os
import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from typing import Any, ClassVar, NamedTuple

import numpy as np

from lazygrad.engine.signature import Size
from lazygrad.graph.dtypes import DType
from lazygrad.nn.parameter import Parameter
from lazygrad.serialization.placement import Placement
from lazygrad.serialization.tree import DTYPES
from lazygrad.serialization.unpickling import BoundedUnpickler
from lazygrad.tensors.conversion import TYPE_NAMES
from lazygrad.tensors.device import device
from lazygrad.tensors.tensor import Tensor

# How much compression, or overlapping strides, may enlarge what is in the file. PyTorch itself compresses nothing.
MAX_GROWTH = 1100
MAX_PICKLE_GROWTH = 16  # each byte of a pickle can become an object


class _NumpyType:
    """Stands for the dtype of a NumPy scalar, such as an accuracy that a script has kept beside its weights."""

    def __init__(self, code: str, *flags: bool) -> None:
        if not re.fullmatch("[biuf][1248]", code):
            raise ValueError(f"it holds NumPy data of the type {code!r}, which is not a plain number")
        self.dtype = np.dtype(code)

    def scalar(self, data: bytes) -> Any:
        (number,) = np.frombuffer(data, self.dtype)
        return number


def _parameter(data: Tensor, requires_grad: bool, hooks: Any, attributes: Any = None) -> Parameter:
    return Parameter(data, requires_grad)


def _collection(kind: type) -> Any:
    """Given a tensor, the class itself would go through rows that the file does not hold."""

    def make(items: Any = ()) -> Any:
        if not isinstance(items, tuple | list | dict) or (
            kind is OrderedDict and any(isinstance(x, Tensor) for x in items)
        ):
            raise ValueError(f"it makes a {kind.__name__} of a {type(items).__name__}")
        return kind(items)

    return make


_GLOBALS: dict[str, Any] = {
    "collections.OrderedDict": _collection(OrderedDict),
    "collections.Counter": _collection(Counter),
    "builtins.set": _collection(set),
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, encoding: text.encode("latin-1"),  # how protocol 2 writes bytes
    "torch.Size": _collection(Size),
    "torch.device": lambda *parts: device(*parts),
    "torch._utils._rebuild_parameter": _parameter,
    # These three are for tensors on which a program has set attributes, which are dropped.
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, kind, arguments, attributes: rebuild(*arguments[:8]),
    "torch.Tensor": None,
    "numpy.dtype": _NumpyType,
    **{
        f"numpy.{core}.multiarray.scalar": lambda kind, data: _NumpyType.scalar(kind, data)
        for core in ("core", "_core")
    },
    **{f"torch.{name}": dtype for name, dtype in DTYPES.items()},
    **{f"torch.{name.replace('Tensor', 'Storage')}": dtype for dtype, name in TYPE_NAMES.items()},
}


class _Storage(NamedTuple):
    dtype: DType
    key: str
    location: str
    length: int


class _Archive:
    def __init__(self, file: zipfile.ZipFile, nbytes: int) -> None:
        pickles = [name for name in file.namelist() if name.endswith("/data.pkl") and name.count("/") == 1]
        if len(pickles) != 1:
            raise ValueError("it is a zip archive, but not a PyTorch checkpoint: it has no data.pkl")
        if sum(entry.file_size for entry in file.infolist()) > MAX_GROWTH * nbytes:
            raise ValueError(f"its entries claim far more than its {nbytes} bytes can hold")
        self.file, self.folder = file, pickles[0].removesuffix("data.pkl")
        self.allowance = MAX_GROWTH * nbytes  # for all tensors together
        self.read = functools.lru_cache(1)(lambda name, folder=self.folder: file.read(folder + name))
        if file.getinfo(pickles[0]).file_size > max(MAX_PICKLE_GROWTH * nbytes, 1 << 20):
            raise ValueError(f"its pickle claims far more than its {nbytes} bytes can hold")
        if self.has("constants.pkl"):
            raise ValueError("it is a TorchScript program. Save the model's state_dict() instead")
        if self.has("byteorder") and self.read("byteorder") != b"little":
            raise ValueError("it was written on a big-endian machine")

    def has(self, name: str) -> bool:
        return self.folder + name in self.file.namelist()

    def elements(self, storage: _Storage, offset: int, shape: tuple[int, ...], steps: tuple[int, ...]) -> np.ndarray:
        flat = np.frombuffer(self.read(f"data/{storage.key}"), storage.dtype.numpy)
        if 0 in shape:
            return np.empty(shape, flat.dtype)
        last = offset + sum((extent - 1) * step for extent, step in zip(shape, steps, strict=True))
        if last >= flat.size or math.prod(shape) > MAX_GROWTH * flat.size:
            raise ValueError(f"a tensor of shape {shape} does not fit in its storage of {flat.size} elements")
        self.allowance -= math.prod(shape) * flat.itemsize
        if self.allowance < 0:
            raise ValueError("its tensors together claim far more than it holds")
        return np.lib.stride_tricks.as_strided(flat[offset:], shape, [step * flat.itemsize for step in steps])


class _Unpickler(BoundedUnpickler):
    def __init__(self, archive: _Archive, placement: Placement) -> None:
        super().__init__(archive.read("data.pkl"))
        self.archive, self.placement = archive, placement

    def find_class(self, module: str, name: str) -> Any:
        full = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if full == "torch._utils._rebuild_tensor_v2":
            return self._tensor
        if full not in _GLOBALS and re.fullmatch(r"torch\.(\w+Storage|_utils\._rebuild_\w+)", full):
            raise ValueError(f"it has a tensor of a dtype or a layout that lazygrad does not have, which needs {full}")
        if full not in _GLOBALS:
            raise ValueError(f"it needs {full}, and lazygrad runs no code from a file. Save tensors and plain data")
        return _GLOBALS[full]

    def persistent_load(self, pid: Any) -> _Storage:
        if type(pid) is not tuple:
            raise ValueError(f"it names a storage by a {type(pid).__name__}")
        return _Storage(*pid[1:])

    def _tensor(
        self, storage: _Storage, offset: int, size: Any, steps: Any, requires_grad: bool, hooks: Any, flags: Any = None
    ) -> Tensor:
        if type(size) not in (tuple, Size) or type(steps) is not tuple or max(len(size), len(steps)) > 64:
            raise ValueError("a tensor's shape and strides must be tuples of up to 64 numbers")
        if flags:
            raise ValueError(f"a tensor has the flags {flags}, which lazygrad does not have")
        if not all(type(n) is int and 0 <= n < 1 << 63 for n in (offset, *size, *steps)) or math.prod(size) >> 63:
            raise ValueError(f"a tensor has the impossible shape {size}, strides {steps} or offset {offset}")
        # An axis that was expanded is read once, and expanded again.
        shape = tuple(extent if step else min(extent, 1) for extent, step in zip(size, steps, strict=True))
        view = (storage, offset, shape, tuple(steps))
        x = self.placement.shared(view, lambda: self.archive.elements(*view), storage.location)
        return (x if shape == tuple(size) else x.expand(size)).requires_grad_(requires_grad)

    def _build(self) -> None:
        """The opcode that sets attributes. Those of a `state_dict` are versions of PyTorch's layers."""
        state, owner = self.stack.pop(), self.stack[-1]
        if type(owner) is _NumpyType:
            self.measure([state])
            owner.dtype = owner.dtype.newbyteorder(state[1])
        elif type(owner) is not OrderedDict:
            raise ValueError(f"it sets attributes on a {type(owner).__name__}")

    dispatch: ClassVar[dict[int, Any]] = {**BoundedUnpickler.dispatch, pickle.BUILD[0]: _build}


def load(path: str, placement: Placement) -> Any:
    if not zipfile.is_zipfile(path):
        raise ValueError("it starts as a zip archive, but its end is missing, so it is truncated")
    with zipfile.ZipFile(path) as file:
        return _Unpickler(_Archive(file, os.path.getsize(path)), placement).load()
