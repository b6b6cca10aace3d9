"""Scans for blocks of threads: a block for each row, or a thread for each where rows lie side by side."""

from __future__ import annotations

from itertools import accumulate

from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.loops import block_size, threads_over
from lazygrad.codegen.ir import Reg
from lazygrad.codegen.items import Items
from lazygrad.codegen.scan import Carry, Combiner, read_state, scan_in_order
from lazygrad.codegen.writer import Writer
from lazygrad.graph.index import Index, ceildiv, power_of_two, typical
from lazygrad.graph.routines.monoids import State, Sum
from lazygrad.schedule.loop import Loop, runs_along_rows

SHORT_ROW = 32  # elements, which would leave most of a block idle


def write_scan(b: Writer, loop: Loop) -> None:
    items = Items(loop)
    (length,), are_many = items.operand_shapes[0], typical(items.count) >= 16 * b.target.cores
    if b.target.emulates_threads or (are_many and (typical(length) <= SHORT_ROW or not runs_along_rows(loop))):
        for row in threads_over(b, loop.outer, 1):
            scan_in_order(items, row)
        return
    each = 8 if typical(length) >= 2048 else 4  # neighbours that one thread combines
    threads = min(max(power_of_two(ceildiv(typical(length), each)), b.target.lockstep), block_size(b))
    block, thread = b.launch(items.count, threads)
    row, carry, steps = ElementEmitter(b).at(loop.outer, block), Carry(b, items), ceildiv(length, threads * each)
    combine, reverse = carry.combine, items.routine.reverse
    with b.loop("step", steps) as step:
        run = step * threads + thread
        at = (steps * threads - 1 - run if reverse else run) * each + b.lane(each)
        inside = (length - 1 - at,)
        states: list[State] = list(zip(*(each_lane(x, each) for x in read_state(items, row, at, inside)), strict=True))
        if reverse:  # going forward, what lies past the end reaches only results that are not written
            states = [*map(combine.only_where, each_lane(b.holds(inside), each), states)][::-1]
        own = list(accumulate(states, combine))
        before, whole = scan_across_block(b, combine, own[-1], thread, threads)
        start = carry.joined(before)
        results = [combine(start, x) for x in own][:: -1 if reverse else 1]
        items.write(row, [at], dict(enumerate(map(Lanes, zip(*results, strict=True)))), inside)
        carry.advance(whole)


def each_lane(x: Val, lanes: int) -> list[Val]:
    """A scalar for each lane, even if all lanes have one value."""
    return list(x) if isinstance(x, Lanes) else [x] * lanes


def scan_across_block(b: Writer, combine: Combiner, state: State, thread: Index, threads: int) -> tuple[State, State]:
    """The combination of the states of the threads before this one, and of all of them.

    The rounds take turns in two parts of shared memory, and the last has a third. So one barrier keeps each round
    safe, even from the caller's next step.
    """
    arrays = [b.array("states", x.dtype, "shared", 3 * threads) for x in state]

    def of_earlier_thread(state: State, start: int, distance: int) -> State:
        for array, x in zip(arrays, state, strict=True):
            b.store(array, start + thread, x)
        b.barrier()
        exists = (thread - distance,)
        return combine.only_where(b.holds(exists), [b.load(x, start + thread - distance, exists) for x in arrays])

    for n in range(threads.bit_length() - 1):
        state = combine(of_earlier_thread(state, n % 2 * threads, 1 << n), state)
    return of_earlier_thread(state, 2 * threads, 1), [b.load(x, x.length - 1) for x in arrays]


def sum_of_earlier_threads(b: Writer, x: Reg, thread: Index, threads: int) -> Reg:
    return scan_across_block(b, Combiner(b, Sum(), [x.dtype]), [x], thread, threads)[0][0]
