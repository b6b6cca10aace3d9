"""Tensors to and from other libraries by DLPack. Both ways copy, since plans overwrite buffers and reuse them."""

# mypy: disable-error-code="misc"
from __future__ import annotations

import ctypes
import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from lazygrad.engine import pressure, recorder
from lazygrad.engine.signature import Spec
from lazygrad.graph import build
from lazygrad.graph.dtypes import int64
from lazygrad.graph.value import Value
from lazygrad.runtime import dlpack
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.dlpack import DLDeviceType, Memory
from lazygrad.tensors.base import TensorBase, wrap
from lazygrad.tensors.composite import ChangingInt, composite
from lazygrad.tensors.conversion import move
from lazygrad.tensors.device import DeviceLike, device_name
from lazygrad.tensors.faults import checked, read
from lazygrad.tensors.ops.arguments import check_tensors
from lazygrad.tensors.strides import row_major

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor

_HOST = DLDeviceType.kDLCPU, 0
_ALWAYS_COPIES = "lazygrad shares no memory with other libraries, so it cannot honour copy=False"


class Exchanging(TensorBase):
    def __dlpack_device__(self) -> tuple[DLDeviceType, int]:
        """An OpenCL tensor leaves as a copy on the host, since no consumer shares its context."""
        kind, _, index = self._spec.device.partition(":")
        return (DLDeviceType.kDLCUDA, int(index)) if kind == "cuda" else _HOST

    def __dlpack__(
        self: Tensor,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule of a copy, which is complete on return and so is ready for any stream."""
        _check_detached(self)
        if copy is not None and not copy:
            raise BufferError(f"__dlpack__: {_ALWAYS_COPIES}")
        if stream is not None and type(stream) is not int:
            raise TypeError(f"__dlpack__: stream must be an int or None, not {type(stream).__name__}")
        device = self._spec.device if dl_device is None else _name_of(dl_device)
        return _export(self, device, versioned=max_version is not None and max_version[0] >= 1)


def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule with a copy of the tensor's values."""
    check_tensors("to_dlpack", tensor)
    return _export(tensor, tensor._spec.device, versioned=False)


def from_dlpack(ext_tensor: Any, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A copy of another library's array, or of what a DLPack capsule holds. By default it stays on its device."""
    if copy is not None and not copy:
        raise BufferError(f"from_dlpack: {_ALWAYS_COPIES}")
    wanted = None if device is None else device_name(device)
    if isinstance(ext_tensor, TensorBase):
        _check_detached(ext_tensor)
        result = wrap(ext_tensor._value())  # values never change, so this is a copy
    else:
        is_bare = not hasattr(ext_tensor, "__dlpack__")
        with dlpack.consuming(ext_tensor if is_bare else _ask(ext_tensor)) as memory:
            source = _name_of(memory.device)
            result = _from_host(memory, wanted or "cpu") if source == "cpu" else _from_gpu(memory, source, is_bare)
    return result if wanted is None else move(result, wanted)


def _check_detached(x: TensorBase) -> None:
    if x._edge() is not None:
        raise BufferError("DLPack cannot carry a tensor that requires grad: use tensor.detach()")


def _name_of(device: tuple[int, int]) -> str:
    kind, index = device
    if kind in (DLDeviceType.kDLCPU, DLDeviceType.kDLCUDAHost):
        return "cpu"
    if kind in (DLDeviceType.kDLCUDA, DLDeviceType.kDLCUDAManaged):
        return open_device(f"cuda:{index}").name
    raise BufferError(f"lazygrad exchanges the memory of the CPU and of CUDA, not of DLPack's device type {int(kind)}")


def _export(x: Tensor, device: str, versioned: bool) -> Any:
    owner: Any
    if device.startswith("cuda"):
        x = move(x, device)
        owner, place = _lend(x), x.__dlpack_device__()
        address = owner.address
    else:
        owner, place = read(x), _HOST
        address = owner.ctypes.data
    return dlpack.pack(Memory(address, place, x.dtype, x.shape, row_major(x.shape)), owner, versioned)


def _lend(x: Tensor) -> Any:
    from lazygrad.runtime.cuda import exchange

    value = checked(x)
    recorder.flush([value])
    device: Any = open_device(value.spec.device)
    assert value.buffer is not None
    device.release_dropped()  # such as the last step's loans
    with recorder.lock:  # or another thread could offload it meanwhile
        return exchange.lend(device, value.buffer, pressure.allocate_for_good(device, value.spec.nbytes))


def _ask(producer: Any) -> Any:
    """The producer's capsule. On a GPU it makes the device's stream wait for the work that fills the array."""
    name = _name_of(producer.__dlpack_device__())
    device: Any = open_device(name)
    stream = {} if name == "cpu" else {"stream": device.driver.stream_handle()}
    try:
        return producer.__dlpack__(**stream, max_version=dlpack.VERSION)
    except TypeError:  # it is older than versioned capsules
        return producer.__dlpack__(**stream)


def _span(memory: Memory) -> tuple[tuple[int, ...], int, int]:
    """The strides, how many elements lie before the first, and how many from the lowest address to the highest."""
    strides = memory.strides or row_major(memory.shape)
    if 0 in memory.shape:
        return row_major(memory.shape), 0, 0
    reaches = [(extent - 1) * stride for extent, stride in zip(memory.shape, strides, strict=True)]
    return strides, -sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches)) + 1


def _from_host(memory: Memory, device: str) -> Tensor:
    (strides, before, count), size = _span(memory), memory.dtype.itemsize
    raw = (ctypes.c_char * (count * size)).from_address(memory.address - before * size) if count else b""
    array = np.ndarray(memory.shape, memory.dtype.numpy, raw, before * size, [size * step for step in strides])
    return wrap(recorder.upload(array, memory.dtype, device))


def _from_gpu(memory: Memory, name: str, is_bare: bool) -> Tensor:
    """A kernel cannot read the producer's memory, which may be unaligned. So all of the span is copied first."""
    from lazygrad.runtime.cuda import exchange

    if is_bare:  # a capsule does not say which stream fills it
        exchange.wait_for_all_streams(open_device(name))  # type: ignore[arg-type]
    (strides, before, count), size = _span(memory), memory.dtype.itemsize
    axes = zip(memory.shape, strides, row_major(memory.shape), strict=True)
    is_dense = all(extent == 1 or stride == dense for extent, stride, dense in axes)
    fetch: Any = functools.partial(exchange.fetch, address=memory.address - before * size, nbytes=count * size)
    span = wrap(recorder.stored(Spec.of(memory.shape if is_dense else (count,), memory.dtype, name), fetch))
    return span if is_dense else _strided(span, *map(ChangingInt, (before, *strides)), shape=memory.shape).realize()


@composite
def _strided(span: Value, first: Value, *strides: Value, shape: tuple[int, ...]) -> Value:
    places = build.full(shape, first, int64)
    for axis, stride in enumerate(strides):
        places = places + build.positions(shape, axis) * stride
    return build.gather(span, [places])
