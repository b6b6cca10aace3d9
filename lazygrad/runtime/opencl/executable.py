"""Launches on OpenCL. Each has its own kernel object, so an argument is set again only when it changes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import pyopencl as cl

from lazygrad.runtime.device import Executable
from lazygrad.runtime.launch import Launch, Pointer, Word
from lazygrad.runtime.memory import Buffer
from lazygrad.runtime.process import ForkGuard, fork_safe_lock

guard = ForkGuard("OpenCL")


class Block:
    """A buffer's handle. It owns the sub-buffers that were cut from it, since each keeps all of its memory alive."""

    def __init__(self, memory: Any, size: int) -> None:
        self.memory = memory
        self.size = size
        self.parts: WeakKeyDictionary[_Slot, dict[Pointer, Any]] = WeakKeyDictionary()

    def cut(self, pointer: Pointer) -> Any:
        nbytes = min(pointer.nbytes, self.size - pointer.offset)
        # OpenCL has no empty buffers, but takes a null pointer.
        return self.memory.get_sub_region(pointer.offset, nbytes) if nbytes > 0 else None

    def release(self) -> None:
        self.parts.clear()
        self.memory.release()


class _Slot:
    """The arguments that point into one of an executable's buffers."""

    def __init__(self, uses: list[tuple[Any, int, Pointer]]) -> None:
        self.uses = uses
        self.block: Block | None = None
        # A buffer may not be used together with its own sub-buffers, so it is all of the uses or none.
        self._needs_parts = any(pointer.offset for _, _, pointer in uses)

    def bind(self, block: Block) -> None:
        self.block = None
        if self._needs_parts and self not in block.parts:
            block.parts[self] = {pointer: block.cut(pointer) for pointer in {pointer for _, _, pointer in self.uses}}
        parts = block.parts[self] if self._needs_parts else None
        for kernel, index, pointer in self.uses:
            kernel.set_arg(index, block.memory if parts is None else parts[pointer])
        self.block = block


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


class OpenCLExecutable(Executable):
    def __init__(self, queue: Any, launches: Sequence[Launch]) -> None:
        self._queue = queue
        self._lock = fork_safe_lock()
        self._calls = []
        pointers: dict[int, list[tuple[Any, int, Pointer]]] = defaultdict(list)
        words: dict[Word, list[tuple[Any, int]]] = defaultdict(list)
        for launch in launches:
            kernel = launch.program.new_kernel()
            self._calls.append((kernel, (launch.blocks * launch.threads,), (launch.threads,)))
            for index, argument in enumerate(launch.arguments):
                if isinstance(argument, Pointer):
                    pointers[argument.slot].append((kernel, index, argument))
                elif isinstance(argument, Word):
                    words[argument].append((kernel, index))
                else:
                    raise TypeError(f"An OpenCL kernel cannot take a {type(argument).__name__}.")
        self._slots = [(slot, _Slot(uses)) for slot, uses in pointers.items()]
        self._numbers = [_Number(word, uses) for word, uses in words.items()]

    def run(self, buffers: Sequence[Buffer], words: bytes) -> None:
        self.enqueue(self._queue, buffers, words)

    def enqueue(self, queue: Any, buffers: Sequence[Buffer], words: bytes) -> list[Any]:
        """Start the launches on a queue, and return their events."""
        guard.check()
        with self._lock:
            for index, slot in self._slots:
                if buffers[index].handle is not slot.block:
                    slot.bind(buffers[index].handle)
            for number in self._numbers:
                if words[number.place] != number.value:
                    number.bind(words[number.place])
            events = [cl.enqueue_nd_range_kernel(queue, *call) for call in self._calls]
        queue.flush()
        return events
