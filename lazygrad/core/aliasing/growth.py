"""Storage that grows, as under `resize_`, while older tensors go on sharing it."""

from __future__ import annotations

from lazygrad.core.aliasing.twins import note_change
from lazygrad.core.aliasing.views import alias, flat_storage, share, strided_view, whole, written_storage
from lazygrad.core.base import Storage, Tensor, TensorBase, wrap
from lazygrad.core.composite import composite
from lazygrad.core.layout.geometry import Geometry
from lazygrad.core.layout.strides import Forwarding, geometry_of, laid_out, root_storage, storage_offset
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec
from lazygrad.graph import build
from lazygrad.graph.dtypes import DType
from lazygrad.graph.value import Value


class Outgrown(Forwarding):
    """A storage that a longer one has replaced. Its value keeps the old shape, and is now a view of the new one."""

    __slots__ = ()

    is_for_good = True

    @property
    def part(self) -> Tensor:
        """That view, taken straight from the newest storage however often it has grown."""
        if isinstance(self.owner._storage, Forwarding):
            newest = whole(root_storage(self.owner))
            self.owner = alias(strided_view(newest, geometry_of(self.owner), storage_offset(self.owner)))
        return self.owner

    @property
    def spec(self) -> Spec:
        return self.owner._spec

    @property
    def value(self) -> Lazy:
        return self.part._value()

    @value.setter
    def value(self, new: Lazy) -> None:
        self.part._storage.value = written_storage(self.part, wrap(new))._value()

    @property
    def version(self) -> int:
        return self.part._storage.version

    @version.setter
    def version(self, new: int) -> None:
        self.part._storage.version = new


@composite
def _resize(line: Value, *, shape: tuple[int, ...], order: tuple[int, ...]) -> Value:
    longer = build.pad(line, [(0, build.product(shape) - line.numel)])
    return build.permute(build.reshape(longer, [shape[axis] for axis in order]), build.inverse(order))


def over_storage(x: TensorBase, dtype: DType, part: Geometry, offset: int) -> Tensor:
    """A tensor with no history, anywhere in the storage of `x`. If that is too short it grows, with zeros."""
    storage, needed = root_storage(x), (offset + part.reach) * dtype.itemsize if part.reach else 0
    fills = not offset and dtype is storage.spec.dtype and part.is_dense
    if needed > storage.spec.nbytes:
        length = -(-needed // storage.spec.dtype.itemsize)
        storage = _grow(storage, part if fills else Geometry((length,), (1,)))
    if fills and geometry_of(whole(storage)) == part:
        return whole(storage)
    return alias(strided_view(flat_storage(x, dtype), part, offset))


def restride(x: Tensor, part: Geometry) -> Tensor:
    """Give `x` another shape and other strides, from the same place in the same storage."""
    if part != geometry_of(x):
        base = x._history_base
        share(x, over_storage(x, x.dtype, part, storage_offset(x)))
        x._history_base = base
        x._storage.version += x._counts_writes
    return x


def _grow(old: Storage, part: Geometry) -> Storage:
    old.check_resizable()
    before = whole(old)
    after = laid_out(_resize(flat_storage(before), shape=part.shape, order=part.order), part.strides)
    after._storage.version, after._storage.is_state = old.version, old.is_state
    old.owner = alias(strided_view(after, geometry_of(before), 0))
    note_change(old)
    del old.value
    old.__class__ = Outgrown
    return after._storage
