"""Running sums on a CPU. Vectors run along the rows if those are contiguous, and otherwise across them."""

from __future__ import annotations

from lazygrad.codegen.cpu.loops import choose_lanes, task_points, tasks, vectors
from lazygrad.codegen.ir import Reg
from lazygrad.codegen.items import Items
from lazygrad.codegen.scan import RunningTotal, sum_in_order
from lazygrad.codegen.writer import Writer
from lazygrad.schedule.loop import Loop, runs_along_rows


def write_scan(b: Writer, loop: Loop) -> None:
    items = Items(loop)
    if loop.outer and not runs_along_rows(loop):
        lanes = choose_lanes(b, loop.outer, 2)
        for rows in tasks(b, loop.outer, lanes, task_points(loop)):
            sum_in_order(items, rows, lanes)
        return
    dtype, ((length,),) = items.operands[0].dtype, items.operand_shapes
    lanes = b.target.vector_bytes // max(dtype.itemsize, 4)
    for row in tasks(b, loop.outer, 1, task_points(loop)):
        total = RunningTotal(b, dtype, lanes)
        for at, mask in vectors(b, "j", length, lanes):
            sums = _along_lanes(b, b.splat(items.read(row, 0, [at], mask), lanes))
            items.write(row, [at], {0: total.plus(sums)}, mask)
            total.add(b.shuffle(sums, sums, [lanes - 1] * lanes))


def _along_lanes(b: Writer, x: Reg) -> Reg:
    """The running sum of a vector. Lanes past the end of a row reach only later lanes, so they need no mask."""
    zeros = b.const(0, x.dtype, x.lanes)
    for distance in (1 << bit for bit in range(x.lanes.bit_length() - 1)):
        x = x + b.shuffle(zeros, x, [x.lanes + lane - distance for lane in range(x.lanes)])
    return x
