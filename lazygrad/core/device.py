"""The name of a place where tensors live, and the choice of where new ones go."""

from __future__ import annotations

import functools
import threading
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from lazygrad.graph.registry import GPU_TYPES
from lazygrad.runtime.backends import (
    backend_device_name,
    choose_gpu,
    chosen,
    default_device_name,
    device_count,
    open_device,
)
from lazygrad.settings import settings

TYPES = ("cpu", *GPU_TYPES, "meta")
# PyTorch's other types. Programs name them to compare devices, so only putting a tensor on one raises.
_ABSENT_TYPES = ("hip", "hpu", "ipu", "lazy", "maia", "mps", "mtia", "privateuseone", "ve", "vulkan", "xla", "xpu")
DeviceLike: TypeAlias = "device | str | int | None"


class _Chosen(threading.local):
    def __init__(self) -> None:
        self.devices: list[device | None] = [None]  # from `set_default_device`, then from each `with` block


_chosen = _Chosen()
_gpus_of_threads: WeakKeyDictionary[threading.Thread, str] = WeakKeyDictionary()  # each one's last `set_device`


class device:
    """A type of device and an optional index. In a `with` block it is the default for new tensors."""

    __slots__ = ("type", "index")
    type: str
    index: int | None

    def __init__(self, type: device | str | int, index: int | None = None) -> None:
        text = f"cuda:{type}" if isinstance(type, int) else type
        if not isinstance(text, str | device):
            raise TypeError(f"a device is given as a string, an index or a device, not {text.__class__.__name__}")
        text = str(text) if index is None else f"{text}:{index}"
        self.type, colon, number = text.partition(":")
        if self.type not in TYPES + _ABSENT_TYPES or (colon and not number.isdecimal()):
            raise RuntimeError(f"Invalid device {text!r}: expected one of {', '.join(TYPES)}, with an optional :index")
        self.index = int(number) if colon else None

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}{'' if self.index is None else f', index={self.index}'})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and (self.type, self.index) == (other.type, other.index)

    def __hash__(self) -> int:
        return hash((self.type, self.index))

    def __reduce__(self) -> tuple[Any, ...]:
        return device, (str(self),)

    def __enter__(self) -> device:
        _chosen.devices.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _chosen.devices.pop()


named = functools.cache(device)


@functools.cache
def _type_behind_cuda() -> str:
    return backend_device_name().partition(":")[0]


def runtime_type(kind: str) -> str:
    """The backend that a type of device stands for. Under `lazygrad run`, "cuda" is the chosen one, even "cpu"."""
    return _type_behind_cuda() if settings.as_torch and kind == "cuda" else kind


@functools.cache
def shown(name: str) -> device:
    """The device that a program sees for one of the runtime's names."""
    place = device(name)
    return device("cuda", place.index) if place.type != "cpu" and place.type == runtime_type("cuda") else place


@functools.cache
def _usable(given: device | str | int) -> str:
    """The runtime's name for a device that the program names. It raises if there is no such device."""
    place = device(given)
    if place.type in ("cpu", "meta"):
        return place.type
    if place.type in _ABSENT_TYPES:
        raise RuntimeError(f"lazygrad has no {place.type!r} backend. `lazygrad devices` lists those that it has.")
    if runtime_type(place.type) == "cpu":
        raise RuntimeError(
            f"The device {str(place)!r} was asked for, but the chosen backend is the CPU's. "
            "LAZYGRAD_BACKEND chooses another, and `lazygrad devices` lists them."
        )
    place = device(runtime_type(place.type), place.index)
    if place.index is None and backend_device_name().startswith(place.type):
        return backend_device_name()
    name = chosen.get(str(place), str(place))
    return open_device(name).name  # the call that names a missing device is the one that fails


def device_name(given: DeviceLike = None) -> str:
    """The runtime's name for a device: "cpu", "cuda:0" or "opencl:0". None is the default device."""
    if given is None:
        given = _chosen.devices[-1]
    return default_device_name() if given is None else _usable(given)


def cuda_name(given: DeviceLike) -> str:
    """As `device_name`, where only a CUDA device will do. None is the current one."""
    name = device_name("cuda" if given is None else given)
    if shown(name).type != "cuda":
        raise RuntimeError(f"expected a CUDA device, but got {name}")
    return name


def cuda_count() -> int:
    kind = runtime_type("cuda")
    return 0 if kind == "cpu" else device_count(kind)


def set_current_gpu(given: DeviceLike) -> bool:
    """Choose the GPU of the whole process, and tell whether it is another than before."""
    name, own = cuda_name(given), threading.current_thread()
    for thread, wanted in list(_gpus_of_threads.items()):
        if wanted != name and thread is not own and thread.is_alive():
            raise NotImplementedError(
                f"set_device: threads cannot have different current GPUs, and {thread.name} has chosen {wanted}. "
                f"Pass device={name!r} to each call instead."
            )
    _gpus_of_threads[own], is_new = name, name != cuda_name(None)
    if is_new:
        choose_gpu(name)
        _usable.cache_clear()
    return is_new


def get_default_device() -> device:
    return shown(device_name())


def set_default_device(device: DeviceLike) -> None:
    """Choose where this thread's new tensors go. None gives the choice back to the backend."""
    _chosen.devices[0] = None if device is None else named(device)
