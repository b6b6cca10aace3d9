"""The windows of signal processing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Unpack

from lazygrad.core.base import Tensor
from lazygrad.graph import dtypes
from lazygrad.ops.creation.options import Options, target
from lazygrad.ops.creation.ranges import arange

__all__ = ["bartlett_window", "blackman_window", "hamming_window", "hann_window", "kaiser_window"]


def _window(name: str, length: int, periodic: bool, options: Options, curve: Callable[[Tensor], Tensor]) -> Tensor:
    """A window whose values are `curve` of evenly spaced angles from 0 to 2 pi."""
    to = target(name, options)
    if length < 0 or not to.dtype.is_floating_point:
        raise RuntimeError(f"{name} needs a length of 0 or more and a float dtype, not {length} and {to.dtype.name}")
    places = arange(length, dtype=dtypes.widened(to.dtype), device=to.device)
    values = curve(places * (math.tau / (length - 1 + periodic))) if length > 1 else places + 1
    return to.finish(values.to(to.dtype))


def hamming_window(
    window_length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **options: Unpack[Options]
) -> Tensor:
    return _window("hamming_window", window_length, periodic, options, lambda x: alpha - beta * x.cos())


def hann_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    return _window("hann_window", window_length, periodic, options, lambda x: 0.5 - 0.5 * x.cos())


def blackman_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    def curve(x: Tensor) -> Tensor:
        return 0.42 - 0.5 * x.cos() + 0.08 * (2 * x).cos()

    return _window("blackman_window", window_length, periodic, options, curve)


def bartlett_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    return _window("bartlett_window", window_length, periodic, options, lambda x: 1 - (x / math.pi - 1).abs())


def kaiser_window(window_length: int, periodic: bool = True, beta: float = 12.0, **options: Unpack[Options]) -> Tensor:
    def curve(x: Tensor) -> Tensor:
        return (beta * (1 - (x / math.pi - 1).square()).clamp_min(0).sqrt()).i0() / x.new_full((), beta).i0()

    return _window("kaiser_window", window_length, periodic, options, curve)
