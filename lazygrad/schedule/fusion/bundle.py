"""Gives independent elementwise loops one launch, whatever their sizes. An optimizer's updates are such loops."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from lazygrad.graph.target import Target
from lazygrad.schedule.allocation.assign import Schedule
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, arguments
from lazygrad.schedule.terms import Buffer

MIN_MEMBERS = 4  # fewer are easier to read, and to share between layers, as kernels of their own
MAX_TERMS = 2000
# A launch costs a CPU little, and many loops compile sooner apart, since equal ones then share a kernel.
MAX_CPU_TERMS = 800
MAX_SIZES = 16  # arguments that are kept free for run-time sizes


def bundle(schedule: Schedule, target: Target) -> Schedule:
    """Only maps that write nothing but outputs take part. To move others could keep temporaries alive for longer."""
    loops: list[Loop] = []
    outputs = set(schedule.outputs)
    for is_final, run in itertools.groupby(
        schedule.loops, lambda x: x.kind is Kind.MAP and outputs.issuperset(x.writes)
    ):
        for level in _levels(run, schedule) if is_final else ([loop] for loop in run):
            if target.is_gpu or sum(len(x.terms) for x in level) <= MAX_CPU_TERMS:
                loops += (loop for members in _fitting(level, target) for loop in _bundled(members))
            else:
                loops += level
    return replace(schedule, loops=tuple(loops))


def _levels(loops: Iterable[Loop], schedule: Schedule) -> list[list[Loop]]:
    """Each loop comes after those that write what it touches, and those that read what it writes."""
    levels: dict[int, list[Loop]] = {}
    after_write: Counter[Buffer] = Counter()
    after_use: Counter[Buffer] = Counter()
    for loop in loops:
        reads, writes = (list(map(schedule.home, buffers)) for buffers in (loop.reads, loop.writes))
        level = max([*(after_write[x] for x in reads), *(after_use[x] for x in writes)])
        levels.setdefault(level, []).append(loop)
        for after, buffers in ((after_write, writes), (after_use, reads + writes)):
            for buffer in buffers:
                after[buffer] = max(after[buffer], level + 1)
    return [levels[level] for level in sorted(levels)]


def _fitting(loops: list[Loop], target: Target) -> Iterator[list[Loop]]:
    members: list[Loop] = []
    for loop in loops:
        size = sum(len(x.terms) for x in (*members, loop))
        if members and (size > MAX_TERMS or arguments(*members, loop) + MAX_SIZES > target.max_arguments):
            yield members
            members = []
        members.append(loop)
    yield members


def _bundled(members: list[Loop]) -> list[Loop]:
    if len(members) < MIN_MEMBERS:
        return members
    stores = tuple(store for loop in members for store in loop.stores)
    origins = tuple(dict.fromkeys(x for loop in members for x in loop.origins))
    splits = tuple(x for loop in members for x in loop.splits)
    return [Loop(Kind.BUNDLE, (), (), stores, origins, members=tuple(members), splits=splits)]
