"""Launches on OpenCL. Each has its own kernel object, so an argument is set again only when it changes."""

from __future__ import annotations

import copy
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from lazygrad.runtime.device import Executable, Span, Timing
from lazygrad.runtime.launch import Launch, Pointer, Tiles, Word
from lazygrad.runtime.memory import Buffer, abandon
from lazygrad.runtime.process import ForkGuard, fork_safe_lock

guard = ForkGuard("OpenCL")
# OpenCL lets threads share a queue, but NVIDIA's driver has crashed while several waited on one. So they take turns.
queue_lock = fork_safe_lock()


class _Input:
    """One buffer or word of an executable, with the kernel arguments that take it."""

    def __init__(self) -> None:
        self.uses: list[tuple[Any, int]] = []  # a kernel, and the position of its argument
        self.value: Any = None

    def bind(self, value: Any) -> None:
        self.value = None  # in case Ctrl-C lands in the loop
        for kernel, index in self.uses:
            kernel.set_arg(index, value)
        self.value = value


def _launch(queue: Any, kernel: Any, items: tuple[int], group: tuple[int]) -> Any:
    """Queue a kernel. It may allow smaller work-groups than its device, which only this shows: NVIDIA reports 256."""
    try:
        return cl.enqueue_nd_range_kernel(queue, kernel, items, group)
    except cl.Error as error:
        raise RuntimeError(f"OpenCL refused {kernel.function_name} in work-groups of {group[0]}: {error}") from None


class OpenCLExecutable(Executable):
    def __init__(self, queue: Any, timed_queue: Any, launches: Sequence[Launch]) -> None:
        self._queue, self._timed_queue, self._launches = queue, timed_queue, launches
        self._calls = []
        self._buffers: dict[int, _Input] = defaultdict(_Input)  # by slot
        words: dict[Word, _Input] = defaultdict(_Input)
        for launch in launches:
            kernel = launch.program.new_kernel()
            self._calls.append((kernel, (launch.blocks * launch.threads,), (launch.threads,)))
            for index, argument in enumerate(launch.arguments):
                if isinstance(argument, Pointer) and argument.offset == 0:
                    self._buffers[argument.slot].uses.append((kernel, index))
                elif isinstance(argument, Word):
                    words[argument].uses.append((kernel, index))
                else:
                    raise TypeError(f"An OpenCL kernel cannot take {argument}.")
        self._words = [(slice(8 * x.position, 8 * x.position + x.nbytes), word) for x, word in words.items()]

    def resized(self, blocks: Sequence[int], tiles: Sequence[Tiles]) -> Executable:
        other = copy.copy(self)
        other._calls = [(x, (n * group[0],), group) for (x, _, group), n in zip(self._calls, blocks, strict=True)]
        return other

    def run(self, buffers: Sequence[Buffer], words: bytes) -> None:
        self._enqueue(self._queue, buffers, words)

    def run_timed(self, buffers: Sequence[Buffer], words: bytes) -> Timing:
        """Run on the queue that keeps times. Two queues have no order, so it waits before and after."""
        guard.check()
        with queue_lock:
            self._queue.finish()
            try:
                events = self._enqueue(self._timed_queue, buffers, words)
            finally:
                self._timed_queue.finish()
        now, times = time.perf_counter(), [(x.profile.start, x.profile.end) for x in events]
        return lambda: [Span(*(now - (times[-1][1] - x) * 1e-9 for x in ends)) for ends in times]

    def _enqueue(self, queue: Any, buffers: Sequence[Buffer], words: bytes) -> list[Any]:
        """Start the launches on a queue, and return their events."""
        guard.check()
        with queue_lock:
            for slot, buffer in self._buffers.items():
                if buffers[slot].handle is not buffer.value:
                    buffer.bind(buffers[slot].handle)
            for place, word in self._words:
                if words[place] != word.value:
                    word.bind(words[place])
            events: list[Any] = []
            try:
                for call in self._calls:
                    events.append(_launch(queue, *call))
            except RuntimeError:
                abandon(self._launches[: len(events)], buffers)
                raise
            queue.flush()
        return events
