"""Where a tangent lies in memory. As in PyTorch, it has its tensor's strides, and that of a view is a view too."""

from __future__ import annotations

from lazygrad.core.aliasing.writes import assign
from lazygrad.core.base import Storage, Tensor, mode
from lazygrad.core.layout import strides
from lazygrad.core.layout.geometry import Geometry, row_major
from lazygrad.core.layout.unknown import is_unknown
from lazygrad.core.mode_switch import ModeSwitch
from lazygrad.ops.creation import zeros
from lazygrad.transforms.proxy import Proxy
from lazygrad.transforms.steps import snapshot, viewed
from lazygrad.transforms.ties import is_tie


def _place(x: Tensor) -> tuple[int, int]:
    """The length of its storage, and its offset there."""
    storage, offset = strides.root_storage(x), strides.storage_offset(x)
    if isinstance(storage, Proxy):
        length, start = _place(storage.source)
        return length, start + offset
    return storage.spec.nbytes // x.dtype.itemsize, offset


def lie_alike(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape have the same places in storages of one size."""
    if is_unknown(a) or is_unknown(b):
        return False
    pairs = zip(a.shape, strides.strides(a), strides.strides(b), strict=True)
    return all(size == 1 or first == second for size, first, second in pairs) and _place(a) == _place(b)


def has_dense_storage(storage: Storage) -> bool:
    """False for the input of a transform that has gaps, whose strides only that transform can change."""
    shape = tuple(storage.spec.shape)
    return Geometry(shape, storage.strides or row_major(shape)).is_dense


def copy_like(primal: Tensor, tangent: Tensor) -> Tensor:
    """A copy of the tangent with the order of the primal's axes, and no gaps."""
    return strides.laid_out(snapshot(tangent), strides.preserved_strides(primal))


def spread_like(primal: Tensor, tangent: Tensor) -> Tensor:
    """The tangent with the gaps and the offset of the primal, in a storage as large. Under `vmap` it stays as it is."""
    storage = primal._storage
    is_plain = storage.spec.dtype is primal.dtype and has_dense_storage(storage) and not strides.may_overlap(primal)
    if not (primal._chain and is_plain and all(level.has_tangents for level in mode.levels)):
        return tangent
    zeroed = strides.laid_out(
        zeros(storage.spec.shape, dtype=primal.dtype, device=storage.spec.device), storage.strides
    )
    with ModeSwitch(True):
        return assign(viewed(zeroed, [(op, numbers) for op, numbers in primal._chain if not is_tie(op)]), tangent)
