"""Running totals of this process, over all devices."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(slots=True)
class Counters:
    kernels_compiled: int = 0  # distinct kernels that were built or loaded from disk
    kernels_loaded: int = 0  # those among them that came from disk
    kernels_launched: int = 0
    plans_built: int = 0
    bytes_in_use: int = 0  # of live buffers, as they were asked for
    peak_bytes: int = 0


counters = Counters()
