"""The storages of a checkpoint. Their bytes move in chunks, so that memory never holds a second copy."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from lazygrad.core.aliasing.views import flat_storage
from lazygrad.core.base import Storage, wrap
from lazygrad.core.conversion import COMPLEX_TYPE_NAMES, TYPE_NAMES
from lazygrad.core.deferred_checks import read
from lazygrad.core.layout.strides import is_contiguous, laid_out, root_storage
from lazygrad.engine import recorder
from lazygrad.engine.record.spec import Spec
from lazygrad.graph import build, dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.runtime.device import Device, host_bytes
from lazygrad.runtime.memory import Buffer
from lazygrad.serialization.placement import Placement, check_bools
from lazygrad.serialization.windows import Window
from lazygrad.tensors.tensor import Tensor
from lazygrad.tensors.untyped_storage import TypedStorage

CHUNK_BYTES = 32 << 20  # a larger storage is sliced by a kernel when it is saved
READ_BYTES = 2 << 20  # few enough to stay in the cache
# How much compression, or overlapping strides, may enlarge what is in a file. PyTorch itself compresses nothing.
MAX_GROWTH = 1100

Source = Callable[[int], IO[bytes]]  # opens a storage's bytes, or raises if the file does not have so many
Unpickle = Callable[[bytes, Callable[[Any], Any]], Any]  # takes a pickle, and what loads its persistent ids


@dataclass(frozen=True)
class StorageType:
    """A class such as `torch.FloatStorage`, by which a file gives a storage's dtype."""

    name: str
    dtype: DType


STORAGE_TYPES = {
    dtype: StorageType(name.replace("Tensor", "Storage"), dtype)
    for dtype, name in (TYPE_NAMES | COMPLEX_TYPE_NAMES).items()
}
UNTYPED = StorageType("UntypedStorage", dtypes.uint8)


def check_savable(x: Tensor) -> None:
    if x.dtype not in STORAGE_TYPES:
        raise NotImplementedError(f"save: {x.dtype.name} is not supported. Save its bits, as `x.view(torch.uint8)`")


class SavedStorage:
    """The storage of a tensor that is being saved."""

    def __init__(self, x: Tensor, key: str) -> None:
        check_savable(x)
        self.tensor, self.key, self.dtype = x, key, x.dtype
        self.nbytes = root_storage(x).spec.nbytes
        self.length = self.nbytes // x.itemsize

    def chunks(self) -> Iterator[memoryview]:
        x, step = self.tensor, CHUNK_BYTES // self.dtype.itemsize
        if x.numel() == self.length <= step and is_contiguous(x):  # the usual case needs no kernel
            yield host_bytes(read(x)).data
            return
        flat = flat_storage(x)
        for start in range(0, self.length, step):
            yield host_bytes(read(flat[start : start + step])).data


class Reader:
    """The state of one `load`: its storages, and how many more bytes an untrusted file's tensors may describe."""

    def __init__(self, placement: Placement, file_bytes: int, trusted: bool) -> None:
        self.placement, self.trusted, self.swaps_bytes = placement, trusted, False
        self.allowance = math.inf if trusted else max(MAX_GROWTH * file_bytes, 1 << 30)
        self.storages: dict[Any, LoadedStorage] = {}

    def charge(self, window: Window, dtype: DType) -> None:
        self.allowance -= window.distinct * dtype.itemsize
        if self.allowance < 0:
            raise ValueError(
                f"a tensor of shape {window.shape} does not fit in the limit on views: its tensors together claim far "
                "more than it holds. If you trust the file, pass weights_only=False"
            )

    def storage(self, kind: Any, key: Any, location: Any, length: Any, source: Source) -> LoadedStorage:
        """The storage of a persistent id, which is the same for each mention of its key."""
        if not (isinstance(kind, StorageType) and isinstance(location, str) and type(length) is int and length >= 0):
            raise ValueError("it describes a storage by something other than a type, a device and a length")
        key = key if length else (key, kind)  # empty storages of different dtypes may have one key
        if key not in self.storages:
            self.storages[key] = LoadedStorage(self, kind.dtype, location, length, source)
        return self.storages[key]

    def finish(self) -> None:
        """Read the storages that no tensor views, and let go of all, which would otherwise wait for the collector."""
        while self.storages:
            self.storages.popitem()[1].filled()


class LoadedStorage(TypedStorage):
    """A storage in a file. It is read on first use, so that a tensor that fills it can be stored in its own shape."""

    _chain = ()

    def __init__(self, reader: Reader, dtype: DType, location: str, length: int, source: Source) -> None:
        self.reader, self.dtype, self.location, self.source = reader, dtype, location, source
        self.file_bytes = length * dtype.itemsize
        self.first: Tensor | None = None  # covers all of it

    def filled(self) -> Tensor:
        if self.first is None:
            self.first = self._read(Window(0, (self.file_bytes // self.dtype.itemsize,), (1,)), self.dtype)
        return self.first

    @property
    def _storage(self) -> Storage:  # type: ignore[override]
        return self.filled()._storage

    @property
    def device(self) -> Any:  # type: ignore[override]
        return self.filled().device

    def tensor(self, window: Window, dtype: DType) -> Tensor:
        length = self.file_bytes // dtype.itemsize
        if window.end > length:
            raise ValueError(f"a tensor of shape {window.shape} does not fit in its storage of {length} elements")
        self.reader.charge(window, dtype)
        if self.first is None:
            covers = not window.offset and math.prod(window.shape) == length and window.geometry.is_dense
            self.first = self._read(window if covers else Window(0, (length,), (1,)), dtype)
        if self.first.dtype is not dtype:
            raise ValueError(f"it views one storage as both {self.first.dtype.name} and {dtype.name}")
        return window.over(self.first)

    def _read(self, window: Window, dtype: DType) -> Tensor:
        """A tensor with storage of its own, whose window covers all the bytes."""
        is_row_major = window.geometry.is_contiguous
        order = range(len(window.shape)) if is_row_major else window.geometry.order
        self.source(self.file_bytes).close()  # before memory is asked for

        def make(device: str) -> Tensor:
            spec = Spec.of([window.shape[axis] for axis in order], dtype, device)
            x = wrap(recorder.stored(spec, lambda opened: self._upload(opened, spec)))
            if not is_row_major:
                x = wrap(x.permute(build.inverse(order))._value()).realize()
            return laid_out(x, window.strides)

        return self.reader.placement.make(make, self.location)

    def _upload(self, device: Device, spec: Spec) -> Buffer:
        buffer = device.allocate(spec.nbytes)
        with self.source(self.file_bytes) as file:
            for start in range(0, spec.nbytes, READ_BYTES):
                wanted = min(READ_BYTES, spec.nbytes - start)
                if len(data := file.read(wanted)) < wanted:
                    raise ValueError("it is truncated inside a tensor")
                chunk = np.frombuffer(data, np.uint8)
                if self.reader.swaps_bytes:
                    chunk = chunk.view(f"u{spec.dtype.to_real().itemsize}").byteswap().view(np.uint8)
                if spec.dtype is dtypes.bool:
                    check_bools(chunk)
                if start:
                    device.synchronize()  # or a queue of copies could come to hold all the chunks
                device.set_bytes(buffer, start, chunk)
        return buffer
