"""Fourier transforms on a CPU. Each lane of a vector has a row of its own, so the passes need no shuffles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from lazygrad.codegen.builder import Val
from lazygrad.codegen.cpu import registers
from lazygrad.codegen.cpu.loops import vectors
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.fourier import Transform, in_order
from lazygrad.codegen.ir import Array
from lazygrad.codegen.items import Items
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.index import Expr, Index, ceildiv, round_up
from lazygrad.graph.pairs import Pair
from lazygrad.schedule.loop import Loop, count

TASK_POINTS = 1024  # of each lane
TILE = 256  # elements of each row that are transposed at a time, in L1


@dataclass
class _Copy:
    """A vector of rows in scratch memory. It has a vector for each real number, and a complex one takes two."""

    b: Writer
    array: Array
    lanes: int

    def load(self, place: Index) -> Val:
        return self.b.load(self.array, place * self.lanes + self.b.lane(self.lanes))

    def store(self, place: Index, value: Val) -> None:
        self.b.store(self.array, place * self.lanes + self.b.lane(self.lanes), value)

    def get(self, k: Index) -> Pair:
        return Pair(self.load(2 * k), self.load(2 * k + 1))

    def put(self, k: Index, z: Pair) -> None:
        self.store(2 * k, z.re)
        self.store(2 * k + 1, z.im)


@dataclass
class _Rows:
    """The rows of one vector: those from `first` on, of the variables. At the end there are fewer than lanes."""

    items: Items
    start: ElementEmitter
    variables: tuple[Expr, ...]
    first: Index
    tile: Array
    lanes: int

    def side_by_side(self) -> ElementEmitter:
        row = self.first + self.start.writer.lane(self.lanes)
        return self.start.at(self.variables, row, (count(self.variables) - 1 - row,))

    def one_by_one(self) -> Iterator[tuple[Index, ElementEmitter]]:
        with self.start.writer.loop(
            "row", self.lanes, index.minimum(count(self.variables) - self.first, self.lanes)
        ) as n:
            yield n, self.start.at(self.variables, self.first + n)

    def tiles(self, length: Index) -> Iterator[tuple[Index, Index]]:
        """The start and the length of each tile."""
        with self.start.writer.loop("tile", ceildiv(length, TILE)) as n:
            yield n * TILE, index.minimum(length - n * TILE, TILE)

    def in_tile(self, part: int, row: Index, place: Index) -> Index:
        return (part * self.lanes + row) * (TILE + self.lanes) + place  # the gap keeps rows out of one set of L1

    def read(self, copy: _Copy, transform: Transform) -> None:
        b, items, lanes = copy.b, self.items, self.lanes
        (length,), parts = items.operand_shapes[0], range(transform.parts)
        if transform.reads_across:
            with b.loop("j", length) as j:
                for part in parts:
                    copy.store(j * len(parts) + part, items.read(self.side_by_side(), part, [j]))
            return
        for start, size in self.tiles(length):
            for n, row in self.one_by_one():
                for j, mask in vectors(b, "j", TILE, lanes, size):
                    for part in parts:
                        b.store(self.tile, self.in_tile(part, n, j), items.read(row, part, [start + j], mask))
            with b.loop("square", TILE // lanes, ceildiv(size, lanes)) as square:
                for part in parts:
                    lines = [self.in_tile(part, n, square * lanes + b.lane(lanes)) for n in range(lanes)]
                    for n, x in enumerate(registers.transposed(b, [b.load(self.tile, line) for line in lines])):
                        copy.store((start + square * lanes + n) * len(parts) + part, x)

    def write(self, copy: _Copy, transform: Transform) -> None:
        b, items, lanes = copy.b, self.items, self.lanes
        (length,), parts = items.result_shapes[0], range(len(items.result_shapes))
        if transform.writes_across:
            with b.loop("j", length) as j:
                items.write(self.side_by_side(), [j], {part: copy.load(j * len(parts) + part) for part in parts})
            return
        for start, size in self.tiles(length):
            with b.loop("square", TILE // lanes, ceildiv(size, lanes)) as square:
                for part in parts:
                    columns = [copy.load((start + square * lanes + n) * len(parts) + part) for n in range(lanes)]
                    for n, x in enumerate(registers.transposed(b, columns)):
                        b.store(self.tile, self.in_tile(part, n, square * lanes + b.lane(lanes)), x)
            for line, row in self.one_by_one():
                for j, mask in vectors(b, "j", TILE, lanes, size):
                    items.write(row, [start + j], {x: b.load(self.tile, self.in_tile(x, line, j)) for x in parts}, mask)


def write_fourier(b: Writer, loop: Loop) -> None:
    items = Items(loop)
    transform = Transform(b, items, 16 if b.target.vector_registers >= 32 else 10)
    lanes, dtype = b.target.vector_bytes // transform.dtype.itemsize, transform.dtype
    length = 2 * round_up(transform.points + 1, lanes) * lanes
    source, target = (_Copy(b, b.array("rows", dtype, "scratch", length, 64), lanes) for _ in range(2))
    tile = b.array("tile", dtype, "scratch", 2 * lanes * (TILE + lanes), 64)
    cut = len(loop.outer) - 1 if transform.reads_across or transform.writes_across else 0
    others, variables = loop.outer[:cut], loop.outer[cut:]
    groups, each = ceildiv(count(variables), lanes), max(TASK_POINTS // transform.points, 1)
    total = count(others) * groups
    task, _ = b.launch(ceildiv(total, each))
    with b.loop("group", each, index.minimum(total - task * each, each)) as n:
        group = b.guarded(task * each + n, total)
        rows = _Rows(
            items, ElementEmitter(b).at(others, group // groups), variables, group % groups * lanes, tile, lanes
        )
        rows.read(source, transform)
        for step in transform.passes:
            in_order(b, step, source.get, target.put)
            source, target = target, source
        rows.write(source, transform)
