"""Memory on the host that tensors share with arrays, buffers, native code or other processes."""

from __future__ import annotations

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from multiprocessing import reduction
from typing import Any

import numpy as np

from lazygrad.cpython import ALONE, reference_count
from lazygrad.weak import Interned

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.mmap.restype = ctypes.c_ssize_t
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.memcmp.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
_libc.read.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t]

# The interpreter has one object for each single byte, so a write to it would change every `b"a"` of the process.
_COMMON_BYTES = frozenset(np.frombuffer(bytes([n]), np.uint8).ctypes.data for n in range(256))


_all_memory: Any = (ctypes.c_char * (1 << 62)).from_address(1)


def array_at(address: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An array that does not keep its memory alive. An offset into all memory is the fastest way to make one."""
    return np.ndarray(shape, dtype, _all_memory, address - 1)


class _Region:
    """Bytes at an address, for NumPy. They stay valid for as long as the owner lives."""

    def __init__(self, address: int, nbytes: int, owner: object, is_writable: bool) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (nbytes,),
            "data": (address, not is_writable),
        }


def bytes_at(address: int, nbytes: int, owner: object, is_writable: bool = True) -> np.ndarray:
    return np.asarray(_Region(address, nbytes, owner, is_writable))


def _may_write(address: int) -> bool:
    """Whether that byte can be written. The system copies it onto itself, and fails where a program would crash."""
    if address in _COMMON_BYTES:
        return False
    source, sink = os.pipe()
    try:
        os.write(sink, ctypes.string_at(address, 1))
        return _libc.read(source, address, 1) == 1
    finally:
        os.close(source)
        os.close(sink)


def same_bytes(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two arrays of one shape and dtype have the same bits."""
    if a.nbytes <= 4096:
        return a.tobytes() == b.tobytes()
    if a.flags.c_contiguous and b.flags.c_contiguous:
        return not _libc.memcmp(a.ctypes.data, b.ctypes.data, a.nbytes)
    return not differing(a, b).any()


def differing(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Where the bits differ."""
    if a.dtype.kind == "c":
        return differing(a.real, b.real) | differing(a.imag, b.imag)
    bits = f"u{a.itemsize}"
    return a.view(bits) != b.view(bits)


class HostMemory:
    """A stretch of bytes. Reference counts tell whether anything else can still reach them."""

    def __init__(self, data: np.ndarray, has_own_view: bool = False) -> None:
        self.bytes = data
        self.has_own_view = has_own_view  # of a buffer: nobody else has a slice of the `memoryview` behind the array
        self.has_given_address = False

    @staticmethod
    def allocate(nbytes: int) -> HostMemory:
        return HostMemory(np.empty(nbytes, np.uint8))

    @staticmethod
    def spanned_by(array: np.ndarray, reach: int) -> HostMemory:
        """The memory from an array's first element to its last, `reach` elements in all. No stride is negative."""
        array = np.asarray(array)
        in_order = array if array.flags.c_contiguous else array.transpose(np.argsort(array.strides)[::-1])
        if in_order.flags.c_contiguous:
            return HostMemory(in_order.reshape(-1).view(np.uint8))
        return HostMemory(bytes_at(array.ctypes.data, reach * array.itemsize, array, array.flags.writeable))

    def window(self, shape: Sequence[int], dtype: np.dtype, strides: Sequence[int], offset: int = 0) -> np.ndarray:
        """An array over a part. Strides and the offset count elements."""
        size = dtype.itemsize
        if 0 in shape:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, self.bytes, offset * size, [step * size for step in strides])

    def make_writable(self) -> bool:
        """Look past the read-only flag of an array or a buffer, as PyTorch does. False if the memory is protected."""
        data = self.bytes
        if not data.flags.writeable:
            if not _may_write(data.ctypes.data):
                return False
            self.bytes = bytes_at(data.ctypes.data, data.nbytes, data)
        return True

    def is_exclusive(self) -> bool:
        return set(map(reference_count, self._owners())) == {ALONE + 1}  # the list, and the owner before it

    def _owners(self) -> list[Any]:
        """Each object on the way to the memory's owner. It is empty if other users cannot be counted."""
        owners = []
        link: Any = self.bytes
        while link is not None:
            owners.append(link)
            if isinstance(link, np.ndarray) and (link.base is not None or link.flags.owndata):
                link = link.base
            elif type(link) is memoryview and (self.has_own_view or type(link.obj) is bytes):
                link = link.obj
            elif type(link) is _Region:
                link = link.owner
            elif type(link) in (bytes, bytearray):
                link = None
            else:
                return []
        return owners


class Segment(HostMemory):
    """Memory that several processes map. It is a file with no name, so it ends with the last process that has it."""

    _mapped: Interned[Segment] = Interned()

    def __init__(self, descriptor: int, nbytes: int) -> None:
        # Python's `mmap` would keep a second descriptor, and a model has hundreds of tensors.
        address = _libc.mmap(None, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            os.close(descriptor)
            raise OSError(ctypes.get_errno(), f"{nbytes} bytes of shared memory could not be mapped")
        owner = _Mapping()
        weakref.finalize(owner, _unmap, address, nbytes, descriptor).atexit = False
        super().__init__(bytes_at(address, nbytes, owner))
        self.descriptor = descriptor
        self.storage: weakref.ref[Any] | None = None  # over it in this process
        self._mapped.setdefault(_identity(descriptor), self)

    @staticmethod
    def allocate(nbytes: int) -> Segment:
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("lazygrad")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, nbytes)
        return Segment(descriptor, nbytes)


class _Mapping:
    """Lives for as long as an array shows a segment."""


def _unmap(address: int, nbytes: int, descriptor: int) -> None:
    _libc.munmap(address, nbytes)
    os.close(descriptor)


def _identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def _received(handle: Any, nbytes: int) -> Segment | None:
    """The segment that another process has sent. It is None if that has exited, since it hands the descriptor over."""
    try:
        descriptor = handle.detach()
    except (FileNotFoundError, ConnectionError, EOFError):
        return None
    if (known := Segment._mapped.get(_identity(descriptor))) is None:
        return Segment(descriptor, nbytes)
    os.close(descriptor)
    return known


reduction.register(Segment, lambda segment: (_received, (reduction.DupFd(segment.descriptor), segment.bytes.nbytes)))
