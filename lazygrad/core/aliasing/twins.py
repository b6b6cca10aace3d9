"""Twins: storages that PyTorch may or may not have made one, as after `reshape` of a tensor with unknown strides.

Each is a copy, and may be written to. From then on the others hold what is right in only one of the two cases, so
reading them raises. A program that goes on with the written one alone, as most do, never notices.
"""

from __future__ import annotations

from collections.abc import Mapping
from weakref import ref

from lazygrad.core.base import Storage, Tensor, TensorBase, value_slot
from lazygrad.core.layout.unknown import REASON
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec

_MESSAGE = (
    f"a write to one of two tensors that may share memory in PyTorch is not supported if the other is used again: "
    f"{REASON}, and so whether it made a view or a copy of it. Write to a clone(), or use view()."
)


class _Group:
    def __init__(self) -> None:
        self.is_written = False
        self._members: list[tuple[ref[Storage], int]] = []  # each with its version

    def add(self, storage: Storage) -> None:
        self._members = [*(x for x in self._members if x[0]() is not None), (ref(storage), storage.version)]
        if type(storage) is Storage:
            storage.__class__, storage.owner = Twin, self

    def others(self, own: Storage) -> list[tuple[Storage, int]]:
        return [(x, version) for member, version in self._members if (x := member()) is not None and x is not own]

    def check_unwritten(self, own: Storage) -> None:
        """A member of another class, such as one that an array shares, shows a write only by its version."""
        if self.is_written or any(type(x) is not Twin and x.version != version for x, version in self.others(own)):
            raise NotImplementedError(_MESSAGE)


class Twin(Storage):
    """A member of the `_Group` that is its `owner`."""

    __slots__ = ()
    yields_to_sharing = True

    @property
    def spec(self) -> Spec:
        return value_slot.__get__(self).spec

    @property
    def value(self) -> Lazy:
        self.owner.check_unwritten(self)
        return value_slot.__get__(self)

    @value.setter
    def value(self, new: Lazy) -> None:
        old = self.value
        is_same = type(new) is Lazy is type(old) and new.buffer is not None and new.buffer is old.buffer
        if not is_same:
            note_change(self)
        value_slot.__set__(self, new)


def note_change(storage: Storage) -> None:
    """It is about to be written to, or one of its tensors to be reshaped in place, which a twin's may be too."""
    if type(storage) is Twin:
        group = storage.owner
        if any(type(x) is not Twin for x, _ in group.others(storage)):
            raise NotImplementedError(_MESSAGE)  # its reads cannot be made to raise
        group.is_written, storage.__class__ = True, Storage  # type: ignore[assignment]
        del storage.owner


def twinned(copy: Tensor, source: Tensor) -> Tensor:
    """`copy`, which is new, and which in PyTorch may be a view of `source`."""
    if type(source._storage) is Twin:
        group = source._storage.owner
    else:
        group = _Group()
        group.add(source._storage)
    group.add(copy._storage)
    return copy


def check_current(x: TensorBase) -> None:
    """Raises as a read would. A write to a twin may have changed its history too."""
    if type(x._storage) is Twin:
        x._storage.owner.check_unwritten(x._storage)


def check_own(x: TensorBase, what: str) -> None:
    if type(x._storage) is Twin:
        raise NotImplementedError(f"{what} is not supported here: {REASON}, and so whether it is a view. Call clone().")


def twins_of(storage: Storage) -> list[Storage]:
    return [x for x, _ in storage.owner.others(storage)] if type(storage) is Twin else []


def keep_twins(outside: Mapping[Storage, Tensor]) -> None:
    """Make twins of the tensors that stand, outside a transform, for storages that were twins inside it."""
    seen: set[Storage] = set()
    for storage, x in outside.items():
        for other in () if storage in seen else twins_of(storage):
            if other in outside and outside[other]._storage is not x._storage:
                seen.add(other)
                twinned(outside[other], x)
