"""Storages whose values lie in memory that others can reach.

While they can, that memory is the truth. A call that reads such a tensor takes a snapshot of the part that it views,
and a write lands before its call returns. Views take nothing. Once nobody else can reach the memory, the storage
becomes an ordinary one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from lazygrad.core.aliasing import twins
from lazygrad.core.aliasing.views import alias, live_base, strided_view, whole
from lazygrad.core.aliasing.write_back import follow
from lazygrad.core.aliasing.writes import lock
from lazygrad.core.base import INFERENCE, Storage, Tensor, TensorBase, mode, value_slot, wrap
from lazygrad.core.gradients.history import note_end_of_sharing
from lazygrad.core.layout.geometry import Geometry, Strides, row_major
from lazygrad.engine.record.lazy import Lazy, pending
from lazygrad.engine.record.spec import Spec
from lazygrad.graph.dtypes import DType

SMALL_BYTES = 1 << 16  # a storage that is cheaper to take whole, once, than part by part


class SharedStorage(Storage):
    __slots__ = ()

    @property
    def spec(self) -> Spec:
        return self.spec if (shared := self.shared) is None else shared.spec  # another thread may have just ended it

    @property
    def value(self) -> Lazy:
        with lock:
            shared = self.shared
            return self.value if shared is None or shared.end_if_exclusive(self) else shared.load(self)

    @value.setter
    def value(self, new: Lazy) -> None:
        with lock:
            shared = self.shared
            if shared is None or shared.end_if_exclusive(self):
                self.value = new
            else:
                shared.save(self, new)
                shared.note_write()

    def check_resizable(self) -> None:
        if not self.shared.is_exclusive(self) and not self.shared.may_move():
            raise RuntimeError("Trying to resize storage that is not resizable: an array or a process shares it")
        self.shared.end(self)


class Sharing(ABC):
    """What a shared storage knows of its memory. It does not refer to the storage, so that there is no cycle."""

    is_on_host = False
    copies: Any = ()  # of a twin: the read-only arrays of the others, which no write would reach

    def __init__(self, spec: Spec, memory: Any) -> None:
        self.spec, self.memory = spec, memory
        self.stamp = object()  # new after each write. A view that has seen an older one renews its history.
        self.origin: Lazy | None = None  # the value from before the sharing, which older views have as their stamp
        self.has_tracked_views = False  # their histories would be renewed if the sharing ended

    @abstractmethod
    def load(self, storage: Storage) -> Lazy:
        """A snapshot of the whole."""

    @abstractmethod
    def save(self, storage: Storage, new: Lazy) -> None:
        """Write the whole."""

    @abstractmethod
    def contents(self) -> np.ndarray:
        """The whole memory as a vector, which may be a copy."""

    @abstractmethod
    def is_exclusive(self, storage: Storage) -> bool:
        """Whether nothing but the storage can reach the memory."""

    def final_value(self, storage: Storage) -> Lazy:
        """What the storage holds once the sharing has ended."""
        return self.load(storage)

    def read(self, x: Tensor) -> np.ndarray | None:
        """A copy of a tensor's values, or None if only the device can make one."""
        return None

    def snapshot(self, x: Tensor) -> Lazy:
        """A copy of the present values of a view."""
        return follow(wrap(self.load(x._storage)), [*x._chain])[-1]._value()

    def put(self, x: Tensor, new: Tensor, old: Tensor | None) -> bool:
        """Write to a tensor's own elements, or return False to have the storage's whole value replaced."""
        return False

    def moved(self, x: Tensor, device: str) -> Tensor | None:
        """The same memory as a tensor of another device, or None if that takes a copy."""
        return None

    def may_move(self) -> bool:
        return False

    def begin(self, storage: Storage) -> None:
        """Turn an ordinary storage into a shared one. The memory already has its values."""
        twins.check_exposable(storage)
        self.origin = storage.value
        storage.__class__, storage.shared = SharedStorage, self
        value_slot.__set__(storage, None)
        twins.note_exposure(storage)

    @classmethod
    def tensor(cls, memory: Any, dtype: DType, part: Geometry, device: str) -> Tensor:
        """A tensor whose first element is at the start of the memory."""
        span = part if part.is_dense else Geometry((part.reach,), (1,))
        result = whole(cls(Spec.of(span.shape, dtype, device), memory).new_storage(span.strides))
        return result if span is part else alias(strided_view(result, part, 0))

    def new_storage(self, strides: Strides | None) -> Storage:
        storage = Storage(None)  # type: ignore[arg-type]
        storage.version = INFERENCE if mode.inference else 0
        storage.strides = None if strides is None or strides == row_major(self.spec.shape) else strides
        storage.__class__, storage.shared = SharedStorage, self
        return storage

    def end(self, storage: Storage) -> None:
        with lock:
            if storage.shared is self:
                value_slot.__set__(storage, self.final_value(storage))
                storage.__class__, storage.shared = Storage, None
                note_end_of_sharing(storage)
                twins.note_end_of_exposure(storage)

    def end_if_exclusive(self, storage: Storage, nbytes: int | None = None) -> bool:
        """End the sharing if nobody else has the memory, unless only a few `nbytes` of it are used, as for a batch."""
        is_worthwhile = nbytes is None or self.spec.nbytes <= max(2 * nbytes, SMALL_BYTES)
        if is_worthwhile and not self.has_tracked_views and self.is_exclusive(storage):
            self.end(storage)
        return storage.shared is not self

    def note_write(self) -> None:
        self.stamp, self.origin = object(), None
        if self.copies:
            twins.check_no_copies(self.copies)

    def take(self, x: Tensor) -> Lazy:
        """The value of a view."""
        with lock:
            if self.end_if_exclusive(x._storage, x._spec.nbytes):
                return x._value()
            self.renew_history(x)
            return self.snapshot(x)

    def renew_history(self, x: Tensor) -> None:
        seen = x._viewed and x._viewed[0]
        if seen is None or (seen is not self.stamp and seen is not self.origin):
            if (base := live_base(x)) is not None and (base._wants_gradient or x._wants_gradient):
                self.has_tracked_views = True
                x._replay()
            x._viewed = (self.stamp, None)  # type: ignore[assignment]

    def stand_in(self, x: TensorBase) -> Tensor:
        """A tensor with the type and the history of `x`, to take a view of. Its value is never computed."""
        edge = x._edge()
        self.has_tracked_views |= edge is not None
        return wrap(pending(x._spec, None, (), ()), edge)  # type: ignore[arg-type]
