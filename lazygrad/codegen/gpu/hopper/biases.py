"""Masks and biases of attention that have an element for each score. The copy engine fetches them with the keys."""

from __future__ import annotations

from lazygrad.codegen.attention import Attention
from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.hopper.pipeline import Ring
from lazygrad.codegen.gpu.hopper.tiles import Tile
from lazygrad.codegen.gpu.warps import unpacked
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes
from lazygrad.graph.index import Index
from lazygrad.graph.target import MMA_WARP
from lazygrad.schedule.tuning.operands import Operand

MAX_BIASES = 2


def bias_tiles(attention: Attention, rows: int, keys: int) -> list[Tile]:
    """A tile for each load of the weights that the copy engine can read."""
    operands = (Operand(x, (attention.row,), (attention.key,)) for x in attention.weight_loads)
    return [Tile(x, rows, keys, exact=True) for x in operands if x.matrix and x.term.dtype.itemsize <= 4][:MAX_BIASES]


class Bias:
    """A tile of one mask or bias for each stage of the ring, whose barriers it shares."""

    def __init__(self, b: Writer, tile: Tile, ring: Ring) -> None:
        self.b, self.tile, self.ring, self.term = b, tile, ring, tile.operand.term
        self.length = tile.nbytes // self.term.dtype.itemsize
        dtype = dtypes.uint8 if self.term.dtype is dtypes.bool else self.term.dtype
        self.array = b.array("bias", dtype, "shared", ring.stages * self.length, alignment=1024)

    def fill(self, turn: Index, batch: ElementEmitter, top: Index, left: Index) -> None:
        start = self.b.shared_address(self.array) + turn % self.ring.stages * self.tile.nbytes
        self.tile.copy(batch, start, self.ring.full(turn), top, left)

    def pairs(self, turn: Index, top: Index, columns: Index, thread: Index) -> list[Val]:
        """The elements for a thread's two neighbouring scores in each of its rows. Its warp's rows start at `top`."""
        b, tile, member = self.b, self.tile, thread % MMA_WARP
        if not self.term.dtype.is_half:
            return [self._pair(turn, top + member // 4 + half * 8, columns) for half in range(2)]
        left, words = b.at_lane(columns, 0) // 8 * 8, b.array("biases", dtypes.int32, "private", 2)
        line, along = (top + member % 16, left) if tile.along_sum else (left + member % 8, top + member // 8 % 2 * 8)
        address = b.shared_address(self.array) + turn % self.ring.stages * tile.nbytes + tile.place(b, line, along) * 2
        text = f"ldmatrix.sync.aligned.m8n8.x2{'' if tile.along_sum else '.trans'}.shared.b16 {{%0, %1}}, [%2];"
        b.ptx("load_biases", text, address, results=b.span(words, 0, 2))
        return [unpacked(b, Lanes([b.load(words, half)]), self.term.dtype) for half in range(2)]

    def _pair(self, turn: Index, row: Index, columns: Index) -> Val:
        b, first, column = self.b, turn % self.ring.stages * self.length, self.b.at_lane(columns, 0)
        if self.tile.along_sum:
            loaded = b.load(self.array, first + self.tile.place(b, row, column) + b.lane(2))
        else:
            loaded = Lanes(b.load(self.array, first + self.tile.place(b, column + n, row)) for n in range(2))
        return b.cast(loaded, self.term.dtype)
