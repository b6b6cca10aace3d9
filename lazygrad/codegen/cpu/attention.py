"""Attention and its gradients on a CPU.

A task has a panel of rows, one in each lane, so a softmax needs no sum across lanes. Keys and values are read where
they lie, a scalar at a time, and only the panel's own operands and its results are transposed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.attention import Attention
from lazygrad.codegen.cpu import registers
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.ir import Array, Reg
from lazygrad.codegen.product import fetch
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.dtypes import float32
from lazygrad.graph.index import Index, ceildiv, minimum, round_up
from lazygrad.graph.ops import Op
from lazygrad.schedule.loop import Loop, count
from lazygrad.schedule.tuning.operands import Operand

HEIGHT = 6  # of a register tile: keys when it scores, and features when it sums
UNITS = 16  # such tiles of keys that are weighed together
KEYS = HEIGHT * UNITS

Reader = Callable[[Index, Index], Reg]  # from a key and a feature


def write_attention(b: Writer, loop: Loop) -> None:
    _Panel(b, Attention(loop)).write()


class _Panel:
    def __init__(self, b: Writer, attention: Attention) -> None:
        self.b, self.attention, self.lanes = b, attention, b.target.vector_bytes // 4
        needed = ceildiv(index.high(attention.row.extent), self.lanes)
        self.vectors = min(b.target.vector_registers // 8, needed)
        self.rows = self.vectors * self.lanes
        panels = ceildiv(attention.row.extent, self.rows)
        which, panel = index.unflatten(b.launch(attention.batches * panels)[0], (attention.batches, panels))
        self.batch, self.top = ElementEmitter(b).at(attention.loop.roles.batch, which), panel * self.rows
        self.own = {x: self.lines("own", self.padded(x)) for x in attention.own}
        self.scores = {term: self.lines("scores", KEYS) for term in attention.scores}
        self.weights = [self.lines("weights", KEYS) for _ in attention.mixes]
        self.sums = [self.lines("sums", self.padded(x)) for x in attention.values]
        vectors = range(self.vectors if attention.softmax else 0)
        self.peaks = [b.variable("peak", b.const(-math.inf, float32, self.lanes)) for _ in vectors]
        self.totals = [b.variable("total", b.const(0, float32, self.lanes)) for _ in vectors]

    def padded(self, operand: Operand) -> int:
        return round_up(index.high(count(operand.summed)), self.lanes)

    def lines(self, name: str, lines: int) -> Array:
        """A scratch array of lines, each with an element for each row of the panel."""
        return self.b.array(name, float32, "scratch", lines * self.rows)

    def slot(self, line: Index, vector: Index) -> Index:
        return line * self.rows + vector * self.lanes + self.b.lane(self.lanes)

    def write(self) -> None:
        b, attention = self.b, self.attention
        for operand, array in self.own.items():
            self.transpose(operand, array)
        for sums in self.sums:
            with b.loop("i", sums.length // self.lanes) as i:
                b.store(sums, i * self.lanes + b.lane(self.lanes), b.const(0, float32, self.lanes))
        first, units = attention.visibility.tiles(self.batch, self.top, self.rows, HEIGHT)
        with b.loop("step", ceildiv(attention.key.extent, KEYS), ceildiv(units, UNITS)) as step:
            left = b.name(b.index((first + step * UNITS) * HEIGHT), attention.key.extent)
            keys = minimum(minimum((units - step * UNITS) * HEIGHT, KEYS), attention.key.extent - left)
            keys = b.name(b.index(keys), KEYS + 1)
            readers = {x: self.reader(x, left, keys) for x in attention.streamed}
            for term, (own, other) in attention.scores.items():
                self.score(self.scores[term], own, readers[other], keys)
            fades = self.weigh(left, keys)
            for sums, weights, values in zip(self.sums, self.weights, attention.values, strict=True):
                self.mix(sums, weights, readers[values], keys, fades)
        self.finish()

    def transpose(self, operand: Operand, array: Array) -> None:
        b, lanes = self.b, self.lanes
        with b.loop("vector", self.vectors) as vector, b.loop("k", self.padded(operand) // lanes) as k:
            places = (b.clamped(self.top + vector * lanes + n, self.attention.row.extent) for n in range(lanes))
            square = [b.splat(fetch(operand, self.batch, x, k * lanes + b.lane(lanes), float32), lanes) for x in places]
            for n, value in enumerate(registers.transposed(b, square)):
                b.store(array, self.slot(k * lanes + n, vector), value)

    def reader(self, operand: Operand, left: Index, keys: Index) -> Reader:
        """A reader of a tile of keys: in place if it is float32, and otherwise from a converted copy."""
        b, width = self.b, self.padded(operand)
        if operand.access and operand.term.dtype is float32:
            return lambda key, k: self.batch.at(operand.free, left + key).at(operand.summed, k).value(operand.term)
        tile = b.array("tile", float32, "scratch", KEYS * width)
        with b.loop("key", KEYS, keys) as key, b.loop("k", width // self.lanes) as k:
            along = k * self.lanes + b.lane(self.lanes)
            value = fetch(operand, self.batch, b.guarded(left + key, count(operand.free)), along, float32)
            b.store(tile, key * width + along, value)
        return lambda key, k: b.load(tile, key * width + k)

    def score(self, scores: Array, own: Operand, read: Reader, keys: Index) -> None:
        b, depth, array = self.b, index.high(count(own.summed)), self.own[own]
        zeros = [[b.const(0, float32, self.lanes)] * self.vectors] * HEIGHT
        with b.loop("unit", UNITS, ceildiv(keys, HEIGHT)) as unit:
            lines = [b.name(b.index(minimum(unit * HEIGHT + n, keys - 1)), KEYS) for n in range(HEIGHT)]
            tile = registers.multiply(
                b, zeros, lambda n, k: read(lines[n], k), lambda v, k: b.load(array, self.slot(k, v)), depth, depth
            )
            self.store(scores, unit * HEIGHT, tile)

    def store(self, array: Array, first: Index, tile: registers.Tile) -> None:
        for n, line in enumerate(tile):
            for vector, value in enumerate(line):
                self.b.store(array, self.slot(first + n, vector), value)

    def row(self, start: ElementEmitter, vector: int) -> ElementEmitter:
        extent, place = self.attention.row.extent, self.top + vector * self.lanes + self.b.lane(self.lanes)
        return start.at([self.attention.row], place, () if index.divides(self.rows, extent) else (extent - 1 - place,))

    def elements(self, left: Index, keys: Index) -> Iterator[tuple[ElementEmitter, int, Index]]:
        """For each key and each vector of rows: its point with the scores given, the vector, and its slot."""
        b, attention = self.b, self.attention
        with b.loop("key", KEYS, keys) as key:
            place = b.guarded(left + key, attention.key.extent)
            for vector in range(self.vectors):
                point = self.row(attention.start(self.batch), vector).at([attention.key], place)
                for term, scores in self.scores.items():
                    point.give(term, b.load(scores, self.slot(key, vector)))
                yield point, vector, self.slot(key, vector)

    def weigh(self, left: Index, keys: Index) -> list[Reg]:
        """Turn scores into weights. With a softmax, it returns the factors that rescale the earlier sums."""
        b, attention, old = self.b, self.attention, [self.b.read(x) for x in self.peaks]
        for point, vector, slot in self.elements(left, keys):
            values = [b.splat(point.value(term), self.lanes) for term in attention.weights]
            for weights, value in zip(self.weights, values, strict=True):
                b.store(weights, slot, value)
            if attention.softmax:  # a NaN reaches the result through its own weight
                peak = self.peaks[vector]
                b.assign(peak, b.select(b.read(peak) < values[0], values[0], b.read(peak)))
        if not attention.softmax:
            return []
        shifts = [b.select(b.op(Op.EQ, b.read(x), -math.inf), 0, b.read(x)) for x in self.peaks]
        fades = [attention.exp(b, x - shift) for x, shift in zip(old, shifts, strict=True)]
        added = [b.variable("added", b.const(0, float32, self.lanes)) for _ in fades]
        for point, vector, slot in self.elements(left, keys):
            weight = attention.exp(b, b.load(self.weights[0], slot) - shifts[vector])
            b.assign(added[vector], b.read(added[vector]) + weight)
            b.store(self.weights[0], slot, weight * point.value(attention.factor[0]) if attention.factor else weight)
        for total, fade, more in zip(self.totals, fades, added, strict=True):
            b.assign(total, compute(b, Op.FMA, (b.read(total), fade, b.read(more)), float32))
        return fades

    def mix(self, sums: Array, weights: Array, read: Reader, keys: Index, fades: list[Reg]) -> None:
        b, (whole, rest) = self.b, divmod(index.high(self.attention.feature.extent), HEIGHT)

        def add(first: Index, height: int) -> None:
            zeros = [[b.const(0, float32, self.lanes)] * self.vectors] * height
            tile = registers.multiply(
                b, zeros, lambda n, k: read(k, first + n), lambda v, k: b.load(weights, self.slot(k, v)), keys, KEYS
            )
            for n, line in enumerate(tile):
                for vector, value in enumerate(line):
                    earlier = b.load(sums, self.slot(first + n, vector))
                    line[vector] = b.op(Op.FMA, earlier, fades[vector], value) if fades else earlier + value
            self.store(sums, first, tile)

        if whole:
            with b.loop("unit", whole) as unit:
                add(unit * HEIGHT, HEIGHT)
        if rest:
            add(whole * HEIGHT, rest)

    def finish(self) -> None:
        b, attention, lanes = self.b, self.attention, self.lanes
        extent, features = attention.row.extent, attention.feature.extent
        b.comment("epilogue")
        for vector, (peak, total) in enumerate(zip(self.peaks, self.totals, strict=True)):
            row = self.row(self.batch, vector)
            share = attention.give_statistics(row, b.read(peak), b.read(total))
            with b.when(b.holds((extent - 1 - self.top - vector * lanes,))):
                row.store(attention.per_row)
            with b.loop("k", features) as k:
                b.store(self.sums[0], self.slot(k, vector), b.load(self.sums[0], self.slot(k, vector)) * share)
        turned = [b.array("turned", float32, "scratch", lanes * lanes) for _ in self.sums]
        with b.loop("vector", self.vectors) as part, b.loop("k", ceildiv(features, lanes)) as k:
            for sums, array in zip(self.sums, turned, strict=True):
                square = [b.load(sums, self.slot(k * lanes + n, part)) for n in range(lanes)]
                for n, value in enumerate(registers.transposed(b, square)):
                    b.store(array, n * lanes + b.lane(lanes), value)
            with b.loop("i", lanes, minimum(extent - self.top - part * lanes, lanes)) as i:
                along = k * lanes + b.lane(lanes)
                point = self.batch.at([attention.row], b.guarded(self.top + part * lanes + i, extent))
                point = point.at([attention.feature], along, (features - 1 - along,))
                attention.finish(point, [b.load(array, i * lanes + b.lane(lanes)) for array in turned])
