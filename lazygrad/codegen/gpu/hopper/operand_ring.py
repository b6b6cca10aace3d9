"""A ring whose stages have a tile of each of attention's operands, side by side."""

from __future__ import annotations

from lazygrad.codegen import ir
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.hopper.pipeline import Ring
from lazygrad.codegen.gpu.hopper.tiles import Tile
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.index import Index
from lazygrad.schedule.loop import count
from lazygrad.schedule.tuning.operands import Operand


def _tile(operand: Operand, lines: int) -> Tile:
    return Tile(operand, lines, index.high(count(operand.summed)))


def stage_bytes(operands: list[Operand], lines: int) -> int:
    return sum(_tile(x, lines).nbytes for x in operands)


class OperandRing(Ring):
    def __init__(self, b: Writer, name: str, stages: int, operands: list[Operand], lines: int) -> None:
        super().__init__(b, name, stages, stage_bytes(operands, lines))
        self.tiles = {x: _tile(x, lines) for x in operands}
        self.starts = {x: stage_bytes(operands[:n], lines) for n, x in enumerate(operands)}

    def fill(self, turn: Index, batch: ElementEmitter, first: Index, other_bytes: int = 0) -> None:
        self.wait_until_free(turn)
        self.expect(turn, self.stage_bytes + other_bytes)
        for operand, tile in self.tiles.items():
            tile.copy(batch, self.stage(turn) + self.starts[operand], self.full(turn), first, 0)

    def descriptor(self, turn: Index, operand: Operand, line: Index, along: Index, transposed: bool) -> ir.Reg:
        return self.tiles[operand].descriptor(self.b, self.stage(turn) + self.starts[operand], line, along, transposed)
