"""Twins: storages that PyTorch may or may not have made one, as after `reshape` of a tensor with unknown strides.

Each is a copy, and may be written to. From then on the others hold what is right in only one of the two cases, so
reading them raises. A program that goes on with the written one alone, as most do, never notices.

One twin at a time may be *exposed*: an array, another library or a process shares its memory. A write there shows only
in the bytes, so each read of another twin compares them.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import finalize, ref

import numpy as np

from lazygrad.core.aliasing.repeats import inherit_repeats
from lazygrad.core.base import Storage, Tensor, TensorBase, value_slot
from lazygrad.core.layout.unknown import REASON
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec
from lazygrad.runtime.host_memory import same_bytes
from lazygrad.weak import WeakKeys

_DOUBT = f"{REASON}, and so whether it made a view or a copy of it."
_WRITTEN = (
    "a write to one of two tensors that may share memory in PyTorch is not supported if the other is used again: "
    f"{_DOUBT} Write to a clone(), or use view()."
)

_groups: WeakKeys[Storage, _Group] = WeakKeys()


class _Exposure(NamedTuple):
    """A member's shared memory, which may outlive it."""

    storage: ref[Storage]
    shared: Any  # its `Sharing`
    stamp: object  # which a write through a tensor changes
    before: np.ndarray

    def is_written(self) -> bool:
        return self.shared.stamp is not self.stamp or not same_bytes(self.shared.contents(), self.before)


class _Group:
    def __init__(self) -> None:
        self.is_written = False
        self.versions: WeakKeys[Storage, int] = WeakKeys()  # of the members, when they joined
        self.exposures: list[_Exposure] = []
        self.copies: list[ref[np.ndarray]] = []  # the arrays of members that could not be exposed

    def add(self, storage: Storage) -> None:
        _groups[storage], self.versions[storage] = self, storage.version
        if type(storage) is Storage:
            storage.__class__ = Twin
        elif storage.shared is not None:
            shared = storage.shared
            self.exposures.append(_Exposure(ref(storage), shared, shared.stamp, shared.contents().copy()))
            shared.copies = self.copies

    def note_written(self, writer: Storage | None) -> None:
        """The writer leaves, and is an ordinary storage from then on."""
        self.is_written, self.exposures = True, [x for x in self.exposures if x.storage() is not writer]
        if writer is not None and _groups.get(writer) is self:
            del _groups[writer], self.versions[writer]
            if type(writer) is Twin:
                writer.__class__ = Storage  # type: ignore[assignment]

    def update(self) -> None:
        """Look for writes to members that cannot tell of them, and end the exposures that nobody uses any more."""
        for exposure in self.exposures:
            storage, shared = exposure.storage(), exposure.shared
            if storage is not None and shared.end_if_exclusive(storage):
                continue  # by way of `note_end_of_exposure`
            if storage is None and shared.is_exclusive(storage):
                self.exposures = [x for x in self.exposures if x is not exposure]
            if exposure.is_written():
                self.note_written(storage)
        for storage in self.versions:
            if type(storage) is not Twin and storage.version != self.versions[storage]:
                self.note_written(storage)

    def is_exposed_beside(self, own: Storage) -> bool:
        """Whether an array or its like shows another member."""
        self.update()
        self.copies[:] = [x for x in self.copies if x() is not None]
        return bool(self.copies) or any(x.storage() is not own for x in self.exposures)


class Twin(Storage):
    """A member of a `_Group` that notices its own reads and writes. An exposed one does not."""

    __slots__ = ()
    yields_to_sharing = True

    @property
    def spec(self) -> Spec:
        return value_slot.__get__(self).spec

    @property
    def value(self) -> Lazy:
        _check_unwritten(self)
        return value_slot.__get__(self)

    @value.setter
    def value(self, new: Lazy) -> None:
        old = self.value
        is_same = type(new) is Lazy is type(old) and new.buffer is not None and new.buffer is old.buffer
        if not is_same:
            note_change(self)
        value_slot.__set__(self, new)


def _check_unwritten(storage: Storage) -> None:
    (group := _groups[storage]).update()
    if group.is_written:
        raise NotImplementedError(_WRITTEN)


def note_change(storage: Storage) -> None:
    """It is about to be written to, or one of its tensors to be reshaped in place, which a twin's may be too."""
    if (group := _groups.get(storage := storage.backing)) is not None:
        if group.is_exposed_beside(storage) or any(type(x) is not Twin for x in twins_of(storage)):
            raise NotImplementedError(_WRITTEN)  # since reads of that one cannot be made to raise
        group.note_written(storage)


def twinned(copy: Tensor, source: Tensor) -> Tensor:
    """`copy`, which is new, and which in PyTorch may be a view of `source`."""
    _join(copy._storage, source._storage.backing)
    inherit_repeats(copy, source)
    return copy


def _join(new: Storage, old: Storage) -> None:
    if (group := _groups.get(old)) is not None:
        group.update()  # after which it may have left
    if (group := _groups.get(old)) is None:
        (group := _Group()).add(old)
    if (former := _groups.get(new)) is not group:
        for storage in (new,) if former is None else former.versions:
            group.add(storage)


def twins_of(storage: Storage) -> list[Storage]:
    group = _groups.get(storage)
    return [] if group is None else [x for x in group.versions if x is not storage]


def keep_twins(outside: Mapping[Storage, Tensor]) -> None:
    """Give the twins of each storage inside a transform to the tensor that stands for it outside."""
    for storage, x in outside.items():
        if twins_of(storage):
            _join(x._storage.backing, storage)


def check_current(x: TensorBase) -> None:
    """Raises as a read would. A write to a twin may have changed its history too."""
    if type(x._storage) is Twin:
        _check_unwritten(x._storage)


def check_own(x: TensorBase, what: str) -> None:
    if x._storage in _groups:
        raise NotImplementedError(f"{what} is not supported here: {REASON}, and so whether it is a view. Call clone().")


def can_expose(storage: Storage) -> bool:
    return type(storage) is not Twin or not _groups[storage].is_exposed_beside(storage)


def note_exposure(storage: Storage) -> None:
    """It has just become a shared storage."""
    if (group := _groups.get(storage)) is not None:
        group.add(storage)


def note_end_of_exposure(storage: Storage) -> None:
    """It has just become an ordinary storage again."""
    if (group := _groups.get(storage)) is None:
        return
    if any(x.is_written() for x in group.exposures if x.storage() is storage):
        group.note_written(storage)
    else:
        group.exposures = [x for x in group.exposures if x.storage() is not storage]
        group.add(storage)


def check_exposable(storage: Storage) -> None:
    if not can_expose(storage):
        raise NotImplementedError(
            f"two tensors that may share memory in PyTorch cannot both lend theirs: {_DOUBT} Call clone() first."
        )


def check_no_copies(copies: list[ref[np.ndarray]]) -> None:
    """For a write to an exposed twin, which those arrays may have seen in PyTorch."""
    if any(x() is not None for x in copies):
        raise NotImplementedError(_WRITTEN)


def lent_copy(storage: Storage, values: np.ndarray) -> np.ndarray:
    """A read-only array, for a twin that cannot be exposed.

    Nothing can stop a write through another twin's array, or a read of this one after it. So that gets a warning.
    """
    group, copy = _groups[storage], values.copy()
    copy.flags.writeable = False
    group.copies.append(ref(copy))
    finalize(copy, _warn_if_written, [x for x in group.exposures if x.shared.is_on_host])
    return copy


def _warn_if_written(exposures: list[_Exposure]) -> None:
    if not all(same_bytes(x.shared.contents(), x.before) for x in exposures):
        warnings.warn(f"an array has missed a write that it may have seen in PyTorch: {_DOUBT}", stacklevel=1)
