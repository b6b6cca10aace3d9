"""The discrete Fourier transform along the last axis, with the negative sign and no scale.

A template takes a row that fits in fast memory and whose length has only small prime factors. A longer one becomes two
batches of short ones, and one with a large prime factor becomes a convolution, by Bluestein's algorithm.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum, auto

from lazygrad.graph import build, dtypes, heavy, pairs
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import hint, product
from lazygrad.graph.pairs import Pair
from lazygrad.graph.routines.base import ItemType, Routine, RoutineCall
from lazygrad.graph.target import Target
from lazygrad.graph.value import Value, where

PRIMES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31)  # that a template writes out a butterfly for
MAX_CPU_POINTS = 4096  # of a row. Two copies of a vector of such rows stay in L2.
MAX_SHARED_BYTES = 96 << 10  # of a block, so that a multiprocessor holds two
FEW_ROWS, LONG_ROW = 4, 512  # a CPU's vectors run across rows, so a few long ones are cut into many


class Signal(StrEnum):
    """What a transform of length `n` reads."""

    COMPLEX = auto()  # n complex numbers. It gives as many.
    REAL = auto()  # n real numbers. It gives the first n // 2 + 1 complex ones, of which the rest are conjugates.
    HERMITIAN = auto()  # such a half, whose ends are real. It gives n real numbers.


def dft(z: Pair) -> Pair:
    return Pair(*_transform(Signal.COMPLEX, z.re.shape[-1], *z))


def real_dft(x: Value) -> Pair:
    return Pair(*_transform(Signal.REAL, x.shape[-1], x))


def hermitian_dft(half: Pair, length: int) -> Value:
    """The imaginary parts of the ends are ignored."""
    return _transform(Signal.HERMITIAN, length, *_with_real_ends(half, length))[0]


def _transform(signal: Signal, length: int, *parts: Value) -> tuple[Value, ...]:
    batch, length = parts[0].shape[:-1], int(length)  # a field is never a symbol
    table = roots(build.iota(length), length, parts[0].dtype).map(lambda x: x.broadcast_to((*batch, length)))
    return Fourier(length, signal)(*parts, *table, batch_axes=len(batch))


def roots(turns: Value, count: int, dtype: DType) -> Pair:
    """`exp(-2 pi i turns / count)` for integers that are not negative.

    The nearest quarter turn is taken out in integers. So the angle keeps its digits, and 1 and i are exact.
    """
    quarters = m.quotient(8 * turns + count, 2 * count)
    angle = (quarters * count - 4 * turns).to(dtype) * (math.pi / (2 * count))
    z = Pair(m.cos(angle), m.sin(angle))
    z = pairs.choose((quarters & 1).eq(0), z, Pair(z.im, -z.re))
    return pairs.choose((quarters & 2).eq(0), z, -z)


def is_end(length: int) -> Value:
    """For each number of a Hermitian half, whether it is its own conjugate."""
    doubled = 2 * build.iota(length // 2 + 1)
    return doubled.eq(0) | doubled.eq(length)


def _with_real_ends(half: Pair, length: int) -> Pair:
    return Pair(half.re, where(is_end(length), 0, half.im))


def is_smooth(length: int) -> bool:
    for prime in PRIMES:
        while length % prime == 0:
            length //= prime
    return length == 1


def shared_length(points: int) -> int:
    """The elements of one part of a row in a GPU's shared memory. Gaps, and an odd total, spread it over the banks."""
    return (points + points // 8 + 1) | 1


@dataclass(frozen=True)
class Fourier(Routine):
    """Its operands are the signal's two parts, or its one if it is real, and then those of the table of `roots`."""

    length: int
    signal: Signal

    name = "fft"
    rereads = (-2, -1)
    writes_together = True

    @property
    def points(self) -> int:
        """The length of the template's complex transform. Real numbers go through it two at a time."""
        return self.length if self.signal is Signal.COMPLEX else self.length // 2

    def results(self, call: RoutineCall) -> list[ItemType]:
        length = self.length // 2 + 1 if self.signal is Signal.REAL else self.length
        return [ItemType((length,), call.operands[0].dtype)] * (1 if self.signal is Signal.HERMITIAN else 2)

    def formula(self, call: RoutineCall) -> list[Value]:
        return self._cut(_by_matrix(self._whole(call)))

    def has_template(self, call: RoutineCall, target: Target) -> bool:
        if self.points < 2 or not is_smooth(self.points) or (self.signal is not Signal.COMPLEX and self.length % 2):
            return False
        if target.runs_threads:
            needed = 4 * shared_length(self.points) * call.operands[0].dtype.itemsize
            return needed <= min(target.shared_bytes, MAX_SHARED_BYTES)
        return self.points <= (LONG_ROW if hint(product(call.batch)) < FEW_ROWS else MAX_CPU_POINTS)

    def fallback(self, call: RoutineCall, target: Target) -> list[Value]:
        if self.signal is not Signal.COMPLEX and self.length % 2 == 0:
            return self._in_pairs(call.operands[:-2], Pair(*call.operands[-2:]))
        z = self._whole(call)
        if self.length == 1:
            return self._cut(z)
        if self.signal is not Signal.COMPLEX:
            return self._cut(dft(z))
        return [*(_in_two_steps(z) if is_smooth(self.length) else _by_convolution(z))]

    def workspace(self, call: RoutineCall, target: Target) -> list[ItemType]:
        """Where blocks have no barriers, each thread keeps two copies of a row in device memory."""
        return [ItemType((4 * (self.points + 1),), call.operands[0].dtype)] if target.emulates_threads else []

    def _in_pairs(self, parts: tuple[Value, ...], table: Pair) -> list[Value]:
        """As the templates do it: by a complex transform of the even samples plus i times the odd ones."""
        last, points = parts[0].ndim - 1, self.points

        def even_and_odd(z: Pair) -> tuple[Pair, Pair]:
            mirrored = z.map(lambda part: build.flip(part, [last])).conj()
            return z + mirrored, (z - mirrored) * _first(table, points + 1)

        def wrapped(part: Value) -> Value:
            return build.concat([part, build.narrow(part, last, 0, 1)], last)

        if self.signal is Signal.HERMITIAN:
            even, odd = even_and_odd(Pair(*parts))
            samples = pairs.side_by_side(dft(_first(even + Pair(-odd.im, odd.re), points)))
            return [build.reshape(samples, (*parts[0].shape[:-1], self.length))]
        packed = Pair(*(build.narrow(parts[0], last, start, points, 2) for start in (0, 1)))
        even, odd = even_and_odd(dft(packed).map(wrapped))
        return [*_with_real_ends((even + Pair(odd.im, -odd.re)).scaled(0.5), self.length)]

    def _whole(self, call: RoutineCall) -> Pair:
        """The signal as `length` complex numbers."""
        parts = call.operands[:-2]
        if self.signal is not Signal.HERMITIAN:
            return Pair(parts[0], parts[1] if self.signal is Signal.COMPLEX else build.zeros_like(parts[0]))
        shape, place = (*call.batch, self.length), build.iota(self.length)
        mirrored = m.minimum(place, self.length - place)
        at = [*(build.positions(shape, axis) for axis in range(len(call.batch))), mirrored]
        z = Pair(*parts).map(lambda part: build.gather(part, at))
        return pairs.choose(mirrored.eq(place), z, z.conj())

    def _cut(self, z: Pair) -> list[Value]:
        """The results, from the transform of `_whole`."""
        if self.signal is Signal.REAL:
            return [*_with_real_ends(_first(z, self.length // 2 + 1), self.length)]
        return [*z] if self.signal is Signal.COMPLEX else [z.re]


def _first(z: Pair, count: int) -> Pair:
    return z.map(lambda part: build.narrow(part, part.ndim - 1, 0, count))


def _outer_roots(rows: int, columns: int, count: int, dtype: DType) -> Pair:
    return roots(build.unsqueeze(build.iota(rows), 1) * build.iota(columns), count, dtype)


def _by_matrix(z: Pair) -> Pair:
    length, batch = z.re.shape[-1], range(z.re.ndim - 1)
    matrix = _outer_roots(length, length, length, z.re.dtype)
    return pairs.product(lambda a, b: heavy.contract(a, [*batch, "j"], b, "jk", [*batch, "k"]), z, matrix)


def _in_two_steps(z: Pair) -> Pair:
    """Cooley and Tukey's split: the row as a matrix that is nearly square, transformed along each axis in turn."""
    *batch, length = z.re.shape
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)

    def turned(z: Pair) -> Pair:
        return z.map(lambda part: build.move_axis(part, len(batch), len(batch) + 1))

    columns = dft(turned(z.map(lambda part: build.reshape(part, (*batch, rows, length // rows)))))
    twisted = columns.map(build.stored) * _outer_roots(length // rows, rows, length, z.re.dtype)
    return turned(dft(turned(twisted))).map(lambda part: build.reshape(build.stored(part), (*batch, length)))


def _by_convolution(z: Pair) -> Pair:
    """Since `2jk = j² + k² - (k - j)²`, the transform is a convolution with a chirp, which any longer one can do."""
    length, dtype = z.re.shape[-1], z.re.dtype
    padded = min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5))

    def chirp(place: Value) -> Pair:
        return roots(m.fmod(place * place, 2 * length), 2 * length, dtype)

    distance = m.minimum(build.iota(padded), padded - build.iota(padded)).to(dtypes.int64)
    response = dft(pairs.choose(distance < length, chirp(distance).conj(), Pair(0, 0))).scaled(1 / padded)
    weights = chirp(build.iota(length)).map(build.stored)
    spectrum = dft((z * weights).map(lambda part: build.pad(part, [(0, padded - length)])))
    return _first(dft((spectrum * response).swapped()).swapped(), length) * weights
