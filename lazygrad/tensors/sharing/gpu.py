"""Tensors over a GPU's memory that another library uses too, by DLPack.

The other library works in streams of its own, so each use waits for all of them, and each write is finished on return.
"""

from __future__ import annotations

from sys import getrefcount
from typing import TYPE_CHECKING, Any

from lazygrad.engine import pressure, recorder
from lazygrad.engine.lazy import Lazy
from lazygrad.engine.signature import Spec
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.cuda import exchange
from lazygrad.tensors import faults
from lazygrad.tensors.base import Cell, wrap
from lazygrad.tensors.geometry import Geometry
from lazygrad.tensors.sharing.cells import Sharing
from lazygrad.tensors.strides import laid_out, storage_cell
from lazygrad.tensors.views import flat_storage, strided_view
from lazygrad.tensors.writes import lock

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor


class GpuSharing(Sharing):
    """Its memory has an `address`. A `Loan` is lazygrad's own, and each capsule refers to it."""

    def load(self, cell: Cell) -> Lazy:
        """Kernels cannot read the memory where it is, since it may be unaligned and may change."""
        spec = self.spec
        in_order = spec if cell.strides is None else Spec.of((spec.shape.numel(),), spec.dtype, spec.device)
        value = recorder.stored(in_order, lambda device: exchange.fetch(device, self.memory.address, spec.nbytes))  # type: ignore[arg-type]
        return (
            value if cell.strides is None else strided_view(wrap(value), Geometry(spec.shape, cell.strides), 0)._value()
        )

    def save(self, cell: Cell, new: Lazy) -> None:
        recorder.check_readable()
        value = faults.verified(
            new if cell.strides is None else flat_storage(laid_out(wrap(new), cell.strides))._value()
        )
        device: Any = open_device(self.spec.device)
        with recorder.lock:  # or another thread could offload it meanwhile
            recorder.flush([value])
            assert value.buffer is not None
            exchange.send(device, value.buffer, self.memory.address, self.spec.nbytes)

    def is_exclusive(self, cell: Cell) -> bool:
        return isinstance(self.memory, exchange.Loan) and self._references() == _ALONE

    def _references(self) -> int:
        return getrefcount(self.memory)


_ALONE = GpuSharing(None, object())._references()  # type: ignore[arg-type]


def lend(x: Tensor) -> GpuSharing:
    """Put the storage of `x` into memory that no plan reuses, unless it is there."""
    with lock:
        cell = storage_cell(x)
        if isinstance(cell.shared, GpuSharing):
            return cell.shared
        if cell.shared is not None:
            cell.shared.end(cell)
        device: Any = open_device(cell.spec.device)
        device.release_dropped()  # such as the last step's loans
        with recorder.lock:
            loan = exchange.Loan(device, pressure.allocate_for_good(device, cell.spec.nbytes))
        shared = GpuSharing(cell.spec, loan)
        shared.save(cell, cell.value)
        shared.begin(cell)
        return shared
