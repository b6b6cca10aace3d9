"""Gives independent loops one launch, whatever their sizes.

An optimizer's updates are such loops, and so are the casts of a model's weights and the copies of a `cat`.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from lazygrad.graph.index import hint, variables
from lazygrad.graph.target import Target
from lazygrad.schedule.allocation.assign import Schedule
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, count, footprint, runs_along_rows
from lazygrad.schedule.terms import COLUMN_SUM, ROW_SUM, Buffer

MIN_MEMBERS = 4  # fewer are easier to read, and to share between layers, as kernels of their own
MAX_TERMS = 2000
# A launch costs a CPU little, and many loops compile sooner apart, since equal ones then share a kernel.
MAX_CPU_TERMS = 800
MAX_PART_TERMS = 16  # of a part of a `cat`, or of a product's operand. Longer ones compile sooner apart.
MAX_SIZES = 16  # arguments that are kept free for run-time sizes
MAX_SUMMED = 1 << 21  # points of a reduction whose launch is a good part of its time
MAX_WAITING_BYTES = 32 << 20  # of the partial sums whose totals are put off
MIN_POINTS = 1 << 17  # of a map that joins its neighbours. A smaller one may run inside a product's blocks.
MAX_BYTES = 32 << 20  # that such a map moves
MAX_NEIGHBOURS = 6  # that change places, which bounds the memory that this can cost


def bundle(schedule: Schedule, target: Target) -> Schedule:
    """Each step moves loops only as far as costs little or no memory."""
    steps = [_with_last_loops_bundled]
    if target.runs_threads:  # a CPU gains nothing by the others
        steps += [_with_totals_bundled, _with_operands_bundled, _with_parts_bundled, _with_neighbours_bundled]
    for step in steps:
        schedule = replace(schedule, loops=tuple(step(schedule, target)))
    return schedule


def _with_last_loops_bundled(schedule: Schedule, target: Target) -> Iterator[Loop]:
    """Bundles within each run of loops that write nothing but outputs, and so begin no temporary."""
    outputs = set(schedule.outputs)
    kinds = (Kind.MAP, Kind.REDUCE, Kind.CONTRACT) if target.runs_threads else (Kind.MAP,)
    for is_last, run in itertools.groupby(
        schedule.loops, lambda x: x.kind in kinds and not x.bases and outputs.issuperset(x.writes)
    ):
        if not is_last:
            yield from run
            continue
        for level in _levels(run, schedule):
            if not target.is_gpu and sum(len(x.terms) for x in level) > MAX_CPU_TERMS:
                yield from level
                continue
            members = dict.fromkeys(x for x in level if x.kind is Kind.MAP or _is_short_sum_of_columns(x))
            if len(members) < MIN_MEMBERS:
                members = {}
            yield from (x for x in level if x not in members)
            yield from _bundles(members, schedule, target)


def _is_short_sum_of_columns(loop: Loop) -> bool:
    """Whether it is a small reduction that suits a map's blocks, as the total of a bias's partial sums is."""
    if loop.kind is not Kind.REDUCE or loop.part or any(loop.roles) or loop.find(COLUMN_SUM):
        return False
    return bool(loop.outer) and hint(count(loop.outer + loop.inner)) <= MAX_SUMMED and not runs_along_rows(loop)


def _with_totals_bundled(schedule: Schedule, target: Target) -> Iterator[Loop]:
    """Bundles of the totals of partial sums, such as the gradients of norms and biases. Each waits until it is due."""
    partials = {
        x.buffer for loop in schedule.loops if loop.part for x in loop.stores if loop.part in variables(x.offset)
    }
    partials.update(x.buffer for loop in schedule.loops for x in loop.stores if x.value.op == ROW_SUM)
    waiting: list[Loop] = []
    read, written = set[Buffer](), set[Buffer]()  # by those
    held = 0
    for loop in schedule.loops:
        if waiting and (
            loop.kind is Kind.COLLECTIVE
            or held > MAX_WAITING_BYTES
            or not written.isdisjoint(schedule.homes_of(loop))
            or not read.isdisjoint(map(schedule.home, loop.writes))
        ):
            yield from _bundles(waiting, schedule, target, least=2)
            waiting, read, written, held = [], set(), set(), 0
        if loop.kind is Kind.REDUCE and not partials.isdisjoint(loop.reads) and _is_short_sum_of_columns(loop):
            waiting.append(loop)
            read.update(map(schedule.home, loop.reads))
            written.update(map(schedule.home, loop.writes))
            held += hint(loop.nbytes)
        else:
            yield loop
    yield from _bundles(waiting, schedule, target, least=2)


def _with_operands_bundled(schedule: Schedule, target: Target) -> Iterator[Loop]:
    """Bundles of the maps that make products' operands from the plan's inputs, such as the casts of weights.

    Each moves up to the first of its bundle, if there is room for its result below the peak on all the way.
    """
    inputs, homes = set(schedule.inputs), schedule.homes
    operands = {x for loop in schedule.loops if loop.traits.is_product for x in loop.reads}
    operands.difference_update(homes, map(schedule.home, schedule.outputs))

    def can_move(loop: Loop) -> bool:
        is_short = loop.kind is Kind.MAP and not loop.bases and len(loop.terms) <= MAX_PART_TERMS
        return is_short and bool(loop.reads) and inputs.issuperset(loop.reads) and operands.issuperset(loop.writes)

    movable = set(filter(can_move, schedule.loops))
    if len(movable) < MIN_MEMBERS:
        yield from schedule.loops
        return
    live = _live_bytes(schedule)
    peak, room = max(live), 0
    groups: list[list[Loop]] = [[]]
    for loop, used in zip(schedule.loops, live, strict=True):
        if loop in movable:
            room -= sum(footprint(*x.place) for x in loop.stores)
            if room < 0:
                groups.append([])
                room = peak
            groups[-1].append(loop)
        room = 0 if loop.kind is Kind.COLLECTIVE else min(room, peak - used)
    moved = {x: [] if n else group for group in groups if len(group) >= MIN_MEMBERS for n, x in enumerate(group)}
    for loop in schedule.loops:
        yield from _bundles(moved[loop], schedule, target) if loop in moved else [loop]


def _live_bytes(schedule: Schedule) -> list[int]:
    """The bytes of the temporaries that are in memory during each loop."""
    changes = [0] * (len(schedule.loops) + 1)
    for buffer, (first, last) in schedule.lifetimes().items():
        changes[first] += hint(buffer.nbytes)
        changes[last + 1] -= hint(buffer.nbytes)
    return list(itertools.accumulate(changes[:-1]))


def _with_parts_bundled(schedule: Schedule, target: Target) -> Iterator[Loop]:
    """Bundles of the neighbours that fill parts of the same memory."""

    def filled(loop: Loop) -> Buffer | None:
        if not loop.fills_part or len(loop.terms) > MAX_PART_TERMS:
            return None
        home = schedule.home(loop.writes[0])
        return None if any(schedule.home(x.buffer) is home for x in loop.loads) else home

    for home, run in itertools.groupby(schedule.loops, filled):
        loops = list(run)
        yield from loops if home is None else _bundles(loops, schedule, target)


def _with_neighbours_bundled(schedule: Schedule, target: Target) -> Iterator[Loop]:
    """Bundles of adjacent maps that are each over too soon to keep the memory busy."""

    def is_brief(loop: Loop) -> bool:
        if loop.kind is not Kind.MAP or loop.bases or hint(count(loop.outer)) < MIN_POINTS:
            return False
        return sum(footprint(*place) for place in set(loop.places)) <= MAX_BYTES

    for are_brief, run in itertools.groupby(schedule.loops, is_brief):
        if not are_brief:
            yield from run
            continue
        while nearby := list(itertools.islice(run, MAX_NEIGHBOURS)):
            for level in _levels(nearby, schedule):
                yield from _bundles(level, schedule, target, least=2)


def _levels(loops: Iterable[Loop], schedule: Schedule) -> list[list[Loop]]:
    """Each loop comes after those that write what it touches, and those that read what it writes.

    The pieces of a buffer do not overlap, and nothing used its memory before them, so they wait for nothing.
    """
    levels: dict[int, list[Loop]] = {}
    after_write: Counter[Buffer] = Counter()
    after_use: Counter[Buffer] = Counter()
    for loop in loops:
        reads, writes = (list(map(schedule.home, buffers)) for buffers in (loop.reads, loop.writes))
        overwritten = [schedule.home(x) for x in loop.writes if not x.in_pieces]
        level = max([0, *(after_write[x] for x in reads), *(after_use[x] for x in overwritten)])
        levels.setdefault(level, []).append(loop)
        for after, buffers in ((after_write, writes), (after_use, reads + writes)):
            for buffer in buffers:
                after[buffer] = max(after[buffer], level + 1)
    return [levels[level] for level in sorted(levels)]


def _bundles(loops: Iterable[Loop], schedule: Schedule, target: Target, least: int = MIN_MEMBERS) -> Iterator[Loop]:
    """Independent loops in as few launches as a kernel's limits allow. Fewer than `least` stay apart."""
    for members in _fitting(loops, schedule, target):
        yield from members if len(members) < least else [_bundled(members)]


def _fitting(loops: Iterable[Loop], schedule: Schedule, target: Target) -> Iterator[list[Loop]]:
    """The loops in groups that are each within a kernel's limits."""
    members, arguments, size = list[Loop](), set[object](), 0
    for loop in loops:
        own = {*(schedule.homes_of(loop) if loop.fills_part else (*loop.reads, *loop.writes)), *loop.parameters}
        if members and (size + len(loop.terms) > MAX_TERMS or len(arguments | own) + MAX_SIZES > target.max_arguments):
            yield members
            members, arguments, size = [], set(), 0
        members.append(loop)
        arguments, size = arguments | own, size + len(loop.terms)
    yield members


def _bundled(members: list[Loop]) -> Loop:
    stores = tuple(store for loop in members for store in loop.stores)
    origins = tuple(dict.fromkeys(x for loop in members for x in loop.origins))
    splits = tuple(x for loop in members for x in loop.splits)
    return Loop(Kind.BUNDLE, (), (), stores, origins, base=members[0].base, members=tuple(members), splits=splits)
