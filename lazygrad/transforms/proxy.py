"""The inputs of a transform, which share the storage of the tensors that they were made from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lazygrad.core.aliasing.view_chain import chain_of
from lazygrad.core.base import Storage, Tensor, TensorBase, mode
from lazygrad.core.gradients.history import was_shared
from lazygrad.core.layout.strides import root_storage
from lazygrad.core.physical import running, suspended
from lazygrad.core.sharing.host import HostSharing
from lazygrad.core.sharing.saved_values import is_racing, note_copy, original_of
from lazygrad.core.sharing.shared_storage import SMALL_BYTES
from lazygrad.core.tracer import is_tracing
from lazygrad.engine import recorder
from lazygrad.runtime.host_memory import same_bytes
from lazygrad.transforms.steps import same_view, step_of, with_strides


def _may_change_unseen(x: Tensor) -> bool:
    """Whether an array may write to it. Another process may as well have written later."""
    storage = root_storage(x)
    return storage.shared is not None and not is_racing(storage) and not is_tracing()


def _elements_of(x: Tensor) -> np.ndarray:
    if isinstance(shared := root_storage(x).shared, HostSharing):
        return shared.window(x)
    with suspended():
        return recorder.download(x._value())


class Proxy(Storage):
    """A storage whose value is made from that of `source`, and which passes writes on to it.

    `read` makes the value, and `write` takes an old and a new one. Both run below the level that is innermost now.

    Only its elements show that an array has written to a shared source. Those of a small one are compared at each read.
    A function that slices a large one in a loop would be slow that way, so its level checks it once, at the end.
    """

    __slots__ = ("source", "level", "_read", "_write", "_levels", "_seen", "_made", "_elements")

    def __init__(self, source: Tensor, read: Callable[[], Any], write: Callable[[Any, Any], None]) -> None:
        self.source, self._read, self._write = source, read, write
        self.level, self._levels = mode.levels[-1], mode.levels[:-1]
        self.version, self.strides, self.shared, self.is_state = source._storage.version, None, None, False
        self._seen = self._made = None
        self._elements: list[tuple[Tensor, np.ndarray]] = []  # copies of shared sources, from when the value was made

    def _state(self) -> Any:
        """A key that changes with the source. Shared memory has a new value at each read, so it gives its stamp."""
        source, storage, shared = self.source, self.source._storage, root_storage(self.source).shared
        return (storage, source._chain, storage.value if shared is None else (storage.version, shared.stamp))

    def _sources(self) -> tuple[Tensor, ...]:
        """The tensors that the value and its derivatives are made from."""
        return (self.source,)

    def _is_outdated(self) -> bool:
        """Whether an array has written to one of them."""
        return not is_tracing() and not all(same_bytes(_elements_of(x), before) for x, before in self._elements)

    def _is_compared_at_reads(self) -> bool:
        return self.source._spec.nbytes <= SMALL_BYTES or not self.level.runs_one_function

    def check_current(self) -> None:
        if self._state() == self._seen and self._is_outdated():
            raise NotImplementedError(
                f"an argument of shape {tuple(self.source.shape)} has been modified through shared memory, such as a "
                "NumPy array, while a transform's function was running. Write to the argument itself."
            )

    @property
    def value(self) -> Any:
        is_compared = self._elements and self.level in mode.levels and self._is_compared_at_reads()
        if self._state() != self._seen or (is_compared and self._is_outdated()):
            with running(self._levels):
                self._made = self._read()
            self.keep_value()  # only now, since reading may end the sharing of its memory
            if not self._has_changed_original():
                note_copy(self.source, self, self._made)
        return self._made

    @value.setter
    def value(self, new: Any) -> None:
        if not self._is_compared_at_reads():
            self.check_current()
        with running(self._levels):
            self._write(self._made, new)
        self._made = new
        self.keep_value()
        note_copy(self.source, self, new)

    def _has_changed_original(self) -> bool:
        """Whether an array has changed the source since a value that a node may have saved, and must raise for.

        The nodes under a batch save its items, which take their original along.
        """
        original = original_of(self) if self.level.keeps_derivatives else None
        return original is not None and was_shared(original.storage) and original.is_modified()

    def keep_value(self) -> None:
        """Take the present value to be that of the source as it is now."""
        self._seen = self._state()
        self._elements = [(x, _elements_of(x).copy()) for x in self._sources() if _may_change_unseen(x)]
        if self._elements and not self._is_compared_at_reads() and self not in self.level.unchecked:
            self.level.unchecked += (self,)

    def release(self, x: Tensor, has_base: bool) -> None:
        """Make a tensor over this storage a view of the source. The two must have the same elements."""
        source, value, path = self.source, x._value(), [*x._chain] or [step_of(same_view, x._spec)]
        x._storage, x._chain = source._storage, chain_of([*source._chain, *path])
        x._viewed = (x._storage.value, value) if x._storage.shared is None else (x._storage.shared.stamp, None)  # type: ignore[assignment]
        x._base = (source if source._base is None else source._base) if has_base else None

    def tensor(self, strides: tuple[int, ...]) -> Tensor:
        """A tensor over this storage."""
        x = object.__new__(TensorBase.tensor_type)
        x._storage, x._spec = self, self.spec
        return with_strides(x, strides)
