"""The interface that each backend's runtime implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazygrad.graph.target import Target
from lazygrad.runtime.launch import Launch, Source
from lazygrad.runtime.memory import Buffer


class Executable(ABC):
    """A list of launches, ready to run many times on different buffers and numbers."""

    @abstractmethod
    def run(self, buffers: Sequence[Buffer], words: bytes) -> None:
        """Run the launches in order. It may return before they finish, and keeps no reference to a `Buffer`."""


class Device(ABC):
    """All work on a device runs in the order that it was asked for, so a buffer can be freed while still in use."""

    name: str  # "cpu", "opencl:0", "cuda:0"
    description: str  # the hardware's own name
    target: Target
    alignment: int  # of every buffer, in bytes

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Memory that goes back to the device's pool when the buffer is dropped. `nbytes` may be 0."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> Buffer:
        """A new buffer with the bytes of a C-contiguous array, which the caller may change afterwards."""

    @abstractmethod
    def download(self, buffer: Buffer, array: np.ndarray) -> None:
        """Wait for the device, and fill a C-contiguous array from the start of the buffer."""

    @abstractmethod
    def build(self, sources: Sequence[Source]) -> list[Any]:
        """A program for each source: from memory, from the disk cache, or from the compiler."""

    @abstractmethod
    def prepare(self, launches: Sequence[Launch]) -> Executable: ...

    @abstractmethod
    def time(self, executable: Executable, buffers: Sequence[Buffer], words: bytes) -> float:
        """Run once, wait, and return the seconds that the device took."""

    @abstractmethod
    def synchronize(self) -> None: ...
