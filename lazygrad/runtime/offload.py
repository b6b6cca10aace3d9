"""Makes room on a GPU by moving its least recently used buffers to the host."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import numpy as np

from lazygrad.runtime.device import Device
from lazygrad.runtime.memory import Buffer, LostBuffer, OutOfMemoryError
from lazygrad.weak import WeakKeys

T = TypeVar("T")


class Offloader:
    """Moves a device's buffers to the host and back.

    An offloaded buffer has no handle. One that has come back keeps its `saved` copy until it is written to.
    A device gets one when it first runs out of memory, so a program that fits keeps no record of use.
    Only one thread may call it at a time.
    """

    def __init__(self, device: Device, buffers: Iterable[Buffer]) -> None:
        self.device, self.pool = device, device.pool
        self._present: WeakKeys[Buffer, None] = WeakKeys()  # those used longest ago first
        self.note_use(buffers)

    def note_use(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self._present.pop(buffer, None)
            self._present[buffer] = None

    def with_room(self, allocate: Callable[[], T], nbytes: int, needed: Collection[Buffer] = ()) -> T:
        """Move buffers other than the needed ones away until `allocate`, which takes about `nbytes`, succeeds."""
        while True:
            try:
                return allocate()
            except OutOfMemoryError:
                if nbytes > self.pool.capacity or not self._move_away(self.pool.shortfall(nbytes) or nbytes, needed):
                    raise

    def bring_back(self, buffers: Collection[Buffer]) -> None:
        """Upload those that are offloaded, without offloading any of the others."""
        for buffer in buffers:
            if buffer.handle is None:
                self._upload(buffer, buffers)
            self.note_use([buffer])

    def _upload(self, buffer: Buffer, needed: Collection[Buffer]) -> None:
        saved = self.save(buffer)
        buffer.trade_blocks(self.with_room(lambda: self.device.upload(saved), buffer.nbytes, needed))

    def save(self, buffer: Buffer) -> np.ndarray:
        if buffer.saved is None:
            copy = np.empty(buffer.nbytes, np.uint8)
            self.device.download(buffer, copy)
            buffer.saved = copy
        return buffer.saved

    def replace(self, buffer: Buffer, contents: np.ndarray) -> None:
        """Free a buffer's memory on the device, and give it these bytes on the host."""
        buffer.saved = contents
        self._present.pop(buffer, None)
        buffer.trade_blocks(Buffer(buffer.nbytes))

    def _move_away(self, nbytes: int, needed: Collection[Buffer]) -> bool:
        """Offload about `nbytes` of the least recently used buffers, and tell whether there were any."""
        chosen, kept = [], set(needed)
        for buffer in (x for x in self._present if x not in kept and type(x) is not LostBuffer):
            chosen.append(buffer)
            if (nbytes := nbytes - buffer.nbytes) <= 0:
                break
        for buffer in chosen:
            self.replace(buffer, self.save(buffer))
        self.pool.offloaded_bytes += sum(buffer.nbytes for buffer in chosen)
        return bool(chosen)
