"""PyTorch's switches for determinism, precision and threads, and its `backends` flags.

Flags that only tune PyTorch's own libraries are kept, so that they read back, and change nothing.
"""

from __future__ import annotations

import warnings
from types import SimpleNamespace

from lazygrad.engine import recorder
from lazygrad.runtime import backends as runtime
from lazygrad.settings import settings

_PRECISIONS = ("highest", "high", "medium")
_asked = SimpleNamespace(deterministic=False, by_cudnn=False, precision="highest")


def _change(**switches: bool) -> None:
    wanted = settings.numerics._replace(**switches)
    if wanted != settings.numerics:
        recorder.flush_held()  # work runs under the settings that it was recorded under
        settings.numerics = wanted


def _update_determinism() -> None:
    _change(deterministic=_asked.deterministic or _asked.by_cudnn)


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Make the same program give the same bits on the same device."""
    _asked.deterministic = bool(mode)
    _update_determinism()


def are_deterministic_algorithms_enabled() -> bool:
    return _asked.deterministic


def set_float32_matmul_precision(precision: str) -> None:
    """Below "highest", large float32 products on NVIDIA's tensor cores may round their operands to TF32."""
    if precision not in _PRECISIONS:
        warnings.warn(f"{precision!r} is not one of {', '.join(_PRECISIONS)}, so nothing changes", stacklevel=2)
        return
    _asked.precision = precision
    _change(tf32_matmul=precision != "highest")


def get_float32_matmul_precision() -> str:
    return _asked.precision


def get_num_threads() -> int:
    return runtime.host_target().cores


def set_num_threads(count: int) -> None:
    """As LAZYGRAD_THREADS. The threads start with the first CPU tensor, and after that this only warns."""
    if count < 1:
        raise RuntimeError(f"set_num_threads expects a positive integer, not {count}")
    if not any(device.name == "cpu" for device in runtime.open_devices()):
        from lazygrad.runtime.llvm.host import host_target  # it loads LLVM

        settings.threads = count
        host_target.cache_clear()
    elif count != get_num_threads():
        warnings.warn(f"{get_num_threads()} CPU threads have started already, and their number is fixed", stacklevel=2)


class _Cudnn:
    enabled = True
    benchmark = False

    @property
    def allow_tf32(self) -> bool:
        return settings.numerics.tf32_convolution

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        _change(tf32_convolution=bool(allowed))

    @property
    def deterministic(self) -> bool:
        return _asked.by_cudnn

    @deterministic.setter
    def deterministic(self, wanted: bool) -> None:
        _asked.by_cudnn = bool(wanted)
        _update_determinism()

    def is_available(self) -> bool:
        return False

    def version(self) -> None:
        return None


class _Matmul:
    allow_fp16_reduced_precision_reduction = allow_bf16_reduced_precision_reduction = True

    @property
    def allow_tf32(self) -> bool:
        return settings.numerics.tf32_matmul

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        set_float32_matmul_precision("high" if allowed else "highest")


cudnn = _Cudnn()
cuda = SimpleNamespace(matmul=_Matmul(), is_built=lambda: True)
mps = SimpleNamespace(is_available=lambda: False, is_built=lambda: False)
