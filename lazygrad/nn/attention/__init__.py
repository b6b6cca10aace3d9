"""`sdpa_kernel` and its backends. They are hints here, since the compiler writes one attention kernel."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from lazygrad.backends import cuda

__all__ = ["SDPBackend", "sdpa_kernel"]


class SDPBackend(enum.Enum):
    ERROR = -1
    MATH = 0
    FLASH_ATTENTION = 1
    EFFICIENT_ATTENTION = 2
    CUDNN_ATTENTION = 3
    OVERRIDEABLE = 4


_SWITCHES = {
    "enable_flash": SDPBackend.FLASH_ATTENTION,
    "enable_math": SDPBackend.MATH,
    "enable_mem_efficient": SDPBackend.EFFICIENT_ATTENTION,
    "enable_cudnn": SDPBackend.CUDNN_ATTENTION,
}


@contextlib.contextmanager
def sdpa_kernel(backends: SDPBackend | list[SDPBackend], set_priority: bool = False) -> Iterator[None]:
    wanted = [backends] if isinstance(backends, SDPBackend) else backends
    with cuda.sdp_kernel(**{switch: backend in wanted for switch, backend in _SWITCHES.items()}):
        yield
