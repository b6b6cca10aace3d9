"""The interface that each backend's runtime implements."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lazygrad.graph.target import Target
from lazygrad.runtime.compiler import Compiler
from lazygrad.runtime.launch import Launch, Source, Tiles
from lazygrad.runtime.memory import Buffer, Pool, format_bytes

if TYPE_CHECKING:
    from lazygrad.runtime.offload import Offloader

MAX_DOWNLOAD_BYTES, DOWNLOAD_SLOTS = 2048, 32


class UnavailableError(RuntimeError):
    """A backend cannot start here. `reason` is a clause, such as "no NVIDIA driver was found".

    `gpu_found` says that the machine has a GPU all the same, which its user will expect a program to run on.
    """

    def __init__(self, reason: str, remedy: str = "", *, gpu_found: bool = False) -> None:
        super().__init__(reason, remedy)
        self.reason = reason
        self.remedy = remedy
        self.gpu_found = gpu_found


class Span(NamedTuple):
    """When a launch ran, by `time.perf_counter`."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


Timing = Callable[[], list[Span]]  # waits for some launches, and gives a span for each


class Mark:
    """A point in a device's work. This kind is for a device that has reached it already."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def is_reached(self) -> bool:
        return True

    def wait(self) -> None:
        """Block until the device has reached it."""

    def seconds_until(self, later: Mark) -> float:
        return later._time - self._time


class Download:
    """Bytes on their way to the host. `finish` waits for them. Threads must take turns."""

    def __init__(self, finish: Callable[[], np.ndarray]) -> None:
        self._finish: Callable[[], np.ndarray] | None = finish
        self._bytes: np.ndarray | None = None

    def wait(self) -> np.ndarray:
        if (finish := self._finish) is not None:
            data = finish()
            if self._finish is not None:  # or a signal handler has waited meanwhile, and may have reused the slot
                self._bytes, self._finish = data, None  # which frees the driver's objects
        assert self._bytes is not None
        return self._bytes


class Executable(ABC):
    """A list of launches, ready to run many times on different buffers and numbers."""

    @abstractmethod
    def run(self, buffers: Sequence[Buffer], words: bytes) -> None:
        """Run the launches in order. It may return before they finish, and keeps no reference to a `Buffer`."""

    @abstractmethod
    def run_timed(self, buffers: Sequence[Buffer], words: bytes) -> Timing:
        """As `run`, with no two launches at once."""

    def resized(self, blocks: Sequence[int], tiles: Sequence[Tiles]) -> Executable | None:
        """The same launches with other blocks, and other tiles for each tensor map, if the two can share their work."""
        return None


class Device(ABC):
    """A device's memory, compiler and queue. Its work runs in order, so a buffer may be freed while still in use."""

    name: str  # "cpu", "opencl:0", "cuda:0"
    description: str  # the hardware's own name
    target: Target
    alignment: int | None  # of every buffer, in bytes. None if a kernel cannot be given a part of one.
    pool: Pool
    compiler: Compiler
    attributes: Mapping[str, int] = {}  # what a GPU's driver reports, for `get_device_properties`
    offloader: Offloader | None = None  # once it has run out of memory

    def describe(self) -> str:
        """One line on the hardware, for `lazygrad devices`."""
        return f"{self.description}, {self._processors()}, {format_bytes(self.pool.capacity)}"

    def _processors(self) -> str:
        return f"{'a CPU, ' * self.target.emulates_threads}{self.target.cores} compute units"

    def allocate(self, nbytes: int) -> Buffer:
        """Memory that goes back to the device's pool when the buffer is dropped. `nbytes` may be 0."""
        return self.pool.allocate(nbytes)

    def empty_pool(self) -> None:
        """Give the memory that no buffer uses back to the system."""
        self.pool.trim()

    def upload(self, array: np.ndarray) -> Buffer:
        """A new buffer with the bytes of a C-contiguous array, which the caller may change afterwards."""
        data = host_bytes(array)
        buffer = self.pool.allocate(data.nbytes)
        self.set_bytes(buffer, 0, data)
        return buffer

    def allocate_zeros(self, nbytes: int) -> Buffer:
        return self.upload(np.zeros(nbytes, np.uint8))

    def download(self, buffer: Buffer, array: np.ndarray) -> None:
        """Wait for the device, and fill a C-contiguous array from the start of the buffer."""
        if array.nbytes > buffer.nbytes:
            raise ValueError(f"An array of {array.nbytes} bytes cannot be filled from a buffer of {buffer.nbytes}.")
        if not array.flags.writeable:
            raise ValueError("A read-only array cannot be filled from a buffer.")
        self.read_bytes(buffer, 0, host_bytes(array))

    def start_download(self, buffer: Buffer, nbytes: int) -> Download:
        """A copy of up to `MAX_DOWNLOAD_BYTES` from the start of a buffer, which does not wait for later work."""
        slot, earlier = self._downloads[0]
        if earlier is not None:
            earlier.wait()
        download = Download(self.queue_download(slot, buffer, nbytes))
        self._downloads.append((slot, download))
        return download

    @cached_property
    def _downloads(self) -> deque[tuple[int, Download | None]]:
        """Each slot with its latest download, the oldest first."""
        return deque([(slot, None) for slot in range(DOWNLOAD_SLOTS)], DOWNLOAD_SLOTS)

    def queue_download(self, slot: int, buffer: Buffer, nbytes: int) -> Callable[[], np.ndarray]:
        """Start a copy, and give a function that waits for it. The slot's last copy has been waited for."""
        raise NotImplementedError(f"{self.name} does its work before a call returns")

    def get_bytes(self, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
        """Wait for the device, and give a part of a buffer: a copy from a GPU, and the memory itself on the CPU."""
        data = np.empty(nbytes, np.uint8)
        self.read_bytes(buffer, offset, data)
        return data

    @abstractmethod
    def read_bytes(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        """Wait for the device, and fill an array of bytes from a part of a buffer."""

    @abstractmethod
    def set_bytes(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        """Overwrite a part of a buffer with bytes, which the caller may change afterwards."""

    def build(self, sources: Iterable[Source]) -> list[Any]:
        """A program for each source: from memory, from the disk cache, or from the compiler."""
        return self.compiler.build(sources)

    @abstractmethod
    def prepare(self, launches: Sequence[Launch]) -> Executable: ...

    def mark(self) -> Mark:
        """A mark at the end of the work that has been asked for so far."""
        self.synchronize()
        return Mark()

    @abstractmethod
    def synchronize(self) -> None: ...


def host_bytes(array: np.ndarray) -> np.ndarray:
    """A C-contiguous array's own memory, as a flat array of bytes."""
    if not array.flags.c_contiguous:
        raise ValueError("Only a C-contiguous array can be copied to or from a device.")
    return array.reshape(-1).view(np.uint8)
