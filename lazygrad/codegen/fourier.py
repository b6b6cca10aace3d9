"""What the templates of a Fourier transform share: its passes over a row, and their butterflies.

The passes are Stockham's. Each reads one copy of the row and writes another, so both ends are in natural order. A real
signal goes through as half as many complex numbers, and one more pass separates the even samples from the odd ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.items import Items
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.graph.pairs import Pair
from lazygrad.graph.routines.fourier import PRIMES, Fourier, Signal
from lazygrad.schedule import terms
from lazygrad.schedule.loop import footprint, pace
from lazygrad.schedule.routines import item_coordinates

Get = Callable[[Index], Pair]
Put = Callable[[Index, Pair], None]


class Pass(NamedTuple):
    """`run(get, put, *point)` for each point of the extents, in any order."""

    extents: tuple[int, ...]
    run: Callable[..., None]


class Transform:
    """The passes of one routine's loop, with no butterfly wider than `widest`, unless it is for a prime."""

    def __init__(self, b: Writer, items: Items, widest: int) -> None:
        assert isinstance(items.routine, Fourier)
        self.b, self.items, self.dtype = b, items, items.operands[0].dtype
        self.length, self.signal, self.points = items.routine.length, items.routine.signal, items.routine.points
        self.parts = len(items.operands) - 2  # of the signal. The table of roots follows them.
        self.passes: list[Pass] = []
        done = 1
        for radix in _radices(self.points, widest):
            self.passes.append(Pass((self.points // (done * radix), done), partial(self._combine, radix, done)))
            done *= radix
        if self.signal is not Signal.COMPLEX:
            place = len(self.passes) if self.signal is Signal.REAL else 0
            self.passes.insert(place, Pass((self.points // 2 + 1,), self._untangle))

    @property
    def reads_across(self) -> bool:
        """Whether, in what it reads, neighbouring rows lie closer together than a row's own elements."""
        places = [(x.buffer, x.offset) for x in terms.accesses(self.items.operands[: self.parts])]
        return self._lies_across(places, self.items.operand_shapes[0])

    @property
    def writes_across(self) -> bool:
        return self._lies_across([store.place for store in self.items.loop.stores], self.items.result_shapes[0])

    def _lies_across(self, places: Sequence[terms.Place], shape: tuple[Index, ...]) -> bool:
        (along,), outer = item_coordinates(shape), self.items.loop.outer
        if not (places and outer and isinstance(along, index.Expr)):
            return False
        _, offset = max(places, key=lambda place: footprint(*place))
        return 0 < pace(offset, outer[-1]) < pace(offset, along)

    def _root(self, turns: Index) -> Pair:
        return Pair(*(self.items.read(ElementEmitter(self.b), self.parts + n, [turns]) for n in (0, 1)))

    def _combine(self, radix: int, done: int, get: Get, put: Put, group: Index, k: Index) -> None:
        """Element `k` of `radix` transforms of length `done` gives as many elements of a longer one."""
        z = [get(group * done + k + n * (self.points // radix)) for n in range(radix)]
        if done > 1:
            step = self.length // (done * radix)
            z[1:] = [_times(self.b, z[n], self._root(k * (n * step))) for n in range(1, radix)]
        for n, result in enumerate(_butterfly(self.b, z)):
            put((group * radix + n) * done + k, result)

    def _untangle(self, get: Get, put: Put, k: Index) -> None:
        """Between a real signal's spectrum and that of its samples in pairs. Elements `k` and `-k` go together."""
        is_last, opposite = self.signal is Signal.REAL, self.points - k
        near, far = get(k), get(opposite % self.points if is_last else opposite)
        if is_last:
            near, far = near.scaled(0.5), far.scaled(0.5)
        even = Pair(near.re + far.re, near.im - far.im)
        gap = Pair(near.im + far.im, far.re - near.re) if is_last else Pair(-near.im - far.im, near.re - far.re)
        odd = _times(self.b, gap, self._root(k))
        put(k, even + odd)
        put(opposite, Pair(even.re - odd.re, odd.im - even.im))


def _radices(points: int, widest: int) -> list[int]:
    """As few factors as a greedy choice gives, and then as even as can be."""

    def factors(most: int) -> list[int]:
        found, left = [], points
        while left > 1:
            found.append(max(n for n in (*range(2, most + 1), *PRIMES) if left % n == 0))
            left //= found[-1]
        return found

    return min(map(factors, range(2, widest + 1)), key=len)


def _times(b: Writer, z: Pair, w: Pair) -> Pair:
    return Pair(b.op(Op.FMA, z.re, w.re, -(z.im * w.im)), b.op(Op.FMA, z.re, w.im, z.im * w.re))


def _rotated(b: Writer, z: Pair, turns: int, count: int) -> Pair:
    """`z * exp(-2 pi i turns / count)`."""
    if 4 * turns % count:
        return _times(b, z, Pair(math.cos(math.tau * turns / count), -math.sin(math.tau * turns / count)))
    for _ in range(4 * turns // count):
        z = Pair(z.im, -z.re)
    return z


def _butterfly(b: Writer, z: Sequence[Pair]) -> list[Pair]:
    """The transform of a few registers."""
    count = len(z)
    if count == 2:
        return [z[0] + z[1], z[0] - z[1]]
    if count in PRIMES:
        return _odd_butterfly(b, z)
    ways = next(n for n in (4, *PRIMES) if count % n == 0 and n < count)
    inner = [_butterfly(b, z[n::ways]) for n in range(ways)]
    outer = [
        _butterfly(b, [_rotated(b, x[k], n * k, count) for n, x in enumerate(inner)]) for k in range(count // ways)
    ]
    return [column[n] for n in range(ways) for column in outer]


def _odd_butterfly(b: Writer, z: Sequence[Pair]) -> list[Pair]:
    """Elements `j` and `-j` meet the same cosines and opposite sines, which halves the products twice over."""
    count, half = len(z), range(1, len(z) // 2 + 1)
    sums, gaps = [z[j] + z[-j] for j in half], [z[j] - z[-j] for j in half]

    def weighted(start: Pair | None, parts: list[Pair], wave: Callable[[float], float], k: int) -> Pair:
        for j, x in enumerate(parts, 1):
            w = wave(math.tau * j * k / count)
            start = Pair(b.op(Op.FMA, x.re, w, start.re), b.op(Op.FMA, x.im, w, start.im)) if start else x.scaled(w)
        assert start
        return start

    results = [sum(sums, z[0])] * count
    for k in half:
        even, odd = weighted(z[0], sums, math.cos, k), weighted(None, gaps, math.sin, k)
        results[k], results[-k] = Pair(even.re + odd.im, even.im - odd.re), Pair(even.re - odd.im, even.im + odd.re)
    return results


def in_order(b: Writer, step: Pass, get: Get, put: Put, *point: Index) -> None:
    """A whole pass, by one thread."""
    if len(point) == len(step.extents):
        return step.run(get, put, *point)
    with b.loop("k", step.extents[len(point)]) as k:
        in_order(b, step, get, put, *point, k)
