"""A CUDA driver that is simulated on the CPU, under the real `CudaDevice`. Its kernels are compiled by LLVM.

It is as unkind as CUDA may be. The stream runs nothing until the host waits for it, a copy reads its source only then,
a graph's nodes run in any order that their edges allow, and new memory is garbage. A kernel's pointer into memory that
has been freed is an illegal address.
"""

import ctypes
import random
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np

from lazygrad.engine import overlap
from lazygrad.engine.memory import pressure
from lazygrad.graph.target import SCRATCH_BYTES
from lazygrad.runtime.cuda import device, libcuda
from lazygrad.runtime.cuda.driver import CudaProgram, Driver, Graph
from lazygrad.runtime.launch import Pointer
from lazygrad.runtime.llvm.host import host_target
from lazygrad.runtime.llvm.jit import LLVMCompiler
from lazygrad.weak import when_dropped

Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


def garbage(nbytes):
    memory = np.full(nbytes + 256, 0xFF, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:nbytes]


class SimulatedDriver(Driver):
    name, cuda_major = "simulated", 13

    def __init__(self, index):
        super().__init__(index)
        self.room = 1 << 40  # less than the card's memory if other programs use it too
        self.launches_left = None  # before one fails
        self.blocks, self.graphs, self.graph_launches = {}, set(), 0
        self._stream, self._queued, self._done = deque(), 0, 0
        self._scratch, self._card = garbage(SCRATCH_BYTES), ThreadPoolExecutor(1)  # no signal reaches that thread

    def queue(self, work):
        self._stream.append(work)
        self._queued += 1

    def _run(self, end):
        while self._done < end:
            self._done += 1
            self._stream.popleft()()

    def wait(self, event):
        self._card.submit(self._run, event.position).result()

    def synchronize(self):
        self.wait(SimpleNamespace(position=self._queued))

    def new_event(self):
        return SimpleNamespace(position=0)

    def record(self, event):
        event.position = self._queued

    def has_happened(self, event):
        return event.position <= self._done

    def allocate(self, nbytes):
        if nbytes + sum(map(len, self.blocks.values())) > self.room:
            return None
        block = garbage(nbytes)
        self.blocks[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address):
        del self.blocks[address]

    def allocate_pinned(self, nbytes):
        return garbage(nbytes)

    def _at(self, address, nbytes):
        for start, block in self.blocks.copy().items():
            if start <= address <= start + len(block) - nbytes:
                return block[address - start :][:nbytes]
        raise libcuda.failure("cuStreamSynchronize", 700, "CUDA_ERROR_ILLEGAL_ADDRESS")

    def copy_in(self, address, data):
        self.queue(lambda: np.copyto(self._at(address, data.nbytes), data))

    def copy_out(self, data, address):
        self.queue(lambda: np.copyto(data, self._at(address, data.nbytes)))

    def clear(self, address, nbytes):
        self.queue(lambda: self._at(address, nbytes).fill(0))

    def captured(self, call):
        """The call, with the arguments and blocks that it has now."""
        words = [ctypes.c_uint64.from_address(address).value for address in call.addresses.tolist()]
        return partial(self._run_kernel, call.launch, np.array(words, np.uint64), call.blocks)

    def _run_kernel(self, launch, words, blocks):
        for argument, word in zip(launch.arguments, words.tolist(), strict=True):
            if isinstance(argument, Pointer):
                self._at(word, min(argument.nbytes, 1))
        kernel = Kernel(launch.program.function.address)
        for block in range(blocks):
            kernel(words.ctypes.data, block, self._scratch.ctypes.data)

    def launcher(self, call):
        def start():
            if self.launches_left == 0:
                raise libcuda.failure("cuLaunchKernel", 2, "CUDA_ERROR_OUT_OF_MEMORY")
            self.launches_left = self.launches_left and self.launches_left - 1
            self.queue(self.captured(call))

        return start

    def graph(self, calls, waits):
        return SimulatedGraph(self, calls, waits)

    _push_context = _pop_context = lambda self: None


SimulatedDriver.__abstractmethods__ = frozenset()


class SimulatedGraph(Graph):
    def __init__(self, driver, calls, waits):
        self._driver, self._calls, self._waits = driver, calls, waits
        self._nodes, self._random = list(map(driver.captured, calls)), random.Random(0)
        driver.graphs.add(handle := object())
        when_dropped(self, driver.dropped.append, partial(driver.graphs.remove, handle))

    def update(self, index):
        self._nodes[index] = self._driver.captured(self._calls[index])

    def launch(self):
        self._driver.graph_launches += 1
        ends = []  # each node takes a time of any magnitude
        for earlier in self._waits:
            ends.append(max((ends[n] for n in earlier), default=0) + (1 << self._random.randrange(24)))
        for index in sorted(range(len(ends)), key=ends.__getitem__):
            self._driver.queue(self._nodes[index])


class SimulatedCompiler(LLVMCompiler):
    def load(self, source, binary):
        return CudaProgram(source, binary, super().load(source, binary))


def install(setattr=setattr, cards=1):
    """Make it the machine's driver. The engine treats its cards as GPUs, though their target is the CPU's."""
    setattr(device, "list_cards", lambda: [libcuda.Card("A simulated card", 1 << 30, host_target())] * cards)
    setattr(device, "_checked", lambda *_: SimulatedDriver)
    setattr(device, "CudaCompiler", lambda *_: SimulatedCompiler(host_target()))
    setattr(overlap, "runs_beside_host", lambda name: name.startswith("cuda"))
    setattr(overlap, "MIN_FORWARD_BYTES", 0)
    setattr(pressure, "can_make_room", lambda x, nbytes=0: x.name != "cpu" and nbytes <= x.pool.capacity)
