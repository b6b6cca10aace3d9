"""Discrete Fourier transforms, as in `torch.fft`. They take any length."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Unpack

from lazygrad.core.arguments import axis, integers
from lazygrad.graph import dtypes
from lazygrad.graph.routines.fourier import Signal
from lazygrad.ops.creation.options import Options, target
from lazygrad.ops.creation.ranges import arange
from lazygrad.ops.fourier.transforms import Sizes, transform
from lazygrad.ops.keywords import common_keywords
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "hfft2", "hfftn", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "ihfft2", "ihfftn", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip


def _family(name: str, signal: Signal, inverse: bool, summary: str) -> list[Callable[..., Tensor]]:
    """The functions for one dimension, for two, and for any number."""

    def one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        if n is not None and operator.index(n) < 1:
            raise RuntimeError(f"{name}: Invalid number of data points ({n}) specified")
        return transform(input, n, operator.index(dim), norm, signal, inverse)

    def two(input: Tensor, s: Sizes = None, dim: Sizes = (-2, -1), norm: str | None = None) -> Tensor:
        return transform(input, s, dim, norm, signal, inverse)

    def many(input: Tensor, s: Sizes = None, dim: Sizes = None, norm: str | None = None) -> Tensor:
        return transform(input, s, dim, norm, signal, inverse)

    functions: dict[str, Callable[..., Tensor]] = {"": one, "2": two, "n": many}
    for suffix, function in functions.items():
        function.__name__ = function.__qualname__ = name + suffix
        function.__doc__ = summary
    return [*map(common_keywords, functions.values())]


fft, fft2, fftn = _family("fft", Signal.COMPLEX, False, "The discrete Fourier transform.")
ifft, ifft2, ifftn = _family("ifft", Signal.COMPLEX, True, "The inverse discrete Fourier transform.")
rfft, rfft2, rfftn = _family("rfft", Signal.REAL, False, "Half of the spectrum of a real signal.")
irfft, irfft2, irfftn = _family("irfft", Signal.HERMITIAN, True, "The real signal, from half of its spectrum.")
hfft, hfft2, hfftn = _family("hfft", Signal.HERMITIAN, False, "The real spectrum, from half of a Hermitian signal.")
ihfft, ihfft2, ihfftn = _family("ihfft", Signal.REAL, True, "Half of the Hermitian signal that has a real spectrum.")


def _frequencies(name: str, n: int, d: float, options: Options, cycles: Callable[[str], Tensor]) -> Tensor:
    to = target(name, options)
    if n < 0 or not to.dtype.is_inexact:
        raise RuntimeError(f"{name} needs a length of 0 or more and a float dtype, not {n} and {to.dtype.name}")
    step = 1 / (n * d) if n * d else float("inf")
    return to.finish((cycles(to.device).to(dtypes.widened(to.dtype)) * step).to(to.dtype))


def fftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequency of each result of `fft`, for `n` samples that are `d` apart."""
    return _frequencies("fftfreq", n, d, options, lambda on: ifftshift(arange(n, device=on) - n // 2))


def rfftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """The frequency of each result of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies("rfftfreq", n, d, options, lambda on: arange(n // 2 + 1, device=on))


def _shifted(x: Tensor, dim: Sizes, sign: int) -> Tensor:
    dims = tuple(range(x.ndim)) if dim is None else integers(dim)
    return x.roll([sign * (x.size(axis(at, x.ndim)) // 2) for at in dims], dims)


def fftshift(input: Tensor, dim: Sizes = None) -> Tensor:
    """Move the frequency of zero to the centre."""
    return _shifted(input, dim, 1)


def ifftshift(input: Tensor, dim: Sizes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(input, dim, -1)
