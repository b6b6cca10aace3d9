"""OpenCL devices: finding them, and the memory and in-order queue of each."""

from __future__ import annotations

import atexit
import functools
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator

from lazygrad.graph.target import Target
from lazygrad.runtime.device import Device, Executable, UnavailableError
from lazygrad.runtime.launch import Launch, Source
from lazygrad.runtime.memory import Buffer, OutOfMemoryError, Pool, format_bytes
from lazygrad.runtime.opencl.compiler import OpenCLCompiler
from lazygrad.runtime.opencl.executable import OpenCLExecutable, guard, queue_lock
from lazygrad.runtime.process import keep_forever

STAGING_BYTES = 128 << 20  # the most host memory that unfinished uploads may hold
MIN_THREADS = 64  # in a work-group, which the smallest tile of a product needs. OpenCL promises only 1.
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
        self._uploads: deque[tuple[Any, int]] = deque()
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

    def set_bytes(self, buffer: Buffer, offset: int, data: np.ndarray) -> None:
        guard.check()
        with queue_lock:
            if data.nbytes > STAGING_BYTES:
                cl.enqueue_copy(self._queue, buffer.handle, data, dst_offset=offset)
            elif data.nbytes:
                self._upload_without_waiting(buffer.handle, offset, data)

    def build(self, sources: Sequence[Source]) -> list[Any]:
        guard.check()
        return super().build(sources)

    def prepare(self, launches: Sequence[Launch]) -> Executable:
        guard.check()
        return OpenCLExecutable(self._queue, self._timed_queue, launches)

    def synchronize(self) -> None:
        guard.check()
        with queue_lock:
            self._queue.finish()
            self._retire_uploads(STAGING_BYTES)

    def _upload_without_waiting(self, memory: Any, offset: int, data: np.ndarray) -> None:
        self._retire_uploads(STAGING_BYTES - data.nbytes)
        # The event owns the copy, and dropping it would wait for the transfer.
        event = cl.enqueue_copy(self._queue, memory, data.copy(), dst_offset=offset, is_blocking=False)
        self._uploads.append((event, data.nbytes))
        self._staged_bytes += data.nbytes

    def _retire_uploads(self, keep: int) -> None:
        """Drop the copies of finished uploads, and wait for others until at most `keep` bytes are staged."""
        while self._uploads:
            event, nbytes = self._uploads[0]
            if self._staged_bytes <= keep and event.command_execution_status > cl.command_execution_status.COMPLETE:
                break
            self._uploads.popleft()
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
    if not _list_devices():
        raise UnavailableError(
            "no OpenCL device was found that has OpenCL C 1.2 and 64-bit integers",
            "Install a GPU's OpenCL driver, or for the CPU: pip install 'pyopencl[pocl]'.",
        )
    return len(_list_devices())


def has_gpu() -> bool:
    return any(map(_is_gpu, _list_devices()))


def open_device(index: int) -> Device:
    guard.check()
    try:
        return OpenCLDevice(f"opencl:{index}", _list_devices()[index])
    except cl.Error as error:
        raise UnavailableError(f"its driver could not open it ({error})") from error


@functools.cache
def _list_devices() -> list[Any]:
    """GPUs come first. A driver that is registered twice lists its devices twice, and they count once."""
    guard.started = True
    devices: dict[tuple[str, str, int, str], Any] = {}
    for platform in _or_none(cl.get_platforms):
        for place, device in enumerate(_or_none(platform.get_devices)):
            if _is_usable(device):
                devices.setdefault((platform.name, platform.version, place, device.name), device)
    guard.started = bool(devices)
    return sorted(devices.values(), key=lambda device: not _is_gpu(device))


def _or_none(query: Any) -> list[Any]:
    """OpenCL reports an empty list of platforms or devices as an error."""
    try:
        return query()
    except cl.Error:
        return []


def _is_usable(device: Any) -> bool:
    """A GPU that could run no kernel must not become the default device."""
    if not (device.available and device.compiler_available and device.endian_little):
        return False
    has_int64 = "FULL" in device.profile or "cles_khr_int64" in device.extensions.split()
    is_old = device.version.startswith(("OpenCL 1.0", "OpenCL 1.1"))
    return has_int64 and not is_old and _max_threads(device) >= MIN_THREADS


def _max_threads(device: Any) -> int:
    return min(device.max_work_group_size, device.max_work_item_sizes[0])


def _is_gpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU)


def _nvidia_capability(device: Any) -> int:
    """0 for any other device, and for one too old for the PTX that kernels use."""
    if "cl_nv_device_attribute_query" not in device.extensions.split():
        return 0
    capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
    return capability if capability >= 75 else 0


def _describe(device: Any) -> Target:
    extensions, capability = device.extensions.split(), _nvidia_capability(device)
    has_subgroups = {"cl_intel_subgroups", "cl_intel_required_subgroup_size"} <= set(extensions)
    return Target(
        "opencl",
        cores=device.max_compute_units,
        float64="cl_khr_fp64" in extensions,
        max_arguments=min(Target.max_arguments, device.max_parameter_size // 8),
        max_threads=_max_threads(device),
        shared_bytes=device.local_mem_size,
        warp=32 if capability else 16 if has_subgroups and device.platform.vendor.startswith("Intel") else 0,
        capability=capability,
        atomics64="cl_khr_int64_base_atomics" in extensions,
        emulates_threads=bool(device.type & cl.device_type.CPU) and not _is_gpu(device),
    )
