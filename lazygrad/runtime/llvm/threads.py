"""The Python side of the thread pool in threads.ll."""

from __future__ import annotations

import ctypes
import mmap
import os
import string
import struct
import time
from importlib import resources

from lazygrad.graph.target import SCRATCH_BYTES, Target
from lazygrad.runtime.compiler import Compiler
from lazygrad.runtime.launch import Source
from lazygrad.runtime.process import fork_safe_lock, interrupt, keep_forever

_RunLaunches = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 6)  # it releases the GIL itself
_STOPPED = 2
_THREAD_BYTES = 128  # a pair of cache lines, which Intel's CPUs fetch together
_PAUSES = {"x86_64": "pause", "aarch64": "isb", "arm64": "isb"}


def pool_source(target: Target) -> Source:
    text = string.Template(resources.files(__package__).joinpath("threads.ll").read_text())
    pause = _PAUSES.get(target.triple.partition("-")[0], "")
    return Source("run_launches", text.substitute(pause=pause, clock=time.CLOCK_MONOTONIC))


class ThreadPool:
    """The caller and a worker for each other core. The workers start at the first run, and last with the process."""

    def __init__(self, compiler: Compiler, target: Target) -> None:
        [self._program] = (x.program for x in compiler.fetch([pool_source(target)]))
        self._run_launches = _RunLaunches(self._program.address)
        self._threads = target.cores
        self._scratch = mmap.mmap(-1, self._threads * SCRATCH_BYTES, mmap.MAP_PRIVATE)
        self._ring = mmap.mmap(-1, self._threads * _THREAD_BYTES, mmap.MAP_PRIVATE)
        self._caller = _address(self._ring)
        self.lock = fork_safe_lock()
        self._fresh = True  # the workers have not started
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        keep_forever(self)  # the workers run its code and use its scratch

    def run(self, launches: int, count: int, undoable: int) -> None:
        """Run the table of launches at an address. The caller holds `lock`, and delivers a held interrupt."""
        fresh, self._fresh = self._fresh, False
        outcome = self._run_launches(launches, count, undoable, self._caller, self._threads, fresh)
        if not outcome:
            return
        if outcome == _STOPPED:
            if interrupt.would_raise():
                raise KeyboardInterrupt
            self.run(launches, count, 0)  # a program's own handler may read tensors, or let the program go on
        interrupt.note_ctrl_c()

    def _reset(self) -> None:
        """Put the threads' records back in their first state: linked in a ring, with no work and no worker started."""
        self._fresh = True
        for i in range(self._threads):
            neighbour = self._caller + (i + 1) % self._threads * _THREAD_BYTES
            scratch = _address(self._scratch) + i * SCRATCH_BYTES
            struct.pack_into("4Q", self._ring, i * _THREAD_BYTES, 0, 0, neighbour, scratch)


def _address(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
