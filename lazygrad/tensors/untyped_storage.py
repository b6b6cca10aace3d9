"""A tensor's storage as an object: its address, its size, and memory that is shared between processes."""

# mypy: disable-error-code="misc"
from __future__ import annotations

import mmap
import weakref
from multiprocessing.context import get_spawning_popen
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from lazygrad.core.aliasing.growth import over_storage
from lazygrad.core.aliasing.twins import check_own, twins_of
from lazygrad.core.aliasing.views import whole
from lazygrad.core.base import Tensor, TensorBase, wrap
from lazygrad.core.deferred_checks import read
from lazygrad.core.device import device_name
from lazygrad.core.layout.geometry import Geometry
from lazygrad.core.layout.strides import geometry_of, laid_out, plain_offset, root_storage, storage_offset
from lazygrad.core.sharing.addresses import caller_compares_address, caller_may_keep_address
from lazygrad.core.sharing.host import HostSharing, address_of_storage, share
from lazygrad.engine import recorder
from lazygrad.engine.record.spec import Spec
from lazygrad.graph.dtypes import DType
from lazygrad.runtime.host_memory import Segment
from lazygrad.settings import settings
from lazygrad.tensors.attributes import attributes_of
from lazygrad.tensors.storage import make_subclass


class UntypedStorage:
    """The bytes that a tensor shares with its views."""

    def __init__(self, tensor: Tensor) -> None:
        if not isinstance(tensor, TensorBase):
            raise NotImplementedError("a storage cannot be made by itself: take that of a tensor, such as `empty`'s")
        self._storage, self._chain, self.device = root_storage(tensor), (), tensor.device

    @staticmethod
    def from_file(filename: str, shared: bool = False, nbytes: int = 0) -> Any:
        """Map a file for reading. The result has only `untyped()`, whose slices safetensors gives to `asarray`."""
        if shared:
            raise NotImplementedError("UntypedStorage.from_file: shared=True is not supported")
        with open(filename, "rb") as file:
            contents = mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_READ)
        return SimpleNamespace(untyped=lambda: contents)

    def _whole(self) -> Tensor:
        return whole(root_storage(self))  # type: ignore[arg-type]

    def nbytes(self) -> int:
        return self._whole().nbytes

    def element_size(self) -> int:
        return 1

    def size(self) -> int:
        return self.nbytes() // self.element_size()

    __len__, __sizeof__ = size, nbytes

    def data_ptr(self) -> int:
        return _address(self._whole())

    def is_shared(self) -> bool:
        return self._whole().is_shared()

    def share_memory_(self) -> Self:
        self._whole().share_memory_()
        return self

    def untyped(self) -> UntypedStorage:
        return UntypedStorage(self._whole())


class TypedStorage(UntypedStorage):
    """A storage that counts in the elements of its tensor."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self.dtype = tensor.dtype

    def element_size(self) -> int:
        return self.dtype.itemsize


class Addressing(TensorBase):
    def untyped_storage(self: Tensor) -> UntypedStorage:
        return UntypedStorage(self)

    def storage(self: Tensor) -> TypedStorage:
        return TypedStorage(self)

    def data_ptr(self: Tensor) -> int:
        """The address of the first element, in memory on the host that the tensor shares from then on."""
        address = _address(self) if self.shape.numel() else 0
        return address and address + plain_offset(self) * self.dtype.itemsize

    def share_memory_(self: Tensor) -> Tensor:
        """Move the storage into memory that child processes share."""
        if not _is_gpu_of_pytorch(self) and self._spec.device != recorder.META:
            share(self, Segment)
        return self

    def is_shared(self: Tensor) -> bool:
        shared = root_storage(self).shared
        return _is_gpu_of_pytorch(self) or (isinstance(shared, HostSharing) and isinstance(shared.memory, Segment))

    def record_stream(self, stream: Any) -> None:
        """A hint with no effect, since all work is on one stream."""


def _is_gpu_of_pytorch(x: Tensor) -> bool:
    return settings.as_torch and x.is_cuda


def _address(x: Tensor) -> int:
    """The storage's address. A PyTorch program cannot read through a GPU tensor's, so that one needs no sharing."""
    if twins_of(x._storage) and caller_compares_address():
        check_own(x, "a comparison of data_ptr()")
    return address_of_storage(x, not _is_gpu_of_pytorch(x) and caller_may_keep_address())


def reduce_for_process(x: Tensor) -> Any:
    """How `multiprocessing` pickles a tensor: both processes then share its storage.

    The values go along too, in case the sender exits before they arrive, unless the program has shared them itself.
    """
    needs_values = not x.is_shared() and get_spawning_popen() is None
    if x._spec.device == recorder.META or (shared := share(x, Segment)) is None:
        return x.__reduce_ex__(2)
    storage, memory = root_storage(x), shared.memory
    assert isinstance(memory, Segment)
    memory.storage = weakref.ref(storage)
    described = (memory, geometry_of(whole(storage)), storage.spec.dtype, storage.spec.device)
    part = (x.dtype, geometry_of(x), storage_offset(x))
    values = read(x).reshape(-1).view(np.uint8) if needs_values else None
    return _received, (type(x), described, part, x.requires_grad, values), attributes_of(x) or None


def _received(
    cls: type[Tensor],
    described: tuple[Segment | None, Geometry, DType, str],
    part: tuple[DType, Geometry, int],
    requires_grad: bool,
    values: np.ndarray | None,
) -> Tensor:
    memory, geometry, dtype, device = described
    if memory is None:
        if values is None:
            raise ConnectionError("a tensor in shared memory was sent by a process that has exited: keep it alive")
        dtype, own, _ = part
        value = recorder.upload(values.view(dtype.numpy).reshape(own.shape), dtype, device_name(device))
        return make_subclass(cls, laid_out(wrap(value), own.preserved), requires_grad)
    if (storage := None if memory.storage is None else memory.storage()) is None:
        storage = HostSharing(Spec.of(geometry.shape, dtype, device_name(device)), memory).new_storage(geometry.strides)
        memory.storage = weakref.ref(storage)
    return make_subclass(cls, over_storage(whole(storage), *part), requires_grad)
