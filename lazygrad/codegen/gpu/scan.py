"""Running sums for blocks of threads: a block for each row, or a thread for each where rows lie side by side."""

from __future__ import annotations

from itertools import accumulate

from lazygrad.codegen.builder import Lanes
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.loops import block_size, threads_over
from lazygrad.codegen.ir import Reg
from lazygrad.codegen.items import Items
from lazygrad.codegen.scan import RunningTotal, sum_in_order
from lazygrad.codegen.writer import Writer
from lazygrad.graph.index import Index, ceildiv, power_of_two, typical
from lazygrad.schedule.loop import Loop, runs_along_rows

SHORT_ROW = 32  # elements, which would leave most of a block idle


def write_scan(b: Writer, loop: Loop) -> None:
    items = Items(loop)
    ((length,),), are_many = items.operand_shapes, typical(items.count) >= 16 * b.target.cores
    if b.target.emulates_threads or (are_many and (typical(length) <= SHORT_ROW or not runs_along_rows(loop))):
        for row in threads_over(b, loop.outer, 1):
            sum_in_order(items, row)
        return
    each = 8 if typical(length) >= 2048 else 4  # neighbours that one thread sums
    threads = min(max(power_of_two(ceildiv(typical(length), each)), b.target.lockstep), block_size(b))
    block, thread = b.launch(items.count, threads)
    row, total = ElementEmitter(b).at(loop.outer, block), RunningTotal(b, items.operands[0].dtype)
    with b.loop("step", ceildiv(length, threads * each)) as step:
        at = (step * threads + thread) * each + b.lane(each)
        inside = (length - 1 - at,)  # what lies past the end reaches only sums that are not written
        values = items.read(row, 0, [at], inside)
        own = list(accumulate(values if isinstance(values, Lanes) else [values] * each))
        before, whole = _across_block(b, own[-1], thread, threads)
        items.write(row, [at], {0: Lanes(total.plus(before + x) for x in own)}, inside)
        total.add(whole)


def _across_block(b: Writer, x: Reg, thread: Index, threads: int) -> tuple[Reg, Reg]:
    """The sum of `x` over the threads before this one, and over all of them.

    Each round has shared memory of its own, so one barrier keeps it safe, even from the caller's next step.
    """
    rounds = threads.bit_length() - 1
    shared = b.array("sums", x.dtype, "shared", (rounds + 1) * threads)

    def of_earlier_thread(x: Reg, start: int, distance: int) -> Reg:
        b.store(shared, start + thread, x)
        b.barrier()
        exists = (thread - distance,)
        return b.select(b.holds(exists), b.load(shared, start + thread - distance, exists), 0)

    for n in range(rounds):
        x = x + of_earlier_thread(x, n * threads, 1 << n)
    return of_earlier_thread(x, rounds * threads, 1), b.load(shared, shared.length - 1)
