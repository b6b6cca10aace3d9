"""The Python side of the thread pool in threads.ll."""

from __future__ import annotations

import ctypes
import mmap
import os
from importlib import resources

from lazygrad.graph.target import SCRATCH_BYTES
from lazygrad.runtime.compiler import Compiler
from lazygrad.runtime.launch import Source
from lazygrad.runtime.process import fork_safe_lock, keep_forever

_RunLaunches = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class ThreadPool:
    """The caller and `threads - 1` workers. The workers start at the first run, and last as long as the process."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        text = resources.files(__package__).joinpath("threads.ll").read_text()
        [(_, self._program, _)] = compiler.fetch([Source("run_launches", text)])
        self._run_launches = _RunLaunches(self._program.address)
        self._scratch = mmap.mmap(-1, threads * SCRATCH_BYTES, mmap.MAP_PRIVATE)
        self._scratch_address = ctypes.addressof(ctypes.c_char.from_buffer(self._scratch))
        self._workers = self._unstarted = threads - 1
        self.lock = fork_safe_lock()
        os.register_at_fork(after_in_child=self._forget_workers)
        keep_forever(self)  # the workers run its code and use its scratch

    def run(self, launches: int, count: int) -> None:
        """Run the table of launches at an address. The caller holds `lock`."""
        workers, self._unstarted = self._unstarted, 0
        self._run_launches(launches, count, self._scratch_address, SCRATCH_BYTES, workers)

    def _forget_workers(self) -> None:
        self._unstarted = self._workers
