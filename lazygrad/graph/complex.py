"""Constructors for the primitives that take complex values apart and put them together."""

from __future__ import annotations

from collections.abc import Callable

from lazygrad.graph import build, dtypes
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, broadcast_shapes, elementwise, where


def real(z: Value) -> Value:
    return Value(Op.REAL, (z,), (), z.shape, z.dtype.to_real()) if z.dtype.is_complex else z


def imag(z: Value) -> Value:
    return Value(Op.IMAG, (z,), (), z.shape, z.dtype.to_real()) if z.dtype.is_complex else build.zeros_like(z)


def conj(z: Value) -> Value:
    return Value(Op.CONJ, (z,), (), z.shape, z.dtype) if z.dtype.is_complex else z


def from_parts(re: Value, im: Value) -> Value:
    """`re + i im`, for parts of one dtype that broadcast."""
    shape = broadcast_shapes(re.shape, im.shape)
    return Value(Op.COMPLEX, (re.broadcast_to(shape), im.broadcast_to(shape)), (), shape, dtypes.complex_of(re.dtype))


def as_real(z: Value) -> Value:
    """The two parts along a new last axis."""
    return Value(Op.AS_REAL, (z,), (), (*z.shape, 2), z.dtype.to_real())


def as_complex(x: Value) -> Value:
    """The inverse of `as_real`."""
    return Value(Op.AS_COMPLEX, (x,), (), x.shape[:-1], dtypes.complex_of(x.dtype))


def by_parts(function: Callable[[Value], Value], z: Value) -> Value:
    """A real function of each part of `z`, or of `z` itself if that is real."""
    return from_parts(function(real(z)), function(imag(z))) if z.dtype.is_complex else function(z)


def magnitude(z: Value) -> Value:
    """The absolute value of a real or a complex number. Its gradient at zero is zero."""

    def gradient(g: Value, _: Value, re: Value, im: Value) -> list[Value]:
        size = _nonzero_hypot(re, im)
        return [g * (re / size), g * (im / size)]

    if not z.dtype.is_complex:
        return abs(z)
    re, im = real(z), imag(z)
    return build.with_gradient(elementwise(Op.HYPOT, re, im), gradient, re, im)


def direction(z: Value) -> Value:
    """`z / |z|` for a complex `z`, and zero at zero."""
    size = _nonzero_hypot(real(z), imag(z))
    return where(z.eq(0), 0, by_parts(lambda part: part / size, z))


def _nonzero_hypot(re: Value, im: Value) -> Value:
    """1 at the origin, where a division by it, and its own gradient, would be NaN."""
    return elementwise(Op.HYPOT, where(re.eq(0) & im.eq(0), 1, re), im)
