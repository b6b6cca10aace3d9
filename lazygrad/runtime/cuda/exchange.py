"""Copies between a GPU's buffers and other libraries' memory on it. It calls the driver directly, for both bindings.

Each copy waits for all streams, and has finished when its function returns, so the other library may use any stream.
"""

from __future__ import annotations

import functools
from ctypes import c_size_t, c_uint64, c_void_p
from operator import attrgetter

from lazygrad.runtime.cuda import libcuda
from lazygrad.runtime.cuda.device import CudaDevice
from lazygrad.runtime.memory import Buffer


class Loan:
    """Keeps a buffer out of the pool for another library, and then until that library's queued work has run."""

    def __init__(self, device: CudaDevice, buffer: Buffer) -> None:
        self.address: int = buffer.handle
        self._release = functools.partial(device.driver.dropped.append, functools.partial(_outlast_all_streams, buffer))

    __del__ = property(attrgetter("_release"))  # native, as a buffer's is


def _outlast_all_streams(buffer: Buffer) -> None:
    """Wait for every stream. The argument keeps the buffer out of the pool until then."""
    libcuda.call("cuCtxSynchronize")


def wait_for_all_streams(device: CudaDevice) -> None:
    with device.driver:
        libcuda.call("cuCtxSynchronize")


def send(device: CudaDevice, source: Buffer, address: int, nbytes: int) -> None:
    """Overwrite another library's memory from the start of `source`, which may be offloaded."""
    wait_for_all_streams(device)
    if source.saved is not None:
        source = device.upload(source.saved[:nbytes])
    _copy(device, address, source.handle, nbytes)


def fetch(device: CudaDevice, address: int, nbytes: int) -> Buffer:
    wait_for_all_streams(device)
    buffer = device.allocate(nbytes)
    _copy(device, buffer.handle, address, nbytes)
    return buffer


def _copy(device: CudaDevice, destination: int, source: int, nbytes: int) -> None:
    if nbytes:
        with device.driver:
            stream = c_void_p(device.driver.stream_handle())
            libcuda.call("cuMemcpyDtoDAsync_v2", c_uint64(destination), c_uint64(source), c_size_t(nbytes), stream)
            device.driver.synchronize()
