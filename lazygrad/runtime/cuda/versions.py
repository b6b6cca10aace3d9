"""Which version of CUDA suits a driver and a card, and how to install it."""

from __future__ import annotations

from lazygrad.runtime.cuda.libcuda import driver_version, list_cards
from lazygrad.runtime.device import UnavailableError
from lazygrad.runtime.extras import install_command

# By CUDA's major version, newest first: the extra that installs it, and the oldest card that it has kernels for.
_RELEASES = {13: ("cuda", 75), 12: ("cuda12", 61)}


def check(name: str, major: int, capability: int | None = None) -> None:
    """Raise unless a package that was made for this major version works with the driver, and with such a card."""
    driver = driver_version()
    if driver[0] < major:
        reason = f"the NVIDIA driver supports CUDA {driver[0]}.{driver[1]}, and {name} is for CUDA {major}"
    elif major < min(_RELEASES):
        reason = f"{name} is for CUDA {major}, and lazygrad needs CUDA {min(_RELEASES)} or later"
    elif capability is not None and capability < (oldest := _RELEASES[min(major, max(_RELEASES))][1]):
        reason = f"the GPU is sm_{capability}, and with CUDA {major} lazygrad starts at sm_{oldest}"
    else:
        return
    raise UnavailableError(reason, remedy(), gpu_found=True)


def remedy() -> str:
    """How to get the newest packages that work with the driver, and with as many of the cards as any do."""
    least = min(oldest for _, oldest in _RELEASES.values())
    capabilities = [card.target.capability for card in list_cards() if card.target.capability >= least]
    if not capabilities:
        return f"The opencl backend may run it: {install_command('opencl')}."
    for major, (extra, oldest) in _RELEASES.items():
        if major <= driver_version()[0] and oldest <= min(capabilities):
            return f"Install the packages for CUDA {major} with: {install_command(extra)}."
    return f"Update the driver to one for CUDA {min(_RELEASES)} or later."
