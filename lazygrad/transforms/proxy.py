"""The inputs of a transform, which share the storage of the tensors that they were made from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazygrad.core.aliasing.view_chain import chain_of
from lazygrad.core.base import Storage, Tensor, TensorBase, mode
from lazygrad.core.layout.strides import root_storage
from lazygrad.core.physical import running
from lazygrad.core.sharing.saved_values import note_copy
from lazygrad.transforms.steps import same_view, step_of, with_strides


class Proxy(Storage):
    """A storage whose value is made from that of `source`, and which passes writes on to it.

    `read` makes the value, and `write` takes an old and a new one. Both run below the level that is innermost now.
    """

    __slots__ = ("source", "level", "_read", "_write", "_levels", "_seen", "_made")

    def __init__(self, source: Tensor, read: Callable[[], Any], write: Callable[[Any, Any], None]) -> None:
        self.source, self._read, self._write = source, read, write
        self.level, self._levels = mode.levels[-1], mode.levels[:-1]
        self.version, self.strides, self.shared, self.is_state = source._storage.version, None, None, False
        self._seen = self._made = None

    def _state(self) -> Any:
        """A key that changes with the source. Shared memory has a new value at each read, so it gives its version."""
        source, storage = self.source, self.source._storage
        return (storage, source._chain, storage.value if root_storage(source).shared is None else storage.version)

    @property
    def value(self) -> Any:
        if self._state() != self._seen:
            with running(self._levels):
                self._made = self._read()
            self._seen = self._state()  # only now, since reading may end the sharing of its memory
            note_copy(self.source, self, self._made)
        return self._made

    @value.setter
    def value(self, new: Any) -> None:
        with running(self._levels):
            self._write(self._made, new)
        self._seen, self._made = self._state(), new
        note_copy(self.source, self, new)

    def keep_value(self) -> None:
        """Keep the present value, after a write to the source that changed none of its elements."""
        self._seen = self._state()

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
