"""The default generator's functions, under the second name that PyTorch gives them, and `fork_rng`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lazygrad.tensors.ops.random import get_rng_state, initial_seed, manual_seed, seed, set_rng_state

__all__ = ["fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]


@contextlib.contextmanager
def fork_rng(devices: Any = None, enabled: bool = True, *, device_type: str | None = None) -> Iterator[None]:
    """Restore the random state after the block. All devices share that state, so it is restored for each."""
    state = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)
