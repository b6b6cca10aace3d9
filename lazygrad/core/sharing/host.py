"""Tensors over memory on the host. They may be of any device, so a program gets one result wherever it runs."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any

import numpy as np

from lazygrad.core import deferred_checks
from lazygrad.core.aliasing.repeats import check_partial_write, may_repeat
from lazygrad.core.aliasing.twins import can_expose, lent_copy
from lazygrad.core.aliasing.views import alias, whole
from lazygrad.core.aliasing.writes import lock
from lazygrad.core.base import Storage, Tensor, mode, wrap
from lazygrad.core.gradients.history import read_listeners
from lazygrad.core.layout.geometry import Geometry, row_major
from lazygrad.core.layout.strides import is_flipped, root_storage, storage_offset, strides
from lazygrad.core.physical import is_batched
from lazygrad.core.sharing.shared_storage import SharedStorage, Sharing
from lazygrad.core.tracer import is_tracing
from lazygrad.engine import recorder
from lazygrad.engine.flush.executor import walking
from lazygrad.engine.record import known
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec
from lazygrad.graph.dtypes import DType, uint8
from lazygrad.runtime.host_memory import HostMemory, Segment, differing, same_bytes
from lazygrad.settings import settings
from lazygrad.weak import WeakKeys

# Of the storages whose address has been asked for, which must then stay the same.
_addressed: WeakKeys[Storage, HostMemory] = WeakKeys()


class HostSharing(Sharing):
    is_on_host = True
    memory: HostMemory

    def __init__(self, spec: Spec, memory: HostMemory) -> None:
        super().__init__(spec, memory)
        self.last: Lazy | None = None  # the latest snapshot of the whole, which serves again if nothing has changed

    def window(self, x: Tensor) -> np.ndarray:
        """The array over a tensor's elements."""
        return self.memory.window(x.shape, x.dtype.numpy, strides(x), storage_offset(x))

    def _whole(self, storage: Storage) -> np.ndarray:
        if storage.strides is None:
            return np.ndarray(self.spec.shape, self.spec.dtype.numpy, self.memory.bytes)
        return self.memory.window(self.spec.shape, self.spec.dtype.numpy, storage.strides)

    def load(self, storage: Storage) -> Lazy:
        array, last = self._whole(storage), self.last
        if last is None or (before := known.contents(last)) is None or not same_bytes(array, before):
            self.last = last = before = None  # its memory can take the new one
            self.last = last = recorder.upload(array, self.spec.dtype, self.spec.device)
        return last

    def contents(self) -> np.ndarray:
        return self.memory.bytes

    def fill(self, storage: Storage, value: Lazy) -> None:
        """Copy the storage's value into the memory, before the sharing begins."""
        recorder.download(value, self._whole(storage))
        self.last = value

    def final_value(self, storage: Storage) -> Lazy:
        """The value from before the sharing if the bytes are the same, since to older views a new one means a write."""
        origin = self.origin
        if (
            origin is not None
            and self.spec.device != "cpu"
            and same_bytes(self._whole(storage), recorder.fetch(origin))
        ):
            return origin
        return self.load(storage)

    def read(self, x: Tensor) -> np.ndarray | None:
        return None if is_flipped(x) else self.window(x).copy()

    def snapshot(self, x: Tensor) -> Lazy:
        return super().snapshot(x) if is_flipped(x) else recorder.upload(self.window(x), x.dtype, self.spec.device)

    def save(self, storage: Storage, new: Lazy) -> None:
        values = deferred_checks.read(wrap(new))
        if self._is_writable(storage):
            self._whole(storage)[...], self.last = values, new
        else:
            storage.value = new

    def put(self, x: Tensor, new: Tensor, old: Tensor | None) -> bool:
        if self.end_if_exclusive(x._storage, x._spec.nbytes) or not self._is_writable(x._storage) or is_flipped(x):
            return False
        values = deferred_checks.read(new)
        if old is not None:  # a process or a thread may have written other elements
            np.copyto(self.window(x), values, where=differing(values, deferred_checks.read(old)))
        else:
            self.window(x)[...] = values
        self.last = None if x._chain else new._value()
        self.note_write()
        return True

    def _is_writable(self, storage: Storage) -> bool:
        """Whether the memory can be written. If it is protected, where PyTorch would crash, the sharing ends."""
        if not self.memory.make_writable():
            self.end(storage)
        return storage.shared is self

    def is_exclusive(self, storage: Storage) -> bool:
        """Never once an address was given out, since no reference count shows who keeps that."""
        return not self.memory.has_given_address and self.memory.is_exclusive()

    def may_move(self) -> bool:
        return self.memory.is_exclusive()

    def moved(self, x: Tensor, device: str) -> Tensor | None:
        if (
            device != "cpu"
            or self.spec.device == "cpu"
            or settings.as_torch
            or x._edge() is not None
            or is_flipped(x)
            or self.is_exclusive(x._storage)
        ):
            return None
        return over_array(self.window(x), x.dtype, device)

    def as_dtype(self, x: Tensor, dtype: DType, part: Geometry) -> Tensor | None:
        """All of some raw bytes in another dtype, as a storage of their own, which can end as a plain tensor.

        None where an ordinary view is better: it follows the storage into memory that processes share.
        """
        is_whole = part.is_dense and x._spec.nbytes == self.spec.nbytes
        if x.dtype is not uint8 or isinstance(self.memory, Segment) or not is_whole:
            return None
        memory = HostMemory(self.memory.bytes[:], self.memory.has_own_view)
        memory.has_given_address = self.memory.has_given_address
        return HostSharing.tensor(memory, dtype, part, self.spec.device)


def geometry_of_array(array: np.ndarray) -> Geometry | None:
    """None for strides that a tensor cannot have."""
    size = array.itemsize
    if any(step % size or (step < 0 and extent > 1) for extent, step in zip(array.shape, array.strides, strict=True)):
        return None
    return Geometry(array.shape, tuple([abs(step) // size for step in array.strides]))


@functools.lru_cache(maxsize=1024)
def _byte_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(step * itemsize for step in row_major(shape))


def over_array(array: np.ndarray, dtype: DType, device: str) -> Tensor | None:
    """A tensor that shares an array's memory, or None if none can."""
    if not array.size or device == recorder.META:
        return None
    if type(array) is np.ndarray and array.strides == _byte_strides(array.shape, array.itemsize):  # as most have
        memory = HostMemory(array.reshape(-1).view(np.uint8))
        return whole(HostSharing(Spec.of(array.shape, dtype, device), memory).new_storage(None))
    if (part := geometry_of_array(array)) is None:
        return None
    return HostSharing.tensor(HostMemory.spanned_by(array, part.reach), dtype, part, device)


def share(x: Tensor, kind: type[HostMemory] = HostMemory) -> HostSharing | None:
    """Put the storage of `x` into memory of that kind, unless it is there. None if it cannot be shared."""
    recorder.check_readable()
    with lock:
        storage = root_storage(x)
        before = storage.shared
        if isinstance(before, HostSharing) and isinstance(before.memory, kind):
            return before
        if not (type(storage) in (Storage, SharedStorage) or storage.yields_to_sharing) or not storage.spec.nbytes:
            return None
        if mode.levels and (is_batched(x) or any(level.holds_back(storage) for level in mode.levels)):
            return None
        if before is not None:
            if not before.is_on_host and not before.is_exclusive(storage):
                return None
            before.end(storage)
        value = deferred_checks.verified(storage.value)
        memory = _addressed.get(storage)
        if not isinstance(memory, kind) or memory.bytes.nbytes != value.spec.nbytes:
            memory = kind.allocate(value.spec.nbytes)
        shared = HostSharing(value.spec, memory)
        shared.fill(storage, value)
        shared.begin(storage)
        return shared


def array_of(x: Tensor) -> np.ndarray:
    """An array that shares the tensor's memory. If a transform holds that back, its level gives an array or raises."""
    if not can_expose(x._storage):
        return lent_copy(x._storage, deferred_checks.read(x))
    is_read_only = x._storage.strides is not None and may_repeat(x._storage)
    with lock:  # until the array exists, another thread would find the memory unused, and end the sharing
        if x.shape.numel() and (shared := share(x)) is not None:
            shared.memory.make_writable()
            array = shared.window(x)
            if is_read_only:
                array.flags.writeable = False
            return array
    holders = [level for level in mode.levels if level.holds_back(root_storage(x))]
    if holders and x.shape.numel() and not is_batched(x):
        return holders[-1].array_of(x)
    copy = deferred_checks.read(x)
    if mode.levels and copy.size:  # a write to it would be lost
        copy.flags.writeable = False
    return copy


def address_of_storage(x: Tensor, may_be_kept: bool) -> int:
    """The address for `data_ptr`. Unless it `may_be_kept`, it shows the values only until the tensor's next use."""
    if x._spec.device == recorder.META or not root_storage(x).spec.nbytes:
        return 0
    with lock:
        storage = root_storage(x)
        if (shared := share(x)) is None:
            if storage.shared is None or mode.levels:
                raise RuntimeError("data_ptr: a tensor under vmap or a gradient transform has no storage")
            return storage.shared.memory.address
        _addressed[storage] = shared.memory
        shared.memory.has_given_address |= may_be_kept
        return shared.memory.bytes.ctypes.data


def gathered(x: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    """`x[indices]` as a copy of those elements alone, or None if `x` is better taken whole. None skips an axis."""
    if (key := _key_on_host(x, indices)) is None:
        return None
    value = recorder.upload(_picked(x, key), x.dtype, x._spec.device)
    for listener in tuple(read_listeners):
        listener.note_picked(x, value, functools.partial(_picked, alias(x), key))
    return wrap(value)


def _picked(x: Tensor, key: tuple[Any, ...]) -> np.ndarray:
    shared = x._storage.shared
    return (shared.window(x) if isinstance(shared, HostSharing) else deferred_checks.read(x))[key]


def scatter(x: Tensor, indices: list[Tensor | None], values: Tensor) -> bool:
    """`x[indices] = values` as a write to those elements alone. False if `x` is better written whole."""
    with lock:
        check_partial_write(x._storage)
        if (key := _key_on_host(x, indices)) is None or not x._storage.shared.memory.make_writable():
            return False
        x._storage.shared.window(x)[key] = deferred_checks.read(values)
        x._storage.shared.note_write()
        x._storage.version += x._counts_writes
    return True


def _key_on_host(x: Tensor, indices: list[Tensor | None]) -> tuple[Any, ...] | None:
    """The indices as a NumPy key. None unless `x` has no history and is worth keeping in shared host memory."""
    shared = x._storage.shared
    if not isinstance(shared, HostSharing) or mode.levels or is_tracing() or is_flipped(x):
        return None
    kept = [extent for extent, index in itertools.zip_longest(x.shape, indices) if index is None]
    picked = math.prod(kept) * max(index.shape.numel() for index in indices if index is not None)
    if (mode.grad and x._edge() is not None) or shared.end_if_exclusive(x._storage, picked * x.dtype.itemsize):
        return None
    return tuple(slice(None) if index is None else _on_host(index) for index in indices)


def _on_host(index: Tensor) -> np.ndarray:
    """An index as an array, with no wait for the device if the host knows its values."""
    value = index._value()
    return deferred_checks.read(wrap(value)) if (array := _known_copy(value)) is None else array


@walking
def _known_copy(value: Lazy) -> np.ndarray | None:
    return None if value.checks or (array := known.evaluated(value)) is None else array.copy()
