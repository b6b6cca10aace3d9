"""SciPy's windows. One that is not `sym` is the symmetric one of length `M + 1` without its last element."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

from lazygrad.graph import dtypes
from lazygrad.ops.creation import arange
from lazygrad.ops.creation.options import target
from lazygrad.ops.creation.windows import kaiser_window
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "bartlett", "blackman", "cosine", "exponential", "gaussian", "general_cosine", "general_hamming", "hamming", "hann",
    "kaiser", "nuttall",
]  # fmt: skip


def _window(length: int, sym: bool, options: Any, curve: Callable[[Tensor, float], Tensor]) -> Tensor:
    """The window whose values are `curve` of each place's distance from the centre, and of half the width."""
    to = target("window", options)
    if length < 0 or to.dtype not in (dtypes.float32, dtypes.float64):
        raise ValueError(f"a window needs a length of 0 or more and float32 or float64, not {length} and {to.dtype}")
    half = (length - bool(sym or length == 1)) / 2
    return to.finish(curve(arange(length, dtype=to.dtype, device=to.device) - half, half))


def _check_positive(name: str, value: float) -> None:
    if value <= 0:
        raise ValueError(f"{name} must be positive, not {value}")


def exponential(M: int, *, center: float | None = None, tau: float = 1.0, sym: bool = True, **options: Any) -> Tensor:
    _check_positive("tau", tau)
    if sym and center is not None:
        raise ValueError("a symmetric window takes no center")
    return _window(M, sym, options, lambda x, half: ((x if center is None else x + half - center).abs() / -tau).exp())


def gaussian(M: int, *, std: float = 1.0, sym: bool = True, **options: Any) -> Tensor:
    _check_positive("std", std)
    return _window(M, sym, options, lambda x, _: ((x / std).square() / -2).exp())


def cosine(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return _window(M, sym, options, lambda x, half: (x * (math.pi / max(2 * half + 1, 1))).cos())


def bartlett(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return _window(M, sym, options, lambda x, half: 1 - x.abs() / (half or 1))


def kaiser(M: int, *, beta: float = 12.0, sym: bool = True, **options: Any) -> Tensor:
    if beta < 0:
        raise ValueError(f"beta must not be negative, but is {beta}")
    return _window(M, sym, options, lambda x, _: kaiser_window(M, not sym, beta, dtype=x.dtype, device=x.device))


def general_cosine(M: int, *, a: Iterable[float], sym: bool = True, **options: Any) -> Tensor:
    if not (weights := list(a)):
        raise ValueError("general_cosine needs at least one coefficient")

    def curve(x: Tensor, half: float) -> Any:
        return sum(weight * (x * (k * math.pi / half)).cos() for k, weight in enumerate(weights)) if M > 1 else x + 1

    return _window(M, sym, options, curve)


def general_hamming(M: int, *, alpha: float = 0.54, sym: bool = True, **options: Any) -> Tensor:
    return general_cosine(M, a=[alpha, 1 - alpha], sym=sym, **options)


def hamming(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return general_hamming(M, sym=sym, **options)


def hann(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return general_hamming(M, alpha=0.5, sym=sym, **options)


def blackman(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return general_cosine(M, a=[0.42, 0.5, 0.08], sym=sym, **options)


def nuttall(M: int, *, sym: bool = True, **options: Any) -> Tensor:
    return general_cosine(M, a=[0.3635819, 0.4891775, 0.1365995, 0.0106411], sym=sym, **options)
