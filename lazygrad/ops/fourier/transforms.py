"""The one operation behind every function of `lazygrad.fft`: transforms along some axes, one after another."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from lazygrad.core import autocast
from lazygrad.core.arguments import check_tensors, distinct_axes, integers
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import complex as cx
from lazygrad.graph.pairs import Pair
from lazygrad.graph.routines import fourier
from lazygrad.graph.routines.fourier import Signal
from lazygrad.graph.value import Value, float_type, where

Sizes = int | Sequence[int] | None

# By `norm`: the power of the length that divides a forward transform, and an inverse one.
_SCALES = {None: (0, 1), "backward": (0, 1), "ortho": (0.5, 0.5), "forward": (1, 0)}


def _parts(z: Value) -> Pair:
    return Pair(cx.real(z), cx.imag(z))


def _dft(z: Value) -> Value:
    """Its matrix is symmetric, so it is its own gradient rule."""
    return build.with_gradient(cx.from_parts(*fourier.dft(_parts(z))), lambda g, *_: [_dft(g)], z, tangent="linear")


def _weighted(half: Value, length: int, weight: float) -> Value:
    """A Hermitian half, with the numbers that stand for two multiplied by the weight."""
    return cx.by_parts(lambda part: where(fourier.is_end(length), part, part * weight), half)


def _real_dft(x: Value) -> Value:
    def gradient(g: Value, _: Value, x: Value) -> list[Value]:
        return [_hermitian_dft(_weighted(g, x.shape[-1], 0.5), x.shape[-1])]

    return build.with_gradient(cx.from_parts(*fourier.real_dft(x)), gradient, x, tangent="linear")


def _hermitian_dft(half: Value, length: int) -> Value:
    def gradient(g: Value, *_: Value) -> list[Value]:
        return [cx.conj(_weighted(_real_dft(g), length, 2))]

    return build.with_gradient(fourier.hermitian_dft(_parts(half), length), gradient, half, tangent="linear")


def _along(transform: Callable[[Value], Value], x: Value, axis: int, length: int) -> Value:
    """A transform along one axis, which is first cut, or padded with zeros, to the length."""
    last = x.ndim - 1
    rows = build.move_axis(x, axis, last)
    if rows.shape[-1] > length:
        rows = build.narrow(rows, last, 0, length)
    return build.move_axis(transform(build.pad(rows, [(0, length - rows.shape[-1])])), last, axis)


def _axes_and_lengths(
    x: Value, sizes: tuple[int, ...] | None, dims: tuple[int, ...] | None, signal: Signal
) -> list[tuple[int, int]]:
    if dims is None:
        if sizes is not None and len(sizes) > x.ndim:
            raise RuntimeError(f"got {len(sizes)} sizes, but the input has only {x.ndim} dimensions")
        dims = tuple(range(0 if sizes is None else x.ndim - len(sizes), x.ndim))
    if dims and not x.ndim:
        raise IndexError(f"Dimension specified as {dims[0]} but tensor has no dimensions")
    axes = distinct_axes(dims, x.ndim)
    if sizes is not None and len(sizes) != len(axes):
        raise RuntimeError("When given, dim and shape arguments must have the same length")
    if not axes and signal is not Signal.COMPLEX:
        raise RuntimeError("it must transform at least one axis")
    usual = [x.shape[axis] for axis in axes]
    if signal is Signal.HERMITIAN:
        usual[-1] = 2 * (usual[-1] - 1)
    lengths = usual if sizes is None else [have if n == -1 else n for n, have in zip(sizes, usual, strict=True)]
    if min(lengths, default=1) < 1:
        raise RuntimeError(f"Invalid number of data points ({min(lengths)}) specified")
    return [*zip(axes, lengths, strict=True)]


@composite
def _fft(
    x: Value,
    *,
    sizes: tuple[int, ...] | None,
    dims: tuple[int, ...] | None,
    norm: str | None,
    signal: Signal,
    inverse: bool,
) -> Value:
    """The last of the axes is the one with a Hermitian half. An inverse is the transform between two conjugates."""
    if norm not in _SCALES:
        raise RuntimeError(f'Invalid normalization mode: "{norm}"')
    if x.dtype.is_half:
        raise NotImplementedError(f"Unsupported dtype {x.dtype.name}: cast the input to float32")
    if signal is Signal.REAL and x.dtype.is_complex:
        raise RuntimeError(f"it expects a real input tensor, but got {x.dtype.name}")
    steps, dtype = _axes_and_lengths(x, sizes, dims, signal), float_type(x)
    scale = math.prod(length for _, length in steps) ** -_SCALES[norm][inverse]
    x = x.to(dtype if signal is Signal.REAL else dtypes.complex_of(dtype))
    x, others = cx.conj(x) if inverse else x, steps if signal is Signal.COMPLEX else steps[:-1]
    if signal is Signal.REAL:
        x = _along(_real_dft, x, *steps[-1])
    for axis, length in reversed(others):
        x = _along(_dft, x, axis, length)
    if signal is Signal.HERMITIAN:
        axis, length = steps[-1]
        x = _along(partial(_hermitian_dft, length=length), x, axis, length // 2 + 1)
    x = cx.conj(x) if inverse else x
    return cx.by_parts(lambda part: part * scale, x) if scale != 1 else build.reshape(x, x.shape)


def transform(x: Tensor, sizes: Sizes, dims: Sizes, norm: str | None, signal: Signal, inverse: bool) -> Tensor:
    check_tensors("fft", x)
    sizes, dims = (None if given is None else integers(given) for given in (sizes, dims))
    return _fft(*autocast.widened(x, on="cpu"), sizes=sizes, dims=dims, norm=norm, signal=signal, inverse=inverse)
