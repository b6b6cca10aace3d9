"""Addresses and storages, for packages that look for tied weights, measure memory or read a tensor's bytes.

The compiler owns the real memory, so an address is that of a copy on the host. Writing there changes no tensor.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np

from lazygrad.tensors.base import Cell, wrap
from lazygrad.tensors.faults import read
from lazygrad.tensors.tensor import Tensor
from lazygrad.tensors.views import places_in_storage

_copies: WeakKeyDictionary[Cell, tuple[np.ndarray, Any]] = WeakKeyDictionary()


class UntypedStorage:
    def __init__(self, tensor: Tensor) -> None:
        self._cell, self.device = tensor._cell, tensor.device

    @staticmethod
    def from_file(filename: str, shared: bool = False, nbytes: int = 0) -> Any:
        """As much as safetensors needs, which gives slices of `untyped()` to `asarray`."""
        if shared:
            raise NotImplementedError("UntypedStorage.from_file: shared=True is not supported")
        contents = np.memmap(filename, np.uint8, "r")[:nbytes].data
        return SimpleNamespace(untyped=lambda: contents)

    def nbytes(self) -> int:
        return self._cell.value.spec.nbytes

    size = __len__ = __sizeof__ = nbytes

    def data_ptr(self) -> int:
        """It stays the same for as long as the storage lives. Each call brings the copy up to date."""
        if self.device.type == "meta":
            return 0
        cell = self._cell
        copy, source = _copies.get(cell) or (np.empty(self.nbytes(), np.uint8), lambda: None)
        if source() is not cell.value:
            copy[:] = read(wrap(cell.value)).reshape(-1).view(np.uint8)
            _copies[cell] = copy, ref(cell.value)
        return copy.ctypes.data if len(copy) else 0


class TypedStorage(UntypedStorage):
    def size(self) -> int:
        return self._cell.value.spec.shape.numel()

    __len__ = size


def storage_offset(self: Tensor) -> int:
    return int(places_in_storage(self)[(0,) * self.ndim]) if self._chain and self.numel() else 0


def data_ptr(self: Tensor) -> int:
    if self.is_meta or not self.numel():
        return 0
    return UntypedStorage(self).data_ptr() + storage_offset(self) * self.itemsize


_METHODS = {
    "data_ptr": data_ptr,
    "storage_offset": storage_offset,
    "storage": lambda self: TypedStorage(self),
    "untyped_storage": lambda self: UntypedStorage(self),
    "record_stream": lambda self, stream: None,  # a hint: all work is on one
}


def add_methods() -> None:
    for name, method in _METHODS.items():
        setattr(Tensor, name, method)
