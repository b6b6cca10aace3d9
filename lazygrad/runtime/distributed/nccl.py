"""Collectives on NCCL. They run on a stream of their own, beside the kernels."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from lazygrad.graph import dtypes
from lazygrad.graph.collective import Collective
from lazygrad.runtime.cuda.side_stream import SideStream
from lazygrad.runtime.device import Device
from lazygrad.runtime.distributed.errors import DistError
from lazygrad.runtime.distributed.mpi import combination
from lazygrad.runtime.distributed.watchdog import Watchdog
from lazygrad.runtime.distributed.world import World

LIBRARY = "libnccl.so.2"

# Values of the enumerations in nccl.h.
_BYTE, _IN_PROGRESS = 1, 7
_TYPES = {
    dtypes.int8: 0,
    dtypes.uint8: 1,
    dtypes.bool: 1,
    dtypes.int32: 2,
    dtypes.int64: 4,
    dtypes.float16: 6,
    dtypes.float32: 7,
    dtypes.float64: 8,
    dtypes.bfloat16: 9,
}
_COMBINATIONS = {"SUM": 0, "AVG": 0, "PRODUCT": 1, "MAX": 2, "MIN": 3}


class _UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_ubyte * 128)]


_MESSAGE = [c_void_p, c_void_p, c_size_t, c_int]  # what is sent, where the result goes, a count and a type
_QUEUE = [c_void_p, c_void_p]  # a communicator and a stream
_ARGUMENTS: dict[str, list[Any]] = {
    "ncclGetUniqueId": [POINTER(_UniqueId)],
    "ncclCommInitRank": [POINTER(c_void_p), c_int, _UniqueId, c_int],
    "ncclCommDestroy": [c_void_p],
    "ncclCommGetAsyncError": [c_void_p, POINTER(c_int)],
    "ncclAllReduce": [*_MESSAGE, c_int, *_QUEUE],
    "ncclReduce": [*_MESSAGE, c_int, c_int, *_QUEUE],
    "ncclReduceScatter": [*_MESSAGE, c_int, *_QUEUE],
    "ncclAllGather": [*_MESSAGE, *_QUEUE],
    "ncclBroadcast": [*_MESSAGE, c_int, *_QUEUE],
    "ncclGetErrorString": [c_int],
    "ncclGetLastError": [c_void_p],
}


def supports(what: Collective) -> bool:
    """NCCL has no int16 and no bitwise reductions, so those go through MPI."""
    return what.combine is None or (what.dtype in _TYPES and what.combine in _COMBINATIONS)


@functools.cache
def library() -> ctypes.CDLL:
    """The NCCL library: that of NVIDIA's wheel, or else the system's."""
    wheels = [Path(folder, "nvidia", "nccl", "lib", LIBRARY) for folder in sys.path]
    problem = None
    for path in [*(str(path.absolute()) for path in wheels if path.is_file()), LIBRARY]:
        try:
            loaded = ctypes.CDLL(path)
            for name, arguments in _ARGUMENTS.items():
                getattr(loaded, name).argtypes = arguments
        except (OSError, AttributeError) as error:
            problem = problem or error
            continue
        loaded.ncclGetErrorString.restype = loaded.ncclGetLastError.restype = c_char_p
        return loaded
    raise RuntimeError(
        f"the nccl backend needs NCCL 2.13 or later ({problem}). Install it with: pip install nvidia-nccl-cu13 "
        '(nvidia-nccl-cu12 for CUDA 12), or use the backend "mpi".'
    )


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(library(), function)(*arguments):
        raise _failure(function, status)


def _failure(what: str, status: int) -> DistError:
    texts = (library().ncclGetErrorString(status), library().ncclGetLastError(None))
    return DistError(f"{what} failed: {'. '.join(x.decode(errors='replace') for x in texts if x)}")


class Communicator:
    """An NCCL communicator. All ranks make theirs together, each on the GPU whose context is current."""

    def __init__(self, world: World, device: Device) -> None:
        self.device, self._driver = device, device.driver  # type: ignore[attr-defined]
        self._comm, comm, name = c_void_p(), c_void_p(), _UniqueId()  # the watchdog must not see one that is half made
        device.empty_pool()  # NCCL allocates its own buffers
        with self._driver:
            if world.rank == 0:
                _call("ncclGetUniqueId", byref(name))
            world.wait(world.comm.Ibcast(memoryview(name).cast("B"), 0))
            self._stream = SideStream(self._driver.stream_handle())
            self._watchdog = Watchdog(world, self._stream, self._check)
            with self._watchdog.watching("connecting the ranks"):
                _call("ncclCommInitRank", byref(comm), world.size, name, world.rank)
            self._comm = comm

    def _check(self) -> None:
        """Raise an error that NCCL's own threads have met, such as a lost connection."""
        status = c_int()
        if self._comm:
            _call("ncclCommGetAsyncError", self._comm, byref(status))
        if status.value not in (0, _IN_PROGRESS):
            raise _failure("a collective on NCCL", status.value)

    def start(self, what: Collective, sent: int, received: int, nbytes: int) -> None:
        """Queue a collective on two addresses, after the kernels so far. `nbytes` is the size of what is sent."""
        queue = self._comm, self._stream.handle
        with self._driver, self._watchdog.watching(what.kind):
            self._stream.follow()
            if what.kind == "all_gather":
                return _call("ncclAllGather", sent, received, nbytes, _BYTE, *queue)
            if what.kind == "broadcast":
                return _call("ncclBroadcast", sent, received, nbytes, _BYTE, what.root, *queue)
            count, how = nbytes // what.dtype.itemsize, (_TYPES[what.dtype], _COMBINATIONS[combination(what) or ""])
            if what.kind == "all_reduce":
                _call("ncclAllReduce", sent, received, count, *how, *queue)
            elif what.kind == "reduce":
                _call("ncclReduce", sent, received, count, *how, what.root, *queue)
            else:
                _call("ncclReduceScatter", sent, received, count // what.ranks, *how, *queue)

    def join(self) -> None:
        """Make later kernels wait for the collectives so far."""
        with self._driver:
            self._stream.join()

    def close(self) -> None:
        with self._driver:
            self._driver.synchronize()
            self._watchdog.stop()
            _call("ncclCommDestroy", self._comm)
