"""The inputs of a transform, which share the storage of the tensors that they were made from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lazygrad.core.aliasing.view_chain import chain_of
from lazygrad.core.base import Storage, Tensor, TensorBase, mode
from lazygrad.core.gradients.history import Doubt, next_serial, was_shared
from lazygrad.core.layout.geometry import Geometry
from lazygrad.core.layout.strides import geometry_of, plain_offset, root_storage
from lazygrad.core.layout.unknown import forget_strides, is_unknown
from lazygrad.core.physical import restore, running, suspended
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


def _part_of(array: np.ndarray, part: Geometry, start: int) -> np.ndarray:
    """Elements of a dense array, by their places in its memory."""
    steps = [step * array.itemsize for step in part.strides]
    return np.lib.stride_tricks.as_strided(array.ravel("K")[start:], part.shape, steps, writeable=False)


class Proxy(Storage):
    """A storage whose value is made from that of `source`, and which passes writes on to it.

    `read` makes the value, and `write` takes an old and a new one. Both run below the level that is innermost now.

    Only its elements show that an array has written to a shared source. Those of a small one are compared at each read.
    A function that slices a large one in a loop would be slow that way, so a call checks only the elements that it
    reads, and the level checks all at the end.
    """

    __slots__ = ("source", "level", "_read", "_write", "_levels", "_seen", "_made", "_elements", "_first_serial")
    is_indirect = True

    def __init__(self, source: Tensor, read: Callable[[], Any], write: Callable[[Any, Any], None]) -> None:
        self.source, self._read, self._write = source, read, write
        self.level, self._levels = mode.levels[-1], mode.levels[:-1]
        self.version, self.strides, self.shared, self.is_state = source._storage.version, None, None, False
        self._seen = self._made = None
        self._first_serial = next_serial()
        self._elements: list[tuple[Tensor, np.ndarray]] = []  # copies of shared sources, from when the value was made

    @property
    def backing(self) -> Storage:
        return self.source._storage.backing

    def _state(self) -> Any:
        """A key that changes with the source. Shared memory has a new value at each read, so it gives its stamp."""
        storage = (source := self.source)._storage
        shared = (storage if type(storage) is Storage else root_storage(source)).shared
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
            raise self._modified_error()

    def _modified_error(self) -> NotImplementedError:
        return NotImplementedError(
            f"an argument of shape {tuple(self.source.shape)} has been modified through shared memory, such as a "
            "NumPy array, while a transform's function was running. Write to the argument itself."
        )

    def check_read(self, x: Tensor) -> None:
        """As `check_current`, for the elements of a tensor over this storage."""
        is_whole = x.dtype is not self.source.dtype or not x._chain
        self._check_part(None if is_whole else geometry_of(x), 0 if is_whole else plain_offset(x), x.dtype.itemsize)

    def _check_part(self, part: Geometry | None, start: int, width: int) -> None:
        """`part` has elements of that width, and `start` counts from the source's first. None stands for all."""
        source, whole = self.source, geometry_of(self.source)
        if part is not None and source.ndim > len(self.spec.shape):  # it is a part of each item
            part = Geometry((whole.shape[0], *part.shape), (whole.strides[0], *part.strides))
        if isinstance(outer := source._storage, Proxy):
            part = (part or whole) if outer.source.dtype.itemsize == width else None
            outer._check_part(part, start + plain_offset(source), width)
        if self._is_compared_at_reads() or self._state() != self._seen:
            return
        for x, before in self._elements:
            now, steps = _elements_of(x), tuple(step * width for step in whole.strides)
            if part is not None and now.strides == before.strides == steps and start + part.reach <= now.size:
                now, before = _part_of(now, part, start), _part_of(before, part, start)
            if not same_bytes(now, before):
                raise self._modified_error()

    @property
    def value(self) -> Any:
        is_compared = self._elements and self.level in mode.levels and self._is_compared_at_reads()
        if self._state() != self._seen or (is_compared and self._is_outdated()):
            before, mode.levels = vars(mode).get("levels"), self._levels  # as `running` does, in a third of the time
            try:
                self._made = self._read()
            finally:
                restore(before)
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
            if (edge := self.source._result_of) is not None and edge[0].serial > self._first_serial:
                edge[0].doubt = Doubt.SHARING  # in PyTorch the write may have gone through a view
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
        self._elements = [(x, _elements_of(x).copy("K")) for x in self._sources() if _may_change_unseen(x)]
        if self._elements and not self._is_compared_at_reads() and self not in self.level.unchecked:
            self.level.unchecked += (self,)

    def release(self, x: Tensor, has_base: bool) -> None:
        """Make a tensor over this storage a view of the source. The two must have the same elements."""
        source, value, path = self.source, x._value(), [*x._chain] or [step_of(same_view, x._spec)]
        x._storage, x._chain = source._storage, chain_of([*source._chain, *path])
        x._viewed = (x._storage.value, value) if x._storage.shared is None else (x._storage.shared.stamp, None)  # type: ignore[assignment]
        x._history_base = (source if source._history_base is None else source._history_base) if has_base else None

    def tensor(self, strides: tuple[int, ...]) -> Tensor:
        """A tensor over this storage."""
        x = object.__new__(TensorBase.tensor_type)
        x._storage, x._spec = self, self.spec
        return forget_strides(with_strides(x, strides)) if is_unknown(self.source) else with_strides(x, strides)
