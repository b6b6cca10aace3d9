"""Choosing a backend and opening its devices. A backend's libraries are imported only when it is asked about.

Each backend of `graph/registry.py` has a module `runtime/NAME/device.py` with these functions:

- `device_count()`, which raises UnavailableError instead of returning 0
- `open_device(index)`
- optionally `gpu_count()`, if some of its devices are no GPUs, and so must not become the default
- optionally `problems()`, which says why it leaves out some of the devices that it finds
"""

from __future__ import annotations

import functools
import importlib
import re
import warnings
from types import ModuleType

from lazygrad.graph.registry import BACKENDS, BY_DEVICE_TYPE, GPU_TYPES, Backend
from lazygrad.graph.target import Target
from lazygrad.runtime.device import Device, UnavailableError
from lazygrad.runtime.extras import install_command
from lazygrad.runtime.process import fork_safe_lock
from lazygrad.settings import settings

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
    """Where a program's tensors go if it names no device. Under `lazygrad run` that is the CPU, as in PyTorch."""
    if settings.as_torch and settings.backend is not None:
        backend_device_name()  # one that was asked for must start, even for a program that never names it
    return "cpu" if settings.as_torch else backend_device_name()


def backend_device_name() -> str:
    """The chosen backend's device."""
    name = _first_choice()
    return chosen.get(name.partition(":")[0], name)


def _first_choice() -> str:
    """The device that LAZYGRAD_BACKEND names. If it is unset, the first backend's that has a GPU, or else the CPU."""
    settings.check()
    if settings.backend is not None:
        return _name(*_find(settings.backend, f"LAZYGRAD_BACKEND={settings.backend}"))
    return next((f"{kind}:0" for kind in GPU_TYPES if device_count(kind, only_gpus=True)), "cpu")


def open_device(name: str) -> Device:
    """The one device of a name such as "cpu", "cuda" or "opencl:1"."""
    if name in _devices:
        return _devices[name]
    settings.check()
    with _opening:
        backend, index = _parse(name, _request(name))
        canonical = _name(backend, index)
        if canonical not in _devices:
            _find(name, _request(name))
            try:
                _devices[canonical] = _capped(_module(backend.name).open_device(index))
            except UnavailableError as error:
                raise _refusal(_request(name), error, without=backend.name) from error
        return _devices[canonical]


def _capped(device: Device) -> Device:
    """Apply LAZYGRAD_MEMORY_LIMIT. A limit that is meant for a GPU does not apply to the CPU beside it."""
    if settings.memory_limit is not None and (device.target.is_gpu or backend_device_name() == device.name):
        device.pool.cap(settings.memory_limit)
    return device


def open_devices() -> list[Device]:
    return list(_devices.values())


def device_count(kind: str, only_gpus: bool = False) -> int:
    """How many devices of a type such as "cuda" can be used, which is 0 if its backend cannot start.

    A program that goes on without the machine's GPU is told why, once, unless LAZYGRAD_BACKEND chose for it.
    """
    try:
        module = _module(_parse(kind, _request(kind))[0].name)
        return module.gpu_count() if only_gpus and hasattr(module, "gpu_count") else module.device_count()
    except UnavailableError as error:
        if error.gpu_found and settings.backend is None and error.reason not in _reported:
            _reported.add(error.reason)
            found = f"lazygrad found a GPU that it cannot use: {error.reason}."
            warnings.warn(f"{found} {error.remedy} To choose another backend, set LAZYGRAD_BACKEND.", stacklevel=2)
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
        if hasattr(module, "problems") and module.problems():
            return module.problems()
        module.device_count()
    except UnavailableError as error:
        return [error]
    return []


def device_names(backend: str) -> list[str]:
    """The names of a backend's devices. It raises UnavailableError if the backend cannot start."""
    return [_name(BACKENDS[backend], index) for index in range(_module(backend).device_count())]


def host_target() -> Target:
    from lazygrad.runtime.llvm import host  # it loads LLVM

    return host.host_target()


def target_for(name: str) -> Target:
    """The target to generate a backend's kernels for, without opening a device: an open one's, or a typical one."""
    backend, index = _parse(name, f"The backend {name!r} was asked for")
    if backend.typical_target is None:
        return host_target()
    devices = [device for device in open_devices() if device.target.backend == backend.name]
    devices.sort(key=lambda device: device.name != _name(backend, index))
    return devices[0].target if devices else backend.typical_target


def _parse(name: str, request: str) -> tuple[Backend, int]:
    """The backend and number in a name. `request` begins the error message, and says who gave the name."""
    known = BACKENDS | BY_DEVICE_TYPE
    match = re.fullmatch(f"({'|'.join(known)})(?::([0-9]{{1,9}}))?", name.lower())
    if match is None:
        *others, last = (x + "[:N]" * (known[x].device_type in GPU_TYPES) for x in known)
        raise _refusal(request, UnavailableError("there is no such backend", f"Use {', '.join(others)} or {last}."))
    return known[match[1]], int(match[2] or 0)


def _find(name: str, request: str) -> tuple[Backend, int]:
    """As `_parse`, and it checks that the device exists."""
    backend, index = _parse(name, request)
    try:
        if index >= len(names := device_names(backend.name)):
            remedy = f"The {backend.name} backend has {', '.join(names)}."
            raise UnavailableError("there is no device of that number", remedy)
    except UnavailableError as error:
        raise _refusal(request, error) from None
    return backend, index


def _module(backend: str) -> ModuleType:
    try:
        return importlib.import_module(f"lazygrad.runtime.{backend}.device")
    except (ImportError, OSError) as error:
        remedy = f"Install it with: {install_command(backend)}."
        raise UnavailableError(f"a package that it needs cannot be imported ({error})", remedy) from error


def _name(backend: Backend, index: int) -> str:
    return "cpu" if backend.device_type == "cpu" else f"{backend.device_type}:{index}"


def _request(name: str) -> str:
    return f"The device {name!r} was asked for"


def _refusal(request: str, error: UnavailableError, without: str = "") -> RuntimeError:
    usable = ", ".join(backend for backend in BACKENDS if backend != without and can_start(backend))
    sentences = f"{request}, but {error.reason}.", error.remedy, f"Available: {usable or 'none'}."
    return RuntimeError(" ".join(filter(None, sentences)))
