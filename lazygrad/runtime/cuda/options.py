"""What NVRTC and nvcc are both told."""

from __future__ import annotations

# The graph chooses where to contract to FMA, so that a value has the same bits in every kernel.
OPTIONS = ("--fmad=false",)


def architecture(capability: int) -> str:
    # Hopper's wgmma and setmaxnreg exist only in the "a" variant.
    return "sm_90a" if capability == 90 else f"sm_{capability}"
