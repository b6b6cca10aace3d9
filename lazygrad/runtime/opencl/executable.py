"""Launches on OpenCL. Each has its own kernel object, so an argument is set again only when it changes."""

from __future__ import annotations

import copy
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from lazygrad.runtime.device import Executable, Span, Timing
from lazygrad.runtime.launch import Launch, Pointer, Word
from lazygrad.runtime.memory import Buffer
from lazygrad.runtime.process import ForkGuard, fork_safe_lock

guard = ForkGuard("OpenCL")
# OpenCL lets threads share a queue, but NVIDIA's driver has crashed while several waited on one. So they take turns.
queue_lock = fork_safe_lock()


class _Slot:
    """The arguments that take one of an executable's buffers."""

    def __init__(self, uses: list[tuple[Any, int]]) -> None:
        self.uses = uses
        self.memory: Any = None

    def bind(self, memory: Any) -> None:
        self.memory = None
        for kernel, index in self.uses:
            kernel.set_arg(index, memory)
        self.memory = memory


class _Number:
    """The arguments that take one word."""

    def __init__(self, word: Word, uses: list[tuple[Any, int]]) -> None:
        self.place = slice(8 * word.position, 8 * word.position + word.nbytes)
        self.uses = uses
        self.value: bytes | None = None

    def bind(self, value: bytes) -> None:
        self.value = None
        for kernel, index in self.uses:
            kernel.set_arg(index, value)
        self.value = value


def _launch(queue: Any, kernel: Any, items: tuple[int], group: tuple[int]) -> Any:
    """A kernel may allow smaller work-groups than its device does. Only the launch tells: NVIDIA's query says 256."""
    try:
        return cl.enqueue_nd_range_kernel(queue, kernel, items, group)
    except cl.Error as error:
        raise RuntimeError(f"OpenCL refused {kernel.function_name} in work-groups of {group[0]}: {error}") from None


class OpenCLExecutable(Executable):
    def __init__(self, queue: Any, timed_queue: Any, launches: Sequence[Launch]) -> None:
        self._queue, self._timed_queue = queue, timed_queue
        self._calls = []
        pointers: dict[int, list[tuple[Any, int]]] = defaultdict(list)
        words: dict[Word, list[tuple[Any, int]]] = defaultdict(list)
        for launch in launches:
            kernel = launch.program.new_kernel()
            self._calls.append((kernel, (launch.blocks * launch.threads,), (launch.threads,)))
            for index, argument in enumerate(launch.arguments):
                if isinstance(argument, Pointer) and argument.offset == 0:
                    pointers[argument.slot].append((kernel, index))
                elif isinstance(argument, Word):
                    words[argument].append((kernel, index))
                else:
                    raise TypeError(f"An OpenCL kernel cannot take {argument}.")
        self._slots = [(slot, _Slot(uses)) for slot, uses in pointers.items()]
        self._numbers = [_Number(word, uses) for word, uses in words.items()]

    def with_blocks(self, blocks: Sequence[int]) -> Executable:
        other = copy.copy(self)
        other._calls = [(x, (n * group[0],), group) for (x, _, group), n in zip(self._calls, blocks, strict=True)]
        return other

    def run(self, buffers: Sequence[Buffer], words: bytes) -> None:
        self._enqueue(self._queue, buffers, words)

    def run_timed(self, buffers: Sequence[Buffer], words: bytes) -> Timing:
        """It waits before and after, since only a second queue keeps times, and two queues have no order."""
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
            for index, slot in self._slots:
                if buffers[index].handle is not slot.memory:
                    slot.bind(buffers[index].handle)
            for number in self._numbers:
                if words[number.place] != number.value:
                    number.bind(words[number.place])
            events = [_launch(queue, *call) for call in self._calls]
            queue.flush()
        return events
