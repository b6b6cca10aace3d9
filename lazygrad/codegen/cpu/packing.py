"""Copies slabs of a product's operands into the order that the register tile reads them in."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from lazygrad.codegen.cpu import registers
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.ir import Array, Reg
from lazygrad.codegen.product import fetch
from lazygrad.graph import dtypes, index
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Index, ceildiv, power_of_two, round_up
from lazygrad.graph.ops import Op
from lazygrad.schedule.loop import count
from lazygrad.schedule.tuning.operands import Operand

AHEAD = 8  # words that are asked for before they are packed


@dataclass(frozen=True)
class Slab:
    """Part of an operand's summed axis, in words. A word is an element, or an int32 with two neighbouring bfloat16s."""

    batch: ElementEmitter
    operand: Operand
    word: DType
    front: Index
    depth: Index
    most: int  # that the depth can be

    @property
    def in_pairs(self) -> bool:
        return self.operand.term.dtype.is_floating_point and not self.word.is_floating_point

    def fetch(self, free: Index, k: Index) -> Reg:
        b, k = self.batch.writer, self.front + k
        if not self.in_pairs:
            return b.splat(fetch(self.operand, self.batch, free, k, self.word), b.width(free, k))
        lanes = b.width(free, k)
        if b.width(k) > 1:
            halves = b.splat(self._half(free, 2 * b.at_lane(k, 0) + b.lane(2 * lanes)), 2 * lanes)
            return b.let(Op.BITCAST, (halves,), self.word, lanes)
        low, high = (b.cast(b.bitcast(self._half(free, 2 * k + n), dtypes.int16), self.word) for n in range(2))
        return b.splat(low & 0xFFFF | high << 16, lanes)

    def _half(self, free: Index, k: Index) -> Reg:
        return fetch(self.operand, self.batch, free, k, self.operand.term.dtype)

    def pack(self, array: Array, first: Index, groups: Index, most: int, size: int, pitch: int) -> None:
        """Groups of `size` lines from `first` on, `pitch` apart. In each, the lines' words take turns."""
        b = self.batch.writer
        lanes = b.target.vector_bytes // self.word.itemsize
        if self.operand.along_sum and size % lanes == 0:
            with b.loop("group", most, groups) as group, b.loop("vector", size // lanes) as vector:  # noqa: SIM117
                with b.loop("k", ceildiv(self.most, lanes), ceildiv(self.depth, lanes)) as k:
                    start = first + group * size + vector * lanes
                    square = [self.fetch(start + n, k * lanes + b.lane(lanes)) for n in range(lanes)]
                    for n, value in enumerate(registers.transposed(b, square)):
                        b.store(array, group * pitch + (k * lanes + n) * size + vector * lanes + b.lane(lanes), value)
            return
        width, extent = min(lanes, power_of_two(size)), count(self.operand.free)
        reach = (most - 1) * size + round_up(size, width)
        for is_inside in (True, False) if size % width and index.high(extent) >= reach else (False,):
            room = extent - reach - first
            with b.when(b.holds((room,) if is_inside else (-1 - room,)) if size % width else None):
                start = b.guarded(first, extent - reach + 1) if is_inside else first  # which spares the masks
                with b.loop("k", self.most, self.depth) as k:
                    for group in range(most) if is_inside else self._each(most, groups):
                        self._copy_group(array, start + group * size, group * pitch + k * size, k, size, width)

    def _each(self, most: int, groups: Index) -> Iterator[Index]:
        with self.batch.writer.loop("group", most, groups) as group:
            yield group

    def _copy_group(self, array: Array, first: Index, slot: Index, k: Index, size: int, width: int) -> None:
        """What runs over the end of the group is overwritten by the next `k`."""
        b = self.batch.writer
        if size % width == 0:
            for start in range(0, size, 16):
                self.request(first + start, k + AHEAD)
        for start in range(0, size, width):
            b.store(array, slot + start + b.lane(width), self.fetch(first + start + b.lane(width), k))

    def copy_lines(self, array: Array, first: Index, lines: int, pitch: int) -> None:
        b = self.batch.writer
        lanes = b.target.vector_bytes // self.word.itemsize
        with b.loop("line", lines) as line, b.loop("k", ceildiv(self.most, lanes), ceildiv(self.depth, lanes)) as k:
            along = k * lanes + b.lane(lanes)
            b.store(array, line * pitch + along, self.fetch(first + line, along))

    def request(self, free: Index, k: Index) -> None:
        """Bring a word into cache. Short runs lie too far apart for the hardware to foresee them."""
        if not self.operand.along_sum:
            self.prefetch(free, k)

    def prefetch(self, free: Index, k: Index) -> None:
        b, operand, access = self.batch.writer, self.operand, self.operand.access
        if access is None:
            return
        k = (k + self.front) * (1 + self.in_pairs)
        for summed in [k, k + 1] if self.in_pairs and not operand.along_sum else [k]:
            point = self.batch.at(operand.summed, summed).at(operand.free, free)
            b.prefetch(access.buffer, point.index(access.offset))
