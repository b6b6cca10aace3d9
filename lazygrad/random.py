"""The default generators' functions, under the second name that PyTorch gives them, and `fork_rng`."""

import contextlib
from collections.abc import Iterable, Iterator

from lazygrad.core.device import DeviceLike, device
from lazygrad.ops.random import default_generator, get_rng_state, initial_seed, manual_seed, seed, set_rng_state
from lazygrad.ops.random.defaults import gpu_generator, rewinder

__all__ = ["default_generator", "fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]


@contextlib.contextmanager
def fork_rng(
    devices: Iterable[DeviceLike] | None = None,
    enabled: bool = True,
    _caller: str = "fork_rng",
    _devices_kw: str = "devices",
    device_type: str | None = None,
) -> Iterator[None]:
    """Restore the random state of the CPU and of some GPUs after the block. Without `devices`, those are all GPUs."""
    kind = device(device_type or "cuda").type
    if not enabled or kind == "meta":
        yield
        return
    if devices is None and kind != "cpu":
        rewind = rewinder()
    else:
        places = [device(kind, x) if isinstance(x, int) else x for x in devices or () if kind != "cpu"]
        rewind = rewinder([default_generator, *map(gpu_generator, places)])
    try:
        yield
    finally:
        rewind()
