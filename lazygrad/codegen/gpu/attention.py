"""Attention with tiles that the threads fetch themselves: on mma.sync, or on plain arithmetic units."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from lazygrad.codegen import ir
from lazygrad.codegen.attention import Attention
from lazygrad.codegen.builder import Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu import warps
from lazygrad.codegen.gpu.flash import Rows
from lazygrad.codegen.gpu.loops import block_size
from lazygrad.codegen.gpu.tiles import zeros
from lazygrad.codegen.product import fetch
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Index, ceildiv, round_up
from lazygrad.graph.ops import Op
from lazygrad.graph.target import MMA_WARP
from lazygrad.schedule.loop import Loop, count
from lazygrad.schedule.tuning.operands import Operand

_PLAIN_NAN = 0x7FC00000  # as a float32's bits
_VERY_LOW = -(2.0**127)


def write_attention(b: Writer, loop: Loop) -> None:
    attention = Attention(loop)
    if b.target.has_mma and _shared_bytes(attention, 16) <= b.target.shared_bytes:
        (_InHalves if attention.dtype.is_half else _InThreeParts)(b, attention).write()
    else:
        _Plain(b, attention).write()


def _shared_bytes(attention: Attention, keys: int) -> int:
    """The shared memory that a template for tensor cores needs, with some to spare."""
    lines = [(64, x) for x in attention.own] + [(keys, x) for x in attention.streamed]
    return sum(n * (_depth(operand) * attention.dtype.itemsize + 16) for n, operand in lines) + 1024


def _depth(operand: Operand) -> int:
    return round_up(index.high(count(operand.summed)), 16)


class _Template(ABC):
    dtype: DType  # of the tiles in shared memory
    keys: int  # of a tile

    def __init__(self, b: Writer, attention: Attention) -> None:
        self.b, self.attention, self.threads = b, attention, block_size(b, 128)
        self.rows = self.threads // 2
        down = ceildiv(attention.row.extent, self.rows)
        block, self.thread = b.launch(attention.batches * down, self.threads)
        which, tile = index.unflatten(block, (attention.batches, down))
        self.batch = ElementEmitter(b).at(attention.loop.roles.batch, which)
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
        with b.loop("i", ceildiv(runs, self.threads), unrolled=runs <= 8 * self.threads) as i:
            run = i * self.threads + self.thread
            line, along = index.unflatten(run * lanes + b.lane(lanes), (lines, depth))
            with b.when(b.holds((runs - 1 - run,))):
                value = fetch(operand, self.batch, first + line, along, self.dtype)
                value = b.select(b.holds((count(operand.free) - 1 - first - line,)), value, 0)
                b.store(self.tiles[operand], line * self.pitch(operand) + along, self.staged(value))

    def staged(self, value: Val) -> Val:
        """What a tile holds for an element."""
        return value

    def write(self) -> None:
        b, attention, visibility = self.b, self.attention, self.attention.visibility
        rows = Rows(attention, self.batch, self.top + self.thread // MMA_WARP * 16, self.thread, self.keys)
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
            rows.fade()
            for mix in zip(rows.sums, weights, attention.values, strict=True):
                self.mix(rows, *mix)
            b.barrier()
        rows.finish()


class _OnTensorCores(_Template):
    def __init__(self, b: Writer, attention: Attention) -> None:
        super().__init__(b, attention)
        self.dtype = attention.dtype

        def fits(keys: int) -> bool:
            return attention.registers(keys) <= 160 and _shared_bytes(attention, keys) <= b.target.shared_bytes

        self.keys = next(filter(fits, (64, 32)), 16)
        self.left, self.right = (b.array(name, dtypes.int32, "private", 4) for name in "ab")
        for operand in attention.own:
            self.load(operand, self.top, self.rows)

    def hold(self, fragments: ir.Array, operand: Operand, line: Index, along: Index, order: str) -> None:
        """32 bytes of 16 lines. The second quarter lies "below" or "beside" the first, or is below and "turned"."""
        quarter, itemsize = self.thread % MMA_WARP // 8, self.dtype.itemsize
        down, across = (quarter // 2, quarter % 2) if order == "beside" else (quarter % 2, quarter // 2)
        slot = (line + down * 8 + self.thread % 8) * self.pitch(operand) + along
        address = self.b.shared_address(self.tiles[operand]) + slot * itemsize + across * 16
        warps.load_matrices(self.b, fragments, 0, address, order == "turned")


class _InHalves(_OnTensorCores):
    def multiply(self, sums: ir.Array, left: list[ir.Reg], square: Index) -> None:
        for half in range(2):
            right = warps.registers(self.b, self.right, half * 2, 2)
            warps.multiply(self.b, self.dtype, left, right, self.b.span(sums, square * 8 + half * 4, 4))

    def score(self, rows: Rows, scores: ir.Array, own: Operand, other: Operand) -> None:
        b = self.b
        with b.loop("k", _depth(own) // 16, unrolled=True) as k:
            self.hold(self.left, own, self.thread // MMA_WARP * 16, k * 16, "below")
            with b.loop("j", self.keys // 16, unrolled=True) as j:
                self.hold(self.right, other, j * 16, k * 16, "beside")
                self.multiply(scores, warps.registers(b, self.left, 0, 4), j)

    def mix(self, rows: Rows, sums: ir.Array, weights: ir.Array, values: Operand) -> None:
        b, fragments = self.b, warps.as_operand(self.b, weights, self.dtype, self.keys // 2)
        with b.loop("k", self.keys // 16, unrolled=True) as k, b.loop("j", _depth(values) // 16, unrolled=True) as j:
            self.hold(self.right, values, k * 16, j * 16, "turned")
            self.multiply(sums, warps.registers(b, fragments, k * 4, 4), j)


class _Parts(NamedTuple):
    """The bits of float32 numbers, each as the sum of two TF32 numbers."""

    high: list[ir.Reg]
    low: list[ir.Reg]


class _InThreeParts(_OnTensorCores):
    """float32 as the sum of two TF32 numbers. Three products of the parts keep all but its last bit or two."""

    def __init__(self, b: Writer, attention: Attention) -> None:
        super().__init__(b, attention)
        b.resident = 2  # or the compiler saves registers for blocks that shared memory has no room for

    def staged(self, value: Val) -> Val:
        """A NaN gets bits that `parts` cannot carry into the sign. Those of a compiler's own NaN may all be set."""
        b = self.b
        return b.bitcast(b.select(b.op(Op.NE, value, value), _PLAIN_NAN, b.bitcast(value, dtypes.int32)), self.dtype)

    def parts(self, numbers: list[ir.Reg], are_staged: bool = True) -> _Parts:
        """The low part has at most one bit more than tensor cores read, and either sign, so it needs no rounding."""
        b, words = self.b, dtypes.int32
        whole = [x if x.dtype is self.dtype else b.bitcast(x, self.dtype) for x in numbers]
        if are_staged:  # in half the instructions of a conversion
            high = [b.bitcast((b.bitcast(x, words) + 0x1000) & -0x2000, self.dtype) for x in whole]
        else:
            high = [b.op(ir.TF32, x) for x in whole]
        low = [x - y for x, y in zip(whole, high, strict=True)]
        return _Parts([b.bitcast(x, words) for x in high], [b.bitcast(x, words) for x in low])

    def multiply(self, lefts: list[_Parts], rights: list[_Parts], sums: ir.Array, first: Index) -> None:
        """Tensor cores round toward zero, which a long sum would show. So ordinary additions keep the total."""
        b, piece = self.b, zeros(self.b, self.dtype, 4, "piece")
        for left, right in zip(lefts, rights, strict=True):
            for x, y in ((left.low, right.high), (left.high, right.low)):
                warps.multiply(b, self.dtype, x, y, b.span(piece, 0, 4))
        # An infinity's low part is NaN. Any finite number will do in its place, since the high parts then decide.
        small = b.load(piece, b.lane(4))
        b.store(piece, b.lane(4), b.select(b.op(Op.LT, _VERY_LOW, small), small, _VERY_LOW))
        for left, right in zip(lefts, rights, strict=True):
            warps.multiply(b, self.dtype, left.high, right.high, b.span(piece, 0, 4))
        b.store(sums, first + b.lane(4), b.op(Op.ADD, b.load(sums, first + b.lane(4)), b.load(piece, b.lane(4))))

    def held(self, operand: Operand, line: Index, along: Index, order: str) -> list[ir.Reg]:
        self.hold(self.right, operand, line, along, order)
        return warps.registers(self.b, self.right, 0, 4)

    def score(self, rows: Rows, scores: ir.Array, own: Operand, other: Operand) -> None:
        b, top = self.b, self.thread // MMA_WARP * 16
        with b.loop("k", _depth(own) // 16, rolled=True) as k:
            places = k * 16, k * 16 + 8
            lefts = [self.parts(self.held(own, top, x, "below")) for x in places]
            with b.loop("j", self.keys // 16, unrolled=True) as j:
                rights = [self.held(other, j * 16, x, "beside") for x in places]
                for n in (0, 2):
                    self.multiply(lefts, [self.parts(x[n : n + 2]) for x in rights], scores, j * 8 + n * 2)

    def mix(self, rows: Rows, sums: ir.Array, weights: ir.Array, values: Operand) -> None:
        """A thread's two neighbouring keys stand in for the two, 4 apart, that the instruction expects of it."""
        b, member, pitch = self.b, self.thread % MMA_WARP, self.pitch(values)
        for first in range(0, self.keys // 8, 4):
            groups = range(self.keys // 8)[first : first + 4]
            lefts = [self.parts([b.load(weights, k * 4 + n) for n in (0, 2, 1, 3)], are_staged=False) for k in groups]
            with b.loop("j", _depth(values) // 8, unrolled=True) as j:
                places = [(k * 8 + member % 4 * 2) * pitch + j * 8 + member // 4 for k in groups]
                rights = [self.parts([b.load(self.tiles[values], x + n * pitch) for n in range(2)]) for x in places]
                self.multiply(lefts, rights, sums, j * 4)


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
                    lanes = [*x] if isinstance(x, tuple) else [x] * 4
                    self.add_products(scores, j // 2 * 4 + half * 2 + j % 2, lanes, line)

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
