"""Tensors over a GPU's memory that another library uses too, by DLPack.

The other library works in streams of its own, so each use waits for all of them, and each write is finished on return.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lazygrad.core import deferred_checks
from lazygrad.core.aliasing.views import flat_storage, strided_view
from lazygrad.core.aliasing.writes import lock
from lazygrad.core.base import Storage, Tensor, wrap
from lazygrad.core.layout.geometry import Geometry
from lazygrad.core.layout.strides import laid_out, root_storage
from lazygrad.core.sharing.shared_storage import Sharing
from lazygrad.cpython import ALONE, reference_count
from lazygrad.engine import recorder
from lazygrad.engine.memory import pressure
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.cuda import exchange


class GpuSharing(Sharing):
    """Shared GPU memory with an `address`: another library's, or a `Loan` of ours that each capsule refers to."""

    def load(self, storage: Storage) -> Lazy:
        """A copy of the memory. Kernels cannot read it in place, since it may be unaligned and may change."""
        shape = self.spec.shape
        if storage.strides is None:
            return self._fetched(shape)
        return strided_view(wrap(self._fetched((shape.numel(),))), Geometry(shape, storage.strides), 0)._value()

    def contents(self) -> np.ndarray:
        return recorder.download(self._fetched((self.spec.shape.numel(),)))

    def _fetched(self, shape: tuple[int, ...]) -> Lazy:
        spec = Spec.of(shape, self.spec.dtype, self.spec.device)
        return recorder.stored(spec, lambda device: exchange.fetch(device, self.memory.address, spec.nbytes))  # type: ignore[arg-type]

    def save(self, storage: Storage, new: Lazy) -> None:
        recorder.check_readable()
        value = deferred_checks.verified(
            new if storage.strides is None else flat_storage(laid_out(wrap(new), storage.strides))._value()
        )
        device: Any = open_device(self.spec.device)
        with recorder.lock:  # or another thread could offload it meanwhile
            recorder.flush([value])
            assert value.buffer is not None
            exchange.send(device, value.buffer, self.memory.address, self.spec.nbytes)

    def is_exclusive(self, storage: Storage) -> bool:
        return isinstance(self.memory, exchange.Loan) and reference_count(self.memory) == ALONE


def lend(x: Tensor) -> GpuSharing:
    """Put the storage of `x` into memory that no plan reuses, unless it is there."""
    with lock:
        storage = root_storage(x)
        if isinstance(storage.shared, GpuSharing):
            return storage.shared
        if storage.shared is not None:
            storage.shared.end(storage)
        device: Any = open_device(storage.spec.device)
        device.release_dropped()  # such as the last step's loans
        with recorder.lock:
            loan = exchange.Loan(device, pressure.allocate_for_good(device, storage.spec.nbytes))
        shared = GpuSharing(storage.spec, loan)
        shared.save(storage, storage.value)
        shared.begin(storage)
        return shared
