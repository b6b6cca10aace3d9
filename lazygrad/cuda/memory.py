"""How much of a device's memory is in use. These functions take any device, and by default the GPU in use."""

from __future__ import annotations

from lazygrad.core.device import DeviceLike, cuda_count, device_name
from lazygrad.runtime import backends
from lazygrad.runtime.memory import Pool, format_bytes


def _pool(device: DeviceLike) -> Pool:
    """The device's pool. Without a GPU it is an empty one, since scripts log these figures either way."""
    if device is None and device_name() == "cpu":
        device = "cuda"
    if (isinstance(device, int) or str(device).startswith("cuda")) and not cuda_count():
        return Pool("no CUDA device", lambda size: None, lambda handle: None, 0, 0)
    return backends.open_device(device_name(device)).pool


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes of the values that are stored there. A tensor that is pending or offloaded takes none."""
    return _pool(device).used_bytes


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _pool(device).peak_bytes


def memory_reserved(device: DeviceLike = None) -> int:
    return _pool(device).reserved_bytes


def max_memory_reserved(device: DeviceLike = None) -> int:
    return _pool(device).peak_reserved_bytes


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    pool = _pool(device)
    pool.peak_bytes, pool.peak_reserved_bytes = memory_allocated(device), pool.reserved_bytes


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    """A short table. `abbreviated` leaves out the blocks that the pool keeps for reuse."""
    pool = _pool(device)
    rows = {"Allocated": memory_allocated(device), "Most allocated": pool.peak_bytes}
    rows |= {} if abbreviated else {"Reserved": pool.reserved_bytes, "Most reserved": pool.peak_reserved_bytes}
    rows["Moved to the host so far"] = pool.offloaded_bytes
    lines = (f"  {name:<26}{format_bytes(nbytes):>12}" for name, nbytes in rows.items())
    return "\n".join([f"Memory of {pool.name}: {pool.describe_capacity()}", *lines])


def empty_cache() -> None:
    """Give back the blocks that no tensor uses, on every device."""
    for device in backends.open_devices():
        device.empty_pool()
