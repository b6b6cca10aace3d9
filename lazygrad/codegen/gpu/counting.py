"""Histograms and compaction for blocks of threads."""

from __future__ import annotations

from itertools import accumulate

from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.loops import block_size
from lazygrad.codegen.gpu.scan import each_lane, scan_across_block
from lazygrad.codegen.items import Items
from lazygrad.codegen.scan import Combiner
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.dtypes import int32, int64
from lazygrad.graph.index import ceildiv, high
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.counting import PIECE, SHARED_BINS
from lazygrad.graph.routines.monoids import Sum
from lazygrad.schedule.loop import Loop

LOADS = 8  # that a thread has under way at once


def write_histogram(b: Writer, loop: Loop) -> None:
    """A block counts a row in shared memory. If the bins have outgrown that, it reads the row several times."""
    items, threads = Items(loop), block_size(b)
    ((length,),), (bins,) = items.operand_shapes, items.sizes
    (block, thread), room = b.launch(items.count, threads), min(high(bins), SHARED_BINS)
    row, counts = ElementEmitter(b).at(loop.outer, block), b.array("counts", int32, "shared", room)
    loads = min(ceildiv(high(length), threads), LOADS)
    with b.loop("window", ceildiv(bins, room)) as window:
        with b.loop("i", ceildiv(room, threads)) as i:
            b.store(counts, i * threads + thread, b.const(0, int32), (room - 1 - i * threads - thread,))
        b.barrier()
        with b.loop("j", ceildiv(length, threads * loads)) as j:
            at = (j * loads + b.lane(loads)) * threads + thread
            values = b.select(b.holds((length - 1 - at,)), items.read(row, 0, [at], (length - 1 - at,)), -1)
            for value in each_lane(values, loads):
                slot = value - b.index(window * room, value.dtype)
                with b.when((slot > -1) & (slot < room)):
                    b.store(counts, b.name(b.cast(slot, int32), room), b.const(1, int32), atomic=Op.ADD)
        b.barrier()
        with b.loop("i", ceildiv(room, threads)) as i:
            own = i * threads + thread  # which this thread also clears for the next window
            with b.when(b.holds((room - 1 - own, bins - 1 - window * room - own))):
                count = b.cast(b.load(counts, own), items.routine.dtype)
                items.write(row, [b.guarded(window * room + own, bins)], {0: count})


def write_compaction(b: Writer, loop: Loop) -> None:
    """A block packs the positions of a piece in shared memory, and then writes them side by side."""
    items, threads = Items(loop), block_size(b)
    ((length,), (pieces,)), (total,), each = items.operand_shapes, items.sizes, PIECE // threads
    block, thread = b.launch(items.count * pieces, threads)
    row, piece = ElementEmitter(b).at(loop.outer, block // pieces), block % pieces
    at = piece * PIECE + thread * each + b.lane(each)
    marks = b.select(b.holds((length - 1 - at,)), items.read(row, 0, [at], (length - 1 - at,)), False)
    marks, found = each_lane(marks, each), b.array("found", int32, "shared", PIECE)
    *ranks, own = accumulate((b.cast(x, int32) for x in marks), initial=b.const(0, int32))
    (before,), (count,) = scan_across_block(b, Combiner(b, Sum(), [int32]), [own], thread, threads)
    for n, (mark, rank) in enumerate(zip(marks, ranks, strict=True)):
        with b.when(mark):
            b.store(found, b.name(before + rank, PIECE), b.index(thread * each + n, int32))
    b.barrier()
    start, filled = items.read(row, 1, [piece]) - b.cast(count, int64), b.name(count, PIECE + 1)
    with b.loop("j", each, index.ceildiv(filled, threads)) as j, b.when(b.holds((filled - 1 - j * threads - thread,))):
        place = b.cast(b.load(found, j * threads + thread), int64) + b.index(piece * PIECE, int64)
        items.write(row, [b.name(b.read(start + b.index(j * threads + thread, int64)), total)], {0: place})
