"""Attention with tiles that the threads fetch themselves: on mma.sync, or on plain arithmetic units."""

from __future__ import annotations

from abc import ABC, abstractmethod

from lazygrad.codegen import ir
from lazygrad.codegen.gpu import warps
from lazygrad.codegen.gpu.flash import Attention, Rows
from lazygrad.codegen.gpu.loops import block_size
from lazygrad.codegen.point import Point
from lazygrad.codegen.product import fetch
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Index, ceildiv
from lazygrad.graph.ops import Op
from lazygrad.schedule.loop import Loop, count
from lazygrad.schedule.operands import Operand


def write_attention(b: Writer, loop: Loop) -> None:
    attention = Attention(loop)
    (_OnTensorCores if attention.dtype.is_half and b.target.has_mma else _Plain)(b, attention).write()


def _depth(operand: Operand) -> int:
    return -(-index.high(count(operand.summed)) // 16) * 16


class _Template(ABC):
    dtype: DType  # of the tiles in shared memory
    keys: int  # of a tile

    def __init__(self, b: Writer, attention: Attention) -> None:
        self.b, self.attention, self.threads = b, attention, block_size(b, 128)
        self.rows = self.threads // 2
        down = ceildiv(attention.row.extent, self.rows)
        block, self.thread = b.launch(attention.batches * down, self.threads)
        which, tile = index.unflatten(block, (attention.batches, down))
        self.batch = Point(b).at(attention.loop.roles.batch, which)
        self.top = b.name(b.index(down - 1 - tile), down) * self.rows  # under a causal mask the last take longest
        self.tiles: dict[Operand, ir.Array] = {}

    @abstractmethod
    def score(self, rows: Rows, scores: ir.Array, own: Operand, other: Operand) -> None: ...

    @abstractmethod
    def mix(self, rows: Rows, sums: ir.Array, weights: ir.Array, values: Operand) -> None: ...

    def pitch(self, operand: Operand) -> int:
        """Lines are padded, so that neighbouring ones fall in different banks."""
        return _depth(operand) + 16 // self.dtype.itemsize

    def load(self, operand: Operand, first: Index, lines: int) -> None:
        """A tile, with zeros past its edges."""
        b, lanes, depth = self.b, 16 // self.dtype.itemsize, _depth(operand)
        if operand not in self.tiles:
            self.tiles[operand] = b.array("tile", self.dtype, "shared", lines * self.pitch(operand))
        runs = lines * depth // lanes
        with b.loop("i", -(-runs // self.threads), unrolled=runs <= 8 * self.threads) as i:
            run = i * self.threads + self.thread
            line, along = index.unflatten(run * lanes + b.lane(lanes), (lines, depth))
            with b.when(b.holds((runs - 1 - run,))):
                value = fetch(operand, self.batch, first + line, along, self.dtype)
                value = b.select(b.holds((count(operand.free) - 1 - first - line,)), value, 0)
                b.store(self.tiles[operand], line * self.pitch(operand) + along, value)

    def write(self) -> None:
        b, attention, visibility = self.b, self.attention, self.attention.visibility
        rows = Rows(attention, self.batch, self.top + self.thread // 32 * 16, self.thread, self.keys)
        first, steps = visibility.tiles(self.batch, self.top, self.rows, self.keys)
        tiles = ceildiv(attention.key.extent, self.keys)
        with b.loop("step", tiles, steps) as step:
            left = b.name(b.index(first + step), tiles) * self.keys
            for operand in attention.streamed:
                self.load(operand, left, self.keys)
            b.barrier()
            for term, scores in rows.scores.items():
                with b.loop("i", scores.length, unrolled=True) as i:
                    b.store(scores, i, b.const(0, scores.dtype))
                self.score(rows, scores, *attention.scores[term])
            weights = rows.weigh(left, visibility.sees_all(self.batch, self.top, self.rows, left, self.keys))
            for mix in zip(rows.sums, weights, attention.values, strict=True):
                self.mix(rows, *mix)
            b.barrier()
        rows.finish()


class _OnTensorCores(_Template):
    def __init__(self, b: Writer, attention: Attention) -> None:
        super().__init__(b, attention)
        self.dtype = attention.dtype

        def fits(keys: int) -> bool:
            lines = [(self.rows, x) for x in attention.own] + [(keys, x) for x in attention.streamed]
            nbytes = sum(2 * n * self.pitch(operand) for n, operand in lines)
            return attention.registers(keys) <= 160 and nbytes <= b.target.shared_bytes - 1024

        self.keys = next(filter(fits, (64, 32)), 16)
        self.left, self.right = (b.array(name, dtypes.int32, "private", 4) for name in "ab")
        for operand in attention.own:
            self.load(operand, self.top, self.rows)

    def hold(self, fragments: ir.Array, operand: Operand, line: Index, along: Index, order: str) -> None:
        """A square of 16, whose second quarter lies "below" or "beside" the first, or is below and "turned"."""
        quarter = self.thread % 32 // 8
        down, across = (quarter // 2, quarter % 2) if order == "beside" else (quarter % 2, quarter // 2)
        slot = (line + down * 8 + self.thread % 8) * self.pitch(operand) + along + across * 8
        warps.load_matrices(
            self.b, fragments, 0, self.b.shared_address(self.tiles[operand]) + slot * 2, order == "turned"
        )

    def multiply(self, sums: ir.Array, left: list[ir.Reg], square: Index) -> None:
        for half in range(2):
            right = warps.registers(self.b, self.right, half * 2, 2)
            warps.multiply(self.b, self.dtype, left, right, self.b.span(sums, square * 8 + half * 4, 4))

    def score(self, rows: Rows, scores: ir.Array, own: Operand, other: Operand) -> None:
        b = self.b
        with b.loop("k", _depth(own) // 16, unrolled=True) as k:
            self.hold(self.left, own, self.thread // 32 * 16, k * 16, "below")
            with b.loop("j", self.keys // 16, unrolled=True) as j:
                self.hold(self.right, other, j * 16, k * 16, "beside")
                self.multiply(scores, warps.registers(b, self.left, 0, 4), j)

    def mix(self, rows: Rows, sums: ir.Array, weights: ir.Array, values: Operand) -> None:
        b, fragments = self.b, warps.as_operand(self.b, weights, self.dtype, self.keys // 2)
        with b.loop("k", self.keys // 16, unrolled=True) as k, b.loop("j", _depth(values) // 16, unrolled=True) as j:
            self.hold(self.right, values, k * 16, j * 16, "turned")
            self.multiply(sums, warps.registers(b, fragments, k * 4, 4), j)


class _Plain(_Template):
    """A thread reads its own rows from global memory, and the weights reach its neighbours through shared memory."""

    dtype = dtypes.float32

    def __init__(self, b: Writer, attention: Attention) -> None:
        super().__init__(b, attention)

        def fits(keys: int) -> bool:
            floats = keys * sum(map(self.pitch, attention.streamed)) + self.rows * (keys + 1) + self.threads
            return attention.registers(keys) <= 192 and 4 * floats + 512 <= min(b.target.shared_bytes, 48 << 10)

        self.keys = next(filter(fits, (32, 16)), 8)
        self.traded = b.array("traded", self.dtype, "shared", self.rows * (self.keys + 1))

    def add_products(self, sums: ir.Array, slot: Index, left: list[ir.Reg], right: list[ir.Reg]) -> None:
        total = self.b.load(sums, slot)
        for x, y in zip(left, right, strict=True):
            total = self.b.op(Op.FMA, x, y, total)
        self.b.store(sums, slot, total)

    def score(self, rows: Rows, scores: ir.Array, own: Operand, other: Operand) -> None:
        b = self.b
        with b.loop("k", ceildiv(count(own.summed), 4)) as k:
            along = k * 4 + b.lane(4)
            held = [fetch(own, self.batch, x.index(own.free[0]), along, self.dtype) for x in rows.points]
            with b.loop("j", self.keys // 4, unrolled=True) as j:
                key = j // 2 * 8 + self.thread % 4 * 2 + j % 2
                line = b.load(self.tiles[other], key * self.pitch(other) + along)
                for half, x in enumerate(held):
                    self.add_products(
                        scores, j // 2 * 4 + half * 2 + j % 2, [*x] if isinstance(x, tuple) else [x] * 4, line
                    )

    def mix(self, rows: Rows, sums: ir.Array, weights: ir.Array, values: Operand) -> None:
        b, lines = self.b, [(x - self.top) * (self.keys + 1) for x in rows.places]
        with b.loop("j", self.keys // 8, unrolled=True) as j:
            for half, line in enumerate(lines):
                b.store(self.traded, line + rows.column(j), b.load(weights, rows.slot(j, half)))
        b.barrier()
        with b.loop("k", self.keys) as k:
            held = [b.load(self.traded, line + k) for line in lines]
            with b.loop("j", _depth(values) // 8, unrolled=True) as j:
                pair = b.load(self.tiles[values], k * self.pitch(values) + rows.column(j))
                for half, weight in enumerate(held):
                    self.add_products(sums, rows.slot(j, half), [weight], [pair])
        b.barrier()
