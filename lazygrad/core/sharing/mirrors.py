"""Read-only arrays that follow tensors whose memory cannot be shared yet.

A tangent hangs on a storage's value, and each read of shared memory makes a new value. So until the forward level ends,
the array gets a copy of each value that the storage takes. Then its memory becomes the storage's.
"""

from __future__ import annotations

import numpy as np

from lazygrad.core import deferred_checks
from lazygrad.core.aliasing.writes import lock
from lazygrad.core.base import Storage, Tensor
from lazygrad.core.layout.strides import root_storage
from lazygrad.core.sharing.host import HostSharing
from lazygrad.runtime.host_memory import HostMemory
from lazygrad.weak import WeakKeys


class Mirrors:
    """The arrays of one forward level."""

    def __init__(self) -> None:
        self._sharings: WeakKeys[Storage, HostSharing] = WeakKeys()  # none has begun

    def array_of(self, x: Tensor) -> np.ndarray:
        with lock:
            storage = root_storage(x)
            if (sharing := self._sharings.get(storage)) is None or sharing.spec is not storage.spec:
                sharing = self._sharings[storage] = HostSharing(storage.spec, HostMemory.allocate(storage.spec.nbytes))
            array = sharing.window(x)
            self.refresh()
        array.flags.writeable = False
        return array

    def refresh(self) -> None:
        """Bring the arrays up to date after a write, and forget those that the program has dropped."""
        for storage in self._sharings:
            sharing = self._sharings[storage]
            if sharing.memory.is_exclusive() or sharing.spec is not storage.spec:
                del self._sharings[storage]
            elif sharing.last is not storage.value:
                sharing.fill(storage, deferred_checks.verified(storage.value))

    def share(self) -> None:
        """Let the arrays share memory with their tensors, which have no tangents any more."""
        with lock:
            self.refresh()
            for storage in self._sharings:
                if type(storage) is Storage:
                    self._sharings[storage].begin(storage)
            self._sharings.clear()
