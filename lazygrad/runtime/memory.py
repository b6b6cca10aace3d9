"""Buffers, and the pool that recycles their memory on every backend."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from lazygrad.graph.index import round_up
from lazygrad.runtime.counters import counters, dropped_blocks, reclaim
from lazygrad.runtime.launch import Launch

SMALLEST_BLOCK = 256
SMALLEST_FLEXIBLE = 256 << 10  # smaller blocks serve only their own size class, since all of those take little room
PAGE = 2 << 20  # what drivers round a large block to


class OutOfMemoryError(RuntimeError):
    """A device has no room for a buffer."""


class Buffer:
    """`nbytes` of a device's memory. `handle` is an address, OpenCL's memory object, or None while it is offloaded."""

    __slots__ = ("nbytes", "handle", "saved", "_release", "__weakref__")

    def __init__(self, nbytes: int, handle: Any = None, release: Callable[[], Any] = tuple) -> None:
        self._release = release
        self.nbytes = nbytes
        self.handle = handle
        self.saved: Any = None  # its bytes on the host, as a NumPy array

    # A finalizer can run in any thread, in the middle of the pool's own code, or after modules have been torn down. And
    # Python drops a Ctrl-C that arrives in one. So this one is all native: it appends the block to `dropped_blocks`.
    __del__ = property(attrgetter("_release"))

    def trade_blocks(self, other: Buffer) -> None:
        """Swap memory with a buffer of the same size. Either may have none."""
        self.handle, self._release, other.handle, other._release = (
            other.handle,
            other._release,
            self.handle,
            self._release,
        )

    def __reduce__(self) -> str:
        raise TypeError("A Buffer cannot be copied or pickled, since its memory has one owner.")


class LostBuffer(Buffer):
    """What a buffer becomes when a plan fails after it has overwritten it. Any use of it raises."""

    __slots__ = ()

    @property
    def handle(self) -> Any:
        raise RuntimeError(
            "A tensor's values were lost, because a launch failed in a plan that had begun to update it in place. "
            "Load them again from a checkpoint."
        )


def abandon(started: Sequence[Launch], buffers: Sequence[Buffer]) -> None:
    """Give up a plan after these of its launches. If they have overwritten inputs, it must never run on them again."""
    if started and not started[-1].undoable:
        for slot in {x.start[0] for launch in started for x in launch.accesses() if x.writes}:
            buffers[slot].__class__ = LostBuffer  # so that no other use of a buffer pays for a test


class Pool:
    """Blocks of one device, kept by size class. Adding to a dict and popping are atomic, so it needs no lock.

    `reserve` returns a new block, or None if there is no room. Before the pool grows, it frees idle blocks until
    at most `idle_limit` bytes of them are left. A loop that has settled frees nothing, whatever its size.

    Sizes that change at every step would leave idle blocks in every class. So in a pool that `is_flexible`, an idle
    block also serves a request of down to half its size, and a new block replaces an idle one that it could serve for.
    """

    def __init__(
        self, name: str, reserve: Callable[[int], Any], free: Callable[[Any], None], capacity: int, idle_limit: int
    ) -> None:
        self.name = name
        self.capacity = capacity
        self.is_capped = False  # by the user, below what the device has
        self.is_flexible = False
        self.largest_block = sys.maxsize  # that the driver allows
        self.idle_limit = idle_limit
        self._idle: dict[int, dict[Any, Any]] = {}  # the handles of each size, in order, each by itself
        self._idle_bytes = 0
        self.reserved_bytes = 0  # of all blocks, idle or not
        self.peak_bytes = 0  # of the blocks that were in use at once
        self.peak_reserved_bytes = 0
        self.offloaded_bytes = 0  # that have been moved to the host so far
        self._reserve = reserve
        self._free = free
        self._fitted: dict[int, int] = {}  # the size of the blocks of each large class

    @property
    def used_bytes(self) -> int:
        """The bytes of the blocks that are not idle."""
        return self.reserved_bytes - self.idle_bytes

    @property
    def idle_bytes(self) -> int:
        reclaim()
        return self._idle_bytes

    def is_idle(self, handle: Any) -> bool:
        reclaim()
        return any(handle in blocks for blocks in self._idle.values())

    def take_back(self, nbytes: int, handle: Any, size: int) -> Callable[[], None]:
        """What a buffer calls when it is dropped."""
        return partial(dropped_blocks.append, (self, self._idle[size], handle, size, nbytes))

    def cap(self, nbytes: int) -> None:
        if nbytes < self.capacity:
            self.capacity, self.is_capped = nbytes, True

    def describe_capacity(self) -> str:
        return format_bytes(self.capacity) + " (LAZYGRAD_MEMORY_LIMIT)" * self.is_capped

    def shortfall(self, nbytes: int) -> int:
        """How many bytes must be freed before `nbytes` more fit."""
        return max(self.used_bytes + nbytes - self.capacity, 0)

    def block_size(self, nbytes: int) -> int:
        """The block size for a request. A large class fits its first request closely, until it gets a larger one."""
        whole = size_class(nbytes)
        if whole <= 16 * PAGE:
            return whole
        if nbytes > self._fitted.setdefault(whole, round_up(nbytes, PAGE)):
            self._fitted[whole] = whole
        return min(self._fitted[whole], max(self.largest_block, nbytes))

    def size_to_take(self, nbytes: int) -> int:
        """The size of the block that `nbytes` get now: their own class, or a larger one that has an idle block."""
        if nbytes <= SMALLEST_BLOCK:
            return SMALLEST_BLOCK
        size = self.block_size(nbytes)
        reclaim()
        return size if self._idle.get(size) else min(self._idle_sizes(size, 2 * size), default=size)

    def _idle_sizes(self, least: int, most: int) -> list[int]:
        """The classes in that range whose idle blocks may serve, or make way for, another class."""
        if not self.is_flexible or self.is_capped or least < SMALLEST_FLEXIBLE:
            return []
        return [size for size, blocks in self._idle.copy().items() if blocks and least <= size <= most]

    def allocate(self, nbytes: int, size: int | None = None) -> Buffer:
        size = size or self.size_to_take(nbytes)
        if dropped_blocks:
            reclaim()
        try:
            handle, _ = self._idle[size].popitem()
            self._idle_bytes -= size
        except LookupError:
            handle = self._grow(nbytes, size)
        self.count_use(nbytes)
        return Buffer(nbytes, handle, self.take_back(nbytes, handle, size))

    def count_use(self, nbytes: int) -> None:
        counters.taken_bytes += nbytes
        if counters.taken_bytes > counters.peak_bytes:
            counters.peak_bytes = counters.taken_bytes
        if self.reserved_bytes - self._idle_bytes > self.peak_bytes:
            self.peak_bytes = self.reserved_bytes - self._idle_bytes

    def trim(self, keep: int = 0) -> None:
        """Free idle blocks, the oldest size classes first, until at most `keep` bytes of them are left."""
        reclaim()
        for size in self._idle.copy():
            while self._idle_bytes > keep and self._free_one(size):
                pass

    def _free_one(self, size: int) -> bool:
        """Free an idle block of this size, and say whether there was one."""
        try:
            handle, _ = self._idle[size].popitem()
        except KeyError:
            return False
        self._idle_bytes -= size
        self.reserved_bytes -= size
        self._free(handle)
        return True

    def _grow(self, nbytes: int, size: int) -> Any:
        if nbytes > self.capacity or (self.is_capped and self.shortfall(size)):
            raise self._out_of_memory(nbytes)
        if self.is_capped:
            self.trim(self.capacity - size - self.used_bytes)
        if outgrown := self._idle_sizes(size // 2, size):
            self._free_one(max(outgrown))
        if self._idle_bytes > self.idle_limit:
            self.trim(self.idle_limit)
        handle = self._reserve(size)
        if handle is None:
            self.trim()
            handle = self._reserve(size)
        if handle is None:
            raise self._out_of_memory(nbytes)
        self._idle.setdefault(size, {})
        self.reserved_bytes += size
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        return handle

    def _out_of_memory(self, nbytes: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{self.name} is out of memory: tried to allocate {format_bytes(nbytes)}, with "
            f"{format_bytes(self.used_bytes)} of its {self.describe_capacity()} "
            "in use by lazygrad."
        )


Spare = dict[Any, Buffer] | None  # by handle, buffers whose contents nobody needs


@dataclass(slots=True)
class _Request:
    nbytes: int
    size: int  # of its block
    idle: dict[Any, Any]  # the pool's idle blocks of that size
    handle: Any = None  # of the block that it had last
    release: Any = None  # gives that block back


class Allocation:
    """Buffers that are asked for together, again and again. Each gets the block that it had before, if that is idle.

    So the addresses in a loop stay the same, and the arguments of its launches need no update.
    """

    def __init__(self, pool: Pool, sizes: Sequence[int]) -> None:
        self._pool = pool
        self._wanted = [
            _Request(nbytes, size, pool._idle.setdefault(size, {}))
            for nbytes, size in zip(sizes, map(pool.block_size, sizes), strict=True)
        ]
        self.nbytes = sum(x.size for x in self._wanted)

    def take(self, spare: Spare = None) -> list[Buffer]:
        pool, reclaimed, asked = self._pool, 0, 0
        buffers: list[Any] = []
        reclaim()
        for x in self._wanted:
            if spare and x.handle in spare and spare[x.handle].nbytes == x.nbytes:
                buffers.append(spare.pop(x.handle))
            elif (block := x.idle.pop(x.handle, None)) is not None:
                # OpenCL's handle of a block that has been freed equals that of a new one in its place.
                release = x.release if block is x.handle else pool.take_back(x.nbytes, block, x.size)
                buffers.append(Buffer(x.nbytes, block, release))
                reclaimed += x.size
                asked += x.nbytes
            else:
                buffers.append(None)
        pool._idle_bytes -= reclaimed
        pool.count_use(asked)
        if not all(buffers):  # only now, or one could take the block of a later one
            self._complete(buffers)
        return buffers

    def _complete(self, buffers: list[Any]) -> None:
        pool = self._pool
        try:
            for place, x in enumerate(self._wanted):
                if buffers[place] is None:
                    may_differ = pool.is_flexible and x.size >= SMALLEST_FLEXIBLE
                    size = pool.size_to_take(x.nbytes) if may_differ else x.size
                    buffers[place] = buffer = pool.allocate(x.nbytes, size)
                    x.size, x.idle, x.handle, x.release = size, pool._idle[size], buffer.handle, buffer._release
        except OutOfMemoryError:
            buffers.clear()  # the traceback would keep them
            raise


def size_class(nbytes: int) -> int:
    """The size of the block for `nbytes`. There are eight sizes to each doubling, so at most 1/8 is wasted."""
    if nbytes <= SMALLEST_BLOCK:
        return SMALLEST_BLOCK
    step = 1 << (nbytes.bit_length() - 4)
    return (nbytes + step - 1) & -step


def format_bytes(nbytes: int) -> str:
    for unit, shift in ("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10):
        if nbytes >> shift:
            return f"{nbytes / (1 << shift):.2f} {unit}"
    return f"{nbytes} bytes"
