"""What programs ask about devices, beyond `lazygrad.cuda`: streams, the other vendors, and `torch.accelerator`."""

from __future__ import annotations

import contextlib
from typing import Any

import lazygrad
from lazygrad import cuda
from lazygrad.compat.inert import hint, no, no_effect
from lazygrad.runtime.backends import open_devices


class Stream:
    """A CUDA stream. All work runs in the order of the calls, which any set of streams allows."""

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device = lazygrad.device("cuda" if device is None else device)

    def __enter__(self) -> Stream:
        return self

    __exit__ = wait_stream = wait_event = hint

    def synchronize(self) -> None:
        cuda.synchronize()

    def query(self) -> bool:
        cuda.synchronize()
        return True

    def record_event(self, event: cuda.Event | None = None) -> cuda.Event:
        event = event or cuda.Event()
        event.record()
        return event


class Toolkit:
    @property
    def cuda(self) -> str | None:
        """`torch.version.cuda`: that of the PyTorch build that lazygrad follows. Programs with a GPU parse it."""
        return "13.0" if cuda.is_available() else None


def _current_accelerator(check_available: bool = False) -> lazygrad.device | None:
    return lazygrad.device("cuda") if cuda.is_available() else None


def _is_initialized() -> bool:
    return any(device.name != "cpu" for device in open_devices())


def cpu_autocast(enabled: bool = True, dtype: Any = lazygrad.bfloat16, cache_enabled: bool = True) -> lazygrad.autocast:
    return lazygrad.autocast("cpu", dtype, enabled, cache_enabled)


ABSENT: dict[str, Any] = {"is_available": no, "is_built": no, "device_count": lambda: 0, "is_bf16_supported": no}
ABSENT |= dict.fromkeys(["manual_seed", "manual_seed_all", "empty_cache"], hint)
CPU = {"is_available": lambda: True, "device_count": lambda: 1, "set_device": hint, "synchronize": cuda.synchronize}
CUDA = {
    "Stream": Stream,
    "stream": no_effect,
    "StreamContext": contextlib.nullcontext,
    "current_stream": Stream,
    "default_stream": Stream,
    "set_stream": hint,
    "is_current_stream_capturing": no,
    "is_initialized": _is_initialized,
    "_initialized": False,
    "init": cuda.current_device,
    "ipc_collect": hint,
    "reset_max_memory_allocated": cuda.reset_peak_memory_stats,
    "reset_max_memory_cached": cuda.reset_peak_memory_stats,
    "memory_cached": cuda.memory_reserved,
    "max_memory_cached": cuda.max_memory_reserved,
}
NVTX = {"range": no_effect, "range_push": hint, "range_pop": hint, "mark": hint}
ACCELERATOR = {
    "current_accelerator": _current_accelerator,
    "current_device_index": cuda.current_device,
    "set_device_index": cuda.set_device,
    **{name: getattr(cuda, name) for name in ("is_available", "device_count", "synchronize", "empty_cache")},
    **{name: getattr(cuda, name) for name in ("memory_allocated", "max_memory_allocated", "reset_peak_memory_stats")},
}
