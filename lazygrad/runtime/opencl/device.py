"""OpenCL devices: the memory and in-order queue of each."""

from __future__ import annotations

import atexit
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator

from lazygrad.graph.target import Target, with_capability
from lazygrad.runtime.device import Device, Executable, UnavailableError
from lazygrad.runtime.launch import Launch, Source
from lazygrad.runtime.memory import Buffer, OutOfMemoryError, Pool, format_bytes
from lazygrad.runtime.opencl.compiler import OpenCLCompiler, rounds_division
from lazygrad.runtime.opencl.discovery import is_gpu, max_threads, survey
from lazygrad.runtime.opencl.executable import OpenCLExecutable, guard, queue_lock
from lazygrad.runtime.process import keep_forever

STAGING_BYTES = 128 << 20  # the most host memory that unfinished uploads may hold
_NO_ROOM = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


class OpenCLDevice(Device):
    alignment = None  # NVIDIA's driver crashes when sub-buffers are released

    def __init__(self, name: str, device: Any) -> None:
        self.name = name
        self.description = device.name.strip()
        self.target = _describe(device)
        context = cl.Context([device])
        self._queue = cl.CommandQueue(context)
        self._timed_queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        # A plain allocation is lazy, and would fail later, in some launch.
        self._allocator = ImmediateAllocator(self._queue)
        self._copies: deque[tuple[Any, int]] = deque()  # each event, and the bytes that it has staged
        self._staged_bytes = 0
        capacity = device.global_mem_size
        self.pool = Pool(name, self._reserve, self._free, capacity, idle_limit=capacity // 4)
        self.pool.largest_block = device.max_mem_alloc_size
        self.compiler = OpenCLCompiler(context, device)
        keep_forever(self)  # freeing a queue waits for the driver's threads, which a forked child lacks
        atexit.register(self._finish_at_exit)

    def read_bytes(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        guard.check()
        with queue_lock:
            if data.nbytes:
                cl.enqueue_copy(self._queue, data, buffer.handle, src_offset=offset)
            self.synchronize()

    def queue_download(self, slot: int, buffer: Buffer, nbytes: int) -> Callable[[], np.ndarray]:
        guard.check()
        with queue_lock:
            self._retire_copies(STAGING_BYTES)
            data = np.empty(nbytes, np.uint8)
            event = cl.enqueue_copy(self._queue, data, buffer.handle, is_blocking=False)
            self._copies.append((event, 0))

        def finish() -> np.ndarray:
            guard.check()
            with queue_lock:
                event.wait()
            return data

        return finish

    def set_bytes(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        guard.check()
        with queue_lock:
            if data.nbytes > STAGING_BYTES:
                cl.enqueue_copy(self._queue, buffer.handle, data, dst_offset=offset)
            elif data.nbytes:
                self._upload_without_waiting(buffer.handle, offset, data)

    def build(self, sources: Iterable[Source]) -> list[Any]:
        guard.check()
        return super().build(sources)

    def prepare(self, launches: Sequence[Launch]) -> Executable:
        guard.check()
        return OpenCLExecutable(self._queue, self._timed_queue, launches)

    def synchronize(self) -> None:
        guard.check()
        with queue_lock:
            self._queue.finish()
            self._retire_copies(STAGING_BYTES)

    def _upload_without_waiting(self, memory: Any, offset: int, data: np.ndarray) -> None:
        self._retire_copies(STAGING_BYTES - data.nbytes)
        # The event owns the copy, and dropping it would wait for the transfer.
        event = cl.enqueue_copy(self._queue, memory, data.copy(), dst_offset=offset, is_blocking=False)
        self._copies.append((event, data.nbytes))
        self._staged_bytes += data.nbytes

    def _retire_copies(self, keep: int) -> None:
        """Drop the copies that have finished, and wait for others until at most `keep` bytes are staged."""
        while self._copies:
            event, nbytes = self._copies.popleft()  # first, since a signal handler may retire copies meanwhile
            if self._staged_bytes <= keep and event.command_execution_status > cl.command_execution_status.COMPLETE:
                self._copies.appendleft((event, nbytes))
                break
            self._staged_bytes -= nbytes
            event.wait()

    def _reserve(self, size: int) -> Any:
        guard.check()
        if size > self.pool.largest_block:
            raise OutOfMemoryError(
                f"{self.name} cannot allocate {format_bytes(size)}: "
                f"its driver allows {format_bytes(self.pool.largest_block)} in one buffer."
            )
        try:
            with queue_lock:
                return self._allocator(size)
        except cl.Error as error:
            if error.code not in _NO_ROOM:
                raise
            return None

    def _free(self, block: Any) -> None:
        self.synchronize()  # the memory is not free while a queued launch still uses it
        block.release()

    def _finish_at_exit(self) -> None:
        # A driver that is still compiling or running a kernel can crash while the process is torn down.
        if not guard.forked:
            self.synchronize()


def device_count() -> int:
    if not _usable():
        remedy = "Install a GPU's OpenCL driver, or for the CPU: pip install 'pyopencl[pocl]'."
        raise next(iter(problems()), UnavailableError("no OpenCL device was found", remedy))
    return len(_usable())


def problems() -> list[UnavailableError]:
    """Why each device that was found, and left out, cannot be used."""
    return survey(gpus=True).problems + survey(gpus=False).problems


def gpu_count() -> int:
    """As `device_count`, of the GPUs alone."""
    usable, problems = survey(gpus=True)
    if not usable:
        raise next(iter(problems), UnavailableError("no OpenCL GPU was found"))
    return len(usable)


def open_device(index: int) -> Device:
    guard.check()
    try:
        return OpenCLDevice(f"opencl:{index}", _usable()[index])
    except cl.Error as error:
        raise UnavailableError(f"its driver could not open it ({error})") from error


def _usable() -> list[Any]:
    return survey(gpus=True).usable + survey(gpus=False).usable


def _nvidia_capability(device: Any) -> int:
    """An NVIDIA card's compute capability. It is 0 for other devices, and for a card too old for the kernels' PTX."""
    if "cl_nv_device_attribute_query" not in device.extensions.split():
        return 0
    capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
    return capability if capability >= 75 else 0


def _describe(device: Any) -> Target:
    extensions, capability = device.extensions.split(), _nvidia_capability(device)
    has_subgroups = {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= set(extensions)
    target = Target(
        "opencl",
        cores=device.max_compute_units,
        float64="cl_khr_fp64" in extensions,
        max_arguments=min(Target.max_arguments, device.max_parameter_size // 8),
        max_threads=max_threads(device),
        shared_bytes=device.local_mem_size,
        warp=16 if has_subgroups and device.platform.vendor.startswith("Intel") else 0,
        atomics64="cl_khr_int64_base_atomics" in extensions,
        emulates_threads=bool(device.type & cl.device_type.CPU) and not is_gpu(device),
        rounds_division=rounds_division(device),
    )
    return with_capability(target, capability)
