"""Bessel and Airy functions of graph values: a power series near zero, and Hankel's integral or its expansion beyond.

No coefficient is fitted. Each follows from a recurrence or a quadrature rule, with more terms for float64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.value import Value, where

_EULER = 0.5772156649015329


def _by_precision(x: Value, single: int, double: int) -> int:
    return double if x.dtype.itemsize == 8 else single


def _nested(z: Value, ratios: Sequence[float]) -> Value:
    """`1 + r0 z (1 + r1 z (...))`. Unlike the coefficients, their ratios never underflow."""
    total = build.full(z.shape, 1, z.dtype)
    for ratio in reversed(ratios):
        total = 1 + z * ratio * total
    return total


def _series(x: Value, order: int, sign: int, terms: int) -> Value:
    """The power series of I for a `sign` of 1, and of J for -1."""
    total = _nested(x * x * (sign / 4), [1 / (k * (k + order)) for k in range(1, terms)])
    return total * x / 2 if order else total


def _logarithmic_series(x: Value, order: int, sign: int) -> Value:
    """The series of Y times pi / 2 for a `sign` of -1. For 1 it is that of -K at order 0, and of K at order 1."""
    terms = _by_precision(x, 10, 18)
    harmonic = [sum(1 / j for j in range(1, k + 1)) for k in range(terms + 1)]
    weights = [(harmonic[k] + harmonic[k + order]) / 2 - _EULER for k in range(terms)]
    total, z = build.zeros_like(x), x * x * (sign / 4)
    for k in reversed(range(terms)):
        total = weights[k] + z * total / ((k + 1) * (k + 1 + order))
    result = m.log(x / 2) * _series(x, order, sign, terms) - (total * x / 2 if order else total)
    return where(x.eq(0), sign * math.inf, result + sign / x) if order else result


@functools.cache
def _laguerre_rule(power: float, count: int) -> list[tuple[float, float]]:
    """Gauss's nodes, and weights that sum to 1, for the density `t ** power * exp(-t)`. They are constants."""
    k = np.arange(count)
    nodes, vectors = np.linalg.eigh(np.diag(2 * k + power + 1) + np.diag(np.sqrt(k[1:] * (k[1:] + power)), -1))
    return list(zip(nodes.tolist(), (vectors[0] ** 2).tolist(), strict=True))


def _scaled_k_far(x: Value, order: float) -> Value:
    """`exp(x) K(x)` from 2 on."""
    total = build.zeros_like(x)
    for node, weight in _laguerre_rule(order - 0.5, _by_precision(x, 6, 20)):
        total = total + weight * m.exp((order - 0.5) * m.log1p(node / 2 / x))
    return total * m.sqrt(math.pi / 2 / x)


def _waves_far(x: Value, order: float) -> tuple[Value, Value]:
    """J and Y from 4 on: the two parts of Hankel's function."""
    p = q = build.zeros_like(x)
    power, phase = order - 0.5, -(order / 2 + 0.25) * math.pi
    for node, weight in _laguerre_rule(power, _by_precision(x, 6, 20)):
        slope = node / 2 / x
        size, angle = weight * m.exp(power / 2 * m.log1p(slope * slope)), power * m.atan(slope) + phase
        p, q = p + size * m.cos(angle), q + size * m.sin(angle)
    scale, cosine, sine = m.sqrt(2 / math.pi / x), m.cos(x), m.sin(x)
    return scale * (p * cosine - q * sine), scale * (p * sine + q * cosine)


def first_kind(x: Value, order: int) -> Value:
    far = _waves_far(abs(x), order)[0]
    return where(abs(x) < 4, _series(x, order, -1, _by_precision(x, 10, 18)), far * m.sign(x) if order else far)


def second_kind(x: Value, order: int) -> Value:
    return where(x < 4, _logarithmic_series(x, order, -1) * (2 / math.pi), _waves_far(x, order)[1])


def modified_first_kind(x: Value, order: int, scaled: bool) -> Value:
    """I, or `exp(-|x|) I(x)` if it is `scaled`."""
    size, edge = abs(x), _by_precision(x, 10, 20)
    near = _series(x, order, 1, _by_precision(x, 18, 38))
    ratios = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, _by_precision(x, 10, 26))]
    far = _nested(1 / size, ratios) / m.sqrt(math.tau * size)
    far = far * m.sign(x) if order else far
    return where(size < edge, near * m.exp(-size), far) if scaled else where(size < edge, near, far * m.exp(size))


def modified_second_kind(x: Value, order: int, scaled: bool) -> Value:
    """K, or `exp(x) K(x)` if it is `scaled`."""
    near, far = _logarithmic_series(x, order, 1) * (1 if order else -1), _scaled_k_far(x, order)
    return where(x < 2, near * m.exp(x), far) if scaled else where(x < 2, near, far * m.exp(-x))


def airy(x: Value) -> Value:
    """Ai, which away from zero is a Bessel function of order 1/3."""
    terms, cube, root = range(1, _by_precision(x, 11, 18)), x * x * x, m.sqrt(abs(x))
    even, odd = (_nested(cube, [1 / (3 * k * (3 * k + side)) for k in terms]) for side in (-1, 1))
    near = even * (3 ** (-2 / 3) / math.gamma(2 / 3)) - x * odd * (3 ** (-1 / 3) / math.gamma(1 / 3))
    z = abs(x) * root * (2 / 3)
    j, y = _waves_far(z, 1 / 3)
    falling = root / (math.pi * math.sqrt(3)) * _scaled_k_far(z, 1 / 3) * m.exp(-z)
    return where(x > 2.1, falling, where(x < -3.3, root / 2 * (j - y / math.sqrt(3)), near))
