"""Running totals of this process, over all devices."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from itertools import repeat
from typing import Any


@dataclass(slots=True)
class Counters:
    kernels_compiled: int = 0  # distinct kernels that were built or loaded from disk
    kernels_loaded: int = 0  # those among them that came from disk
    kernels_launched: int = 0
    plans_built: int = 0  # or loaded from disk
    plans_loaded: int = 0  # those among them that came from disk
    taken_bytes: int = 0  # of the buffers that are alive or not yet reclaimed
    peak_bytes: int = 0

    @property
    def bytes_in_use(self) -> int:
        """The bytes of the live buffers, without the rounding to size classes."""
        reclaim()
        return self.taken_bytes


counters = Counters()

# Of the buffers that have died: the pool, its idle blocks of that size, the handle, the size, and the bytes asked for.
# An entry is a plain tuple, since one is made for every buffer.
dropped_blocks: deque[tuple[Any, dict[Any, Any], Any, int, int]] = deque()


def reclaim() -> None:
    """Give the dropped blocks back to their pools. The body makes no call, so no signal or thread can split it."""
    if not dropped_blocks:
        return
    try:
        for pool, idle, handle, size, nbytes in map(deque.popleft, repeat(dropped_blocks, len(dropped_blocks))):
            idle[handle] = handle
            pool._idle_bytes += size
            counters.taken_bytes -= nbytes
    except IndexError:  # another thread has taken the rest
        pass
