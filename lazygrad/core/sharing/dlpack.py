"""Tensors to and from other libraries by DLPack. Both ways share memory, unless a copy is asked for."""

# mypy: disable-error-code="misc"
from __future__ import annotations

from typing import Any

from lazygrad.core.aliasing.views import alias
from lazygrad.core.aliasing.writes import lock
from lazygrad.core.arguments import check_tensors
from lazygrad.core.base import Tensor, TensorBase, mode, wrap
from lazygrad.core.conversion import convert
from lazygrad.core.device import DeviceLike, device_name
from lazygrad.core.layout.geometry import Geometry, row_major
from lazygrad.core.layout.strides import laid_out, root_storage, storage_offset, strides
from lazygrad.core.sharing.host import HostSharing, array_of
from lazygrad.core.tracer import is_tracing
from lazygrad.engine import recorder
from lazygrad.engine.record.spec import Spec
from lazygrad.runtime import dlpack
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.dlpack import DLDeviceType, Memory
from lazygrad.runtime.host_memory import HostMemory, bytes_at
from lazygrad.settings import settings

_HOST = DLDeviceType.kDLCPU, 0


class Exchanging(TensorBase):
    def __dlpack_device__(self) -> tuple[DLDeviceType, int]:
        """The device of the exported memory. It is the host for OpenCL, and for a tensor that shares memory there."""
        storage, (kind, _, index) = root_storage(self), self._spec.device.partition(":")
        is_on_host = (
            storage.shared is not None and storage.shared.is_on_host and not storage.shared.is_exclusive(storage)
        )
        return (
            (DLDeviceType.kDLCUDA, int(index))
            if kind == "cuda" and not (is_on_host and not settings.as_torch)
            else _HOST
        )

    def __dlpack__(
        self: Tensor,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A capsule of the tensor's memory, which is complete on return and so is ready for any stream."""
        _check_detached(self)
        if stream is not None and type(stream) is not int:
            raise TypeError(f"__dlpack__: stream must be an int or None, not {type(stream).__name__}")
        own = _name_of(Exchanging.__dlpack_device__(self))
        wanted = own if dl_device is None else _name_of(dl_device)
        if wanted != own and copy is not None and not copy:
            raise BufferError(f"__dlpack__: memory of {own} cannot go to {wanted} with copy=False")
        is_copy = bool(copy) or wanted != own
        source = convert(self, wanted, None, copy=True) if is_copy else self
        return _export(source, max_version is not None and max_version[0] >= 1, is_copy)


def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule of the tensor's memory."""
    check_tensors("to_dlpack", tensor)
    return _export(tensor, versioned=False, is_copy=False)


def from_dlpack(ext_tensor: Any, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor over another library's array, or over what a DLPack capsule holds. By default it stays on its device."""
    if isinstance(ext_tensor, TensorBase) and not _starts_anew(ext_tensor):
        _check_detached(ext_tensor)
        result, is_shared = alias(ext_tensor), True
    else:
        result = _import(dlpack.Borrowed(_ask(ext_tensor) if hasattr(ext_tensor, "__dlpack__") else ext_tensor))
        is_shared = result._storage.shared is not None or not result.shape.numel()
    wanted = result._spec.device if device is None else device_name(device)
    if copy is not None and not copy and not (is_shared and wanted == result._spec.device):
        raise BufferError("from_dlpack: another device or a negative stride takes a copy, but copy=False")
    return convert(result, None if wanted == result._spec.device else wanted, None, copy=bool(copy))


def _starts_anew(x: TensorBase) -> bool:
    """Whether it must go through a capsule, whose storage starts at its first element. An alias costs less."""
    return x._spec.device == "cpu" and storage_offset(x) > 0 and not mode.levels and not is_tracing()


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


def _export(x: Tensor, versioned: bool, is_copy: bool) -> Any:
    place, size = Exchanging.__dlpack_device__(x), x.dtype.itemsize
    if place == _HOST:
        array = array_of(x)
        steps = tuple(step // size for step in array.strides) if array.size else strides(x)
        memory = Memory(array.ctypes.data, place, x.dtype, x.shape, steps, array.flags.writeable)
        return dlpack.pack(memory, array, versioned, is_copy)
    from lazygrad.core.sharing.gpu import lend

    with lock:  # as in `array_of`
        owner = lend(x).memory
    memory = Memory(owner.address + storage_offset(x) * size, place, x.dtype, x.shape, strides(x))
    return dlpack.pack(memory, owner, versioned, is_copy)


def _ask(producer: Any) -> Any:
    """The producer's capsule. On a GPU it makes the device's stream wait for the work that fills the array."""
    name = _name_of(producer.__dlpack_device__())
    device: Any = open_device(name)
    stream = {} if name == "cpu" else {"stream": device.driver.stream_handle()}
    try:
        return producer.__dlpack__(**stream, max_version=dlpack.VERSION)
    except TypeError:  # it is older than versioned capsules
        return producer.__dlpack__(**stream)


def _import(borrowed: dlpack.Borrowed) -> Tensor:
    """A tensor over borrowed memory. An array with negative strides, which a tensor cannot have, is copied."""
    memory, device = borrowed.memory, _name_of(borrowed.memory.device)
    borrowed.consume()
    steps = memory.strides or row_major(memory.shape)
    part = Geometry(memory.shape, tuple(map(abs, steps)))
    if 0 in memory.shape:
        return laid_out(wrap(recorder.zeros(Spec.of(memory.shape, memory.dtype, device))), part.strides)
    backward = [axis for axis, step in enumerate(steps) if step < 0 and part.shape[axis] > 1]
    borrowed.address -= sum((part.shape[axis] - 1) * part.strides[axis] for axis in backward) * memory.dtype.itemsize
    result = _over(borrowed, part, device)
    return result.flip(backward) if backward else result


def _over(borrowed: dlpack.Borrowed, part: Geometry, device: str) -> Tensor:
    dtype = borrowed.memory.dtype
    if device == "cpu":
        data = bytes_at(borrowed.address, part.reach * dtype.itemsize, borrowed, borrowed.memory.is_writable)
        return HostSharing.tensor(HostMemory(data), dtype, part, device)
    from lazygrad.core.sharing.gpu import GpuSharing

    return GpuSharing.tensor(borrowed, dtype, part, device)
