"""Choosing a backend and opening its devices. A backend's libraries are imported only when it is asked about."""

from __future__ import annotations

import functools
import importlib
import re
import warnings
from collections.abc import Callable
from types import ModuleType

from lazygrad.graph.target import H100, OPENCL_GPU, Target
from lazygrad.runtime.device import Device, UnavailableError
from lazygrad.runtime.extras import install_command
from lazygrad.runtime.process import fork_safe_lock
from lazygrad.settings import settings

# Each has a module `device` with `device_count()`, which raises UnavailableError instead of returning 0,
# and `open_device(index)`. The values say how to install what the module imports.
BACKENDS = {"cuda": install_command("cuda"), "opencl": install_command("opencl"), "llvm": "pip install llvmlite"}

chosen: dict[str, str] = {}  # the device that the program has chosen, by type
_devices: dict[str, Device] = {}
_reported: set[str] = set()  # the reasons that have been warned of
_opening = fork_safe_lock()


def choose_gpu(name: str) -> None:
    """Make a device the one that its type stands for, and the default if that is of the same type."""
    chosen[name.partition(":")[0]] = name
    default_device_name.cache_clear()


@functools.cache
def default_device_name() -> str:
    if settings.as_torch and settings.backend is not None:
        backend_device_name()  # one that was asked for must start, even for a program that never names it
    return "cpu" if settings.as_torch else backend_device_name()


def backend_device_name() -> str:
    """The chosen backend's device."""
    name = _first_choice()
    return chosen.get(name.partition(":")[0], name)


def _first_choice() -> str:
    """The device that LAZYGRAD_BACKEND names. If it is unset: CUDA, then an OpenCL GPU, then the CPU."""
    if settings.backend is not None:
        return _name(*_find(settings.backend, f"LAZYGRAD_BACKEND={settings.backend}"))
    if device_count("cuda"):
        return "cuda:0"
    if _count_or_warn(lambda: _module("opencl").gpu_count()):
        return "opencl:0"
    return "cpu"


def open_device(name: str) -> Device:
    """The one device of a name such as "cpu", "cuda" or "opencl:1"."""
    if name in _devices:
        return _devices[name]
    with _opening:
        backend, index = _parse(name, _request(name))
        canonical = _name(backend, index)
        if canonical not in _devices:
            _find(name, _request(name))
            try:
                _devices[canonical] = _capped(_module(backend).open_device(index))
            except UnavailableError as error:
                raise _refusal(_request(name), error, without=backend) from error
        return _devices[canonical]


def _capped(device: Device) -> Device:
    """A limit that is meant for a GPU does not apply to the CPU beside it."""
    if settings.memory_limit is not None and (device.target.is_gpu or backend_device_name() == device.name):
        device.pool.cap(settings.memory_limit)
    return device


def open_devices() -> list[Device]:
    return list(_devices.values())


def device_count(kind: str) -> int:
    """How many devices of a kind such as "cuda" can be used, which is 0 if its backend cannot start."""
    backend, _ = _parse(kind, _request(kind))
    return _count_or_warn(lambda: _module(backend).device_count())


def _count_or_warn(count: Callable[[], int]) -> int:
    """A program that goes on without the machine's GPU is told why, once, unless LAZYGRAD_BACKEND chose for it."""
    try:
        return count()
    except UnavailableError as error:
        if error.gpu_found and settings.backend is None and error.reason not in _reported:
            _reported.add(error.reason)
            found = f"lazygrad found a GPU that it cannot use: {error.reason}."
            warnings.warn(f"{found} {error.remedy} To choose another backend, set LAZYGRAD_BACKEND.", stacklevel=3)
        return 0


def can_start(backend: str) -> bool:
    try:
        return bool(device_names(backend))
    except UnavailableError:
        return False


def problems(backend: str) -> list[UnavailableError]:
    """Why a backend cannot start, or why it leaves out some of the devices that it finds."""
    try:
        module = _module(backend)
        if backend == "opencl" and module.problems():
            return module.problems()
        module.device_count()
    except UnavailableError as error:
        return [error]
    return []


def device_names(backend: str) -> list[str]:
    """It raises UnavailableError if the backend cannot start."""
    return [_name(backend, index) for index in range(_module(backend).device_count())]


def host_target() -> Target:
    from lazygrad.runtime.llvm import host

    return host.host_target()


def target_for(backend: str) -> Target:
    """What to generate a backend's kernels for, without opening a device: an open one, or else a typical one."""
    kind, index = _parse(backend, f"The backend {backend!r} was asked for")
    if kind == "llvm":
        return host_target()
    devices = [device for device in open_devices() if device.target.backend == kind]
    devices.sort(key=lambda device: device.name != _name(kind, index))
    return devices[0].target if devices else H100 if kind == "cuda" else OPENCL_GPU


def _parse(name: str, request: str) -> tuple[str, int]:
    match = re.fullmatch(f"(cpu|{'|'.join(BACKENDS)})(?::([0-9]{{1,9}}))?", name.lower())
    if match is None:
        raise _refusal(request, UnavailableError("there is no such backend", "Use llvm, cpu, opencl[:N] or cuda[:N]."))
    return "llvm" if match[1] == "cpu" else match[1], int(match[2] or 0)


def _find(name: str, request: str) -> tuple[str, int]:
    """The backend and number of a device that is there."""
    backend, index = _parse(name, request)
    try:
        if index >= len(names := device_names(backend)):
            remedy = f"The {backend} backend has {', '.join(names)}."
            raise UnavailableError("there is no device of that number", remedy)
    except UnavailableError as error:
        raise _refusal(request, error) from None
    return backend, index


def _module(backend: str) -> ModuleType:
    try:
        return importlib.import_module(f"lazygrad.runtime.{backend}.device")
    except (ImportError, OSError) as error:
        remedy = f"Install it with: {BACKENDS[backend]}."
        raise UnavailableError(f"a package that it needs cannot be imported ({error})", remedy) from error


def _name(backend: str, index: int) -> str:
    return "cpu" if backend == "llvm" else f"{backend}:{index}"


def _request(name: str) -> str:
    return f"The device {name!r} was asked for"


def _refusal(request: str, error: UnavailableError, without: str = "") -> RuntimeError:
    usable = ", ".join(backend for backend in BACKENDS if backend != without and can_start(backend))
    sentences = f"{request}, but {error.reason}.", error.remedy, f"Available: {usable or 'none'}."
    return RuntimeError(" ".join(filter(None, sentences)))
