"""From a key to numbers of a distribution, as graph values."""

from __future__ import annotations

import math

from lazygrad.graph import build, dtypes
from lazygrad.graph import complex as cx
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import DType
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Shape, Value, elementwise, where

LARGEST = (1 << 63) - 1
DIGITS = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24, dtypes.float64: 53}
_SHUFFLE_ROUNDS = 48


def _other(key: Value) -> Value:
    """A second key, for a call that needs more than two words for each element."""
    return key ^ 0x5851F42D4C957F2D


def natural(shape: Shape, key: Value) -> Value:
    """Uniform int64s from 0 to `LARGEST`."""
    high, low = (build.random_bits(shape, key, word).to(dtypes.int64) for word in (0, 1))
    return (high & 0x7FFFFFFF) << 32 | low & 0xFFFFFFFF


def uniform(shape: Shape, key: Value, dtype: DType, word: int = 0) -> Value:
    """Uniform draws in [0, 1), of only as many binary digits as the dtype has, so that none rounds up to 1."""
    if dtype.is_complex:
        return cx.from_parts(*(uniform(shape, key, dtype.to_real(), part) for part in (0, 1)))
    if not dtype.is_floating_point:
        raise NotImplementedError(f"the dtype must be floating point, not {dtype.name}")
    bits = natural(shape, _other(key) if word else key) if dtype.itemsize == 8 else build.random_bits(shape, key, word)
    steps = 1 << DIGITS[dtype]
    return ((bits & steps - 1).to(dtypes.widened(dtype)) * (1 / steps)).to(dtype)


def exponential(shape: Shape, key: Value, dtype: DType) -> Value:
    """Exponential draws with rate 1, in the widened dtype. None is 0 or infinite."""
    wide = dtypes.widened(dtype)
    return -m.log1p(-elementwise(Op.MAX, uniform(shape, key, wide), 0.5 ** (DIGITS[wide] + 1)))


def normal(shape: Shape, key: Value, dtype: DType) -> Value:
    """Standard normal, in the widened dtype, by the Box-Muller transform."""
    radius, turn = (uniform(shape, key, dtypes.widened(dtype).to_real(), word) for word in (0, 1))
    if dtype.is_complex:  # each part has half of the variance
        radius = m.sqrt(-m.log(1 - radius))
        return cx.from_parts(radius * m.cos(turn * math.tau), radius * m.sin(turn * math.tau))
    return m.sqrt(-2 * m.log(1 - radius)) * m.cos(turn * math.tau)


def permutation(count: int, key: Value) -> Value:
    """A swap-or-not shuffle, in which each element finds its place alone, so that nothing is sorted.

    A round pairs `x` with `pivot - x`, and a hash of the pair decides whether the two trade places.
    """
    size = max(count, 1)
    dtype = dtypes.int32 if count < 1 << 31 else dtypes.int64
    pivots = build.stored(elementwise(Op.REM, natural((_SHUFFLE_ROUNDS,), key), size).to(dtype))
    salts = build.stored(build.random_bits((_SHUFFLE_ROUNDS,), _other(key)))
    x = build.iota(count).to(dtype)
    for i in range(_SHUFFLE_ROUNDS):
        partner = build.narrow(pivots, 0, i, 1) - x
        partner = where(partner < 0, partner + size, partner)
        mixed = (elementwise(Op.MAX, x, partner).to(dtypes.int32) ^ build.narrow(salts, 0, i, 1)) * 0x7FEB352D
        x = where((mixed ^ mixed >> 15) * 0x2C1B3C6D < 0, partner, x)
    return x
