"""Tiles in shared memory: filling them, and multiplying them with wgmma.

A tile is a row of boxes. A box has lines of 128 bytes, and the 16-byte runs of a line are permuted by the line's
number, so that the tensor cores read them without bank conflicts.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lazygrad.codegen import ir
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.hopper.pipeline import GROUP
from lazygrad.codegen.gpu.warps import KINDS, copy_run
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Index
from lazygrad.schedule.loop import count
from lazygrad.schedule.tuning.operands import Operand

LINE_BYTES = 128
RUNS = 8  # of a line


@dataclass(frozen=True)
class Tile:
    """`extent` by `depth` of an operand. Its lines run the way that the operand does in global memory."""

    operand: Operand
    extent: int
    depth: int
    exact: bool = False  # the copy engine does not round float32 for the tensor cores

    @property
    def along_sum(self) -> bool:
        return self.operand.matrix.along_sum if self.operand.matrix else self.operand.along_sum

    @property
    def line(self) -> int:
        return LINE_BYTES // self.operand.term.dtype.itemsize

    @property
    def run(self) -> int:
        return self.line // RUNS

    @property
    def lines(self) -> int:
        return self.extent if self.along_sum else self.depth

    @property
    def boxes(self) -> int:
        return index.ceildiv(self.depth if self.along_sum else self.extent, self.line)

    @property
    def nbytes(self) -> int:
        return self.boxes * self.lines * LINE_BYTES

    def place(self, b: Writer, line: Index, along: Index) -> Index:
        """Where an element lies in the tile, counted in elements."""
        run = b.name(b.index(along // self.run % RUNS) ^ b.index(line % RUNS), RUNS)
        return (along // self.line * self.lines + line) * self.line + run * self.run + along % self.run

    def copy(
        self, batch: ElementEmitter, to: Index, full: Index, free: Index, summed: Index, share: Index | None = None
    ) -> None:
        """By the copy engine, which reads zeros past an edge. With a `share`, it copies that half for two blocks."""
        b, boxes, lines = batch.writer, self.boxes, self.lines
        first_box: Index = 0
        first_line: Index = 0
        if share is not None and boxes % 2 == 0:
            boxes, first_box = boxes // 2, share * (boxes // 2)
        elif share is not None:
            lines, first_line = lines // 2, share * (lines // 2)
        tensor_map, depth = self._tensor_map(batch, lines)
        text = f"cp.async.bulk.tensor.{2 + len(depth)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        text += ".multicast::cluster" * (share is not None) + f" [%0], [%1, {{%3, %4{', %5' * len(depth)}}}], [%2]"
        along, across = (summed, free) if self.along_sum else (free, summed)
        with b.loop("box", boxes, unrolled=True) as box:
            start = to + ((first_box + box) * self.lines + first_line) * LINE_BYTES
            corner = along + (first_box + box) * self.line, across + first_line, *depth
            b.ptx("copy_box", text + (";" if share is None else ", 3;"), start, tensor_map, full, *corner)

    def add(self, batch: ElementEmitter, source: Index, free: Index, summed: Index) -> None:
        """The copy engine adds the tile to the operand atomically, and leaves out what lies past an edge."""
        self._send("cp.reduce.async.bulk.tensor.{}d.global.shared::cta.add", batch, source, free, summed)

    def store(self, batch: ElementEmitter, source: Index, free: Index, summed: Index) -> None:
        """The copy engine writes the tile over the operand, and leaves out what lies past an edge."""
        self._send("cp.async.bulk.tensor.{}d.global.shared::cta", batch, source, free, summed)

    def _send(self, instruction: str, batch: ElementEmitter, source: Index, free: Index, summed: Index) -> None:
        b, (tensor_map, depth) = batch.writer, self._tensor_map(batch, self.lines)
        text = f"{instruction.format(2 + len(depth))}.tile.bulk_group [%1, {{%2, %3{', %4' * len(depth)}}}], [%0];"
        along, across = (summed, free) if self.along_sum else (free, summed)
        for box in range(self.boxes):
            start = source + box * self.lines * LINE_BYTES
            b.ptx("send_box", text, start, tensor_map, along + box * self.line, across, *depth)
        b.ptx("commit_boxes", "cp.async.bulk.commit_group;")

    def _tensor_map(self, batch: ElementEmitter, lines: int) -> tuple[ir.Array, list[Index]]:
        """A third axis with a step of one run reaches a matrix wherever in its buffer it starts."""
        b, matrix, access = batch.writer, self.operand.matrix, self.operand.padded_access
        assert matrix and access
        shape = [count(self.operand.summed), count(self.operand.free)][:: 1 if matrix.along_sum else -1]
        view = ir.TiledView(b.home(access.buffer), 0, tuple(shape), (matrix.pitch,), (self.line, lines), self.exact)
        if matrix.start != 0:
            runs = index.ceildiv(access.buffer.numel, self.run)
            view = view._replace(shape=(*shape, runs), strides=(matrix.pitch, self.run), box=(self.line, lines, 1))
        if view not in b.parameters:
            b.parameters[view] = ir.Array(b.fresh("map", numbered=True), view.buffer.dtype, "map", 0, written=False)
        return b.parameters[view], [batch.index(matrix.start // self.run)] * (matrix.start != 0)

    def gather(self, batch: ElementEmitter, to: Index, free: Index, summed: Index, thread: Index) -> None:
        """By the threads of a warpgroup, each of which asks for runs that it finds through the operand's index."""
        b, run, line = batch.writer, thread % RUNS, thread // RUNS
        slot = to + line * LINE_BYTES + b.name(b.index(run) ^ b.index(line % RUNS), RUNS) * 16
        for box in range(self.boxes):
            for below in range(0, self.lines, GROUP // RUNS):
                along, across = box * self.line + run * self.run, line + below
                i, k = (free + across, summed + along) if self.along_sum else (free + along, summed + across)
                copy_run(batch, self.operand, i, k, slot + (box * self.lines + below) * LINE_BYTES)

    def descriptor(self, b: Writer, start: Index, line: Index, along: Index, transposed: bool) -> ir.Reg:
        """For 32 bytes of a product's sum, from that place on. If `transposed`, the sum runs across the lines."""
        box_bytes = self.lines * LINE_BYTES
        # PTX's matrix descriptor counts in 16 bytes. It has the address, from bit 16 the leading offset, from bit 32
        # the distance between groups of 8 lines, and from bit 62 the swizzle, of which 1 is that of 128 bytes.
        leading = box_bytes if transposed else 16
        fixed = (leading // 16) << 16 | (8 * LINE_BYTES // 16) << 32 | 1 << 62
        first = b.cast((b.index(start, dtypes.int32) & 0x3FFFF) >> 4, dtypes.int64) | fixed
        offset = along // self.line * box_bytes + line * LINE_BYTES + along % self.line * (16 // self.run)
        return first if offset == 0 else b.op(ir.INDEX_ADD, first, b.index(offset // 16, dtypes.int64))


def multiply(
    b: Writer,
    dtype: DType,
    sums: ir.Span,
    left: Sequence[ir.Reg],
    right: ir.Reg,
    transposed: Sequence[bool],
    keep: Index = 1,
) -> None:
    """Start a product of 64 rows over 32 bytes of the sum. `left` is a descriptor, or four registers.

    Where `keep` is zero, the product replaces the sums.
    """
    count, kind = sums.length, KINDS[dtype]
    names = [f"%{n}" for n in range(count + len(left) + 2)]
    operand = names[count] if len(left) == 1 else f"{{{', '.join(names[count:-2])}}}"
    flags = "".join(f", {int(x)}" for x in transposed if dtype.is_half)
    text = (
        f"{{.reg .pred keep; setp.ne.b32 keep, {names[-1]}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{count * 2}k{32 // dtype.itemsize}.f32.{kind}.{kind} "
        f"{{{', '.join(names[:count])}}}, {operand}, {names[-2]}, keep, 1, 1{flags};}}"
    )
    b.ptx("wgmma", text, *left, right, keep, **{"results" if keep == 0 else "updated": sums})


def begin(b: Writer) -> None:
    """The fence that must come before a group of products."""
    b.ptx("begin_products", "wgmma.fence.sync.aligned;")


def commit(b: Writer) -> None:
    b.ptx("commit_products", "wgmma.commit_group.sync.aligned;")


def wait(b: Writer, *arrays: ir.Array, pending: int = 0) -> None:
    """Wait for the products whose results are in the arrays."""
    b.ptx("wait_for_products", f"wgmma.wait_group.sync.aligned {pending};")
    pin(b, *arrays)


def pin(b: Writer, *arrays: ir.Array) -> None:
    """The compiler does not know that products run in the background. This keeps it from moving uses past here."""
    for array in arrays:
        with b.loop("i", array.length, unrolled=True) as i:
            b.ptx("pin", "", updated=b.span(array, i, 1))
