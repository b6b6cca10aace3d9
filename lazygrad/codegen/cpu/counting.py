"""Histograms and compaction on a CPU. Vectors do the fused work, and a scalar loop without branches does the rest."""

from __future__ import annotations

from lazygrad.codegen.cpu.loops import TASK_WORK, task_points, tasks, vectors
from lazygrad.codegen.items import Items
from lazygrad.codegen.sort import lanes_for
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.dtypes import int32, int64
from lazygrad.graph.index import ceildiv, high
from lazygrad.graph.routines.counting import PIECE
from lazygrad.schedule.loop import Loop

BATCH = 256  # elements that are read before they are counted


def write_histogram(b: Writer, loop: Loop) -> None:
    items = Items(loop)
    ((length,),), (bins,) = items.operand_shapes, items.sizes
    counts, slots = b.array("counts", int32, "scratch", high(bins) + 1), b.array("slots", int32, "scratch", BATCH)
    for row in tasks(b, loop.outer, 1, task_points(loop)):
        for at, mask in vectors(b, "i", bins, lanes_for(b, bins)):
            b.store(counts, at, b.const(0, int32), mask)
        with b.loop("batch", ceildiv(length, BATCH)) as batch:
            filled = index.minimum(length - batch * BATCH, BATCH)
            for at, mask in vectors(b, "j", BATCH, lanes_for(b, length), filled):
                value = items.read(row, 0, [batch * BATCH + at], mask)
                spare = b.index(bins, value.dtype)
                b.store(slots, at, b.cast(b.select((value > -1) & (value < spare), value, spare), int32), mask)
            with b.loop("j", BATCH, filled) as j:
                slot = b.name(b.load(slots, j), bins + 1)
                b.store(counts, slot, b.load(counts, slot) + 1)
        for at, mask in vectors(b, "i", bins, lanes_for(b, bins)):
            items.write(row, [at], {0: b.cast(b.load(counts, at, mask), items.routine.dtype)}, mask)


def write_compaction(b: Writer, loop: Loop) -> None:
    items = Items(loop)
    ((length,), (pieces,)), (total,) = items.operand_shapes, items.sizes
    marks, found = (b.array(name, int32, "scratch", PIECE) for name in ("marks", "found"))
    variable = index.loop("piece", pieces)
    for row in tasks(b, (*loop.outer, variable), 1, TASK_WORK // (2 * PIECE)):
        piece = row.index(variable)
        filled, kept = index.minimum(length - piece * PIECE, PIECE), b.variable("kept", b.const(0, int64))
        for at, mask in vectors(b, "j", PIECE, lanes_for(b, length), filled):
            b.store(marks, at, b.cast(items.read(row, 0, [piece * PIECE + at], mask), int32), mask)
        with b.loop("j", PIECE, filled) as j:
            to = b.read(kept)
            b.store(found, b.name(to, PIECE), b.index(j, int32))
            b.assign(kept, to + b.cast(b.load(marks, j), int64))
        count = b.read(kept)
        with b.when(count > 0):
            start = b.name(b.read(items.read(row, 1, [piece]) - count), total)
            for at, mask in vectors(b, "j", PIECE, lanes_for(b, total), b.name(count, PIECE + 1)):
                places = b.cast(b.load(found, at, mask), int64) + b.index(piece * PIECE, int64)
                items.write(row, [start + at], {0: places}, mask)
