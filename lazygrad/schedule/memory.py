"""Assigns memory. This is the only place that decides to overwrite a buffer, and it does so after its last reader."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from lazygrad.graph.index import Expr, evaluate
from lazygrad.graph.ops import Op
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Loop, Store
from lazygrad.schedule.lower import Program
from lazygrad.schedule.terms import Buffer


@dataclass(frozen=True)
class Schedule:
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    loops: tuple[Loop, ...]
    homes: Mapping[Buffer, Buffer]  # the buffers that live in the memory of an earlier one

    def home(self, buffer: Buffer) -> Buffer:
        return self.homes.get(buffer, buffer)

    def lifetimes(self) -> dict[Buffer, tuple[int, int]]:
        """The first and the last loop that use each temporary."""
        lasting = {self.home(buffer) for buffer in self.inputs + self.outputs}
        spans: dict[Buffer, tuple[int, int]] = {}
        for position, loop in enumerate(self.loops):
            for buffer in map(self.home, loop.reads + loop.writes):
                if buffer not in lasting:
                    spans[buffer] = (spans.get(buffer, (position,))[0], position)
        return spans

    def verify(self) -> None:
        """Every read finds the value that it expects: written already, and not yet overwritten."""
        holds = {buffer: buffer for buffer in self.inputs}
        copies = {new: old for new, old in self.homes.items() if all(new not in loop.writes for loop in self.loops)}
        for loop in self.loops:
            for buffer in loop.reads:
                if holds.get(self.home(buffer)) is not buffer and not (buffer is loop.base and buffer in copies):
                    raise AssertionError(f"{buffer} is not in memory when this reads it: {loop}")
            holds.update({self.home(buffer): buffer for buffer in loop.writes})
        if any(holds.get(self.home(buffer)) is not buffer for buffer in self.outputs):
            raise AssertionError("an output is not in memory at the end")

    def __str__(self) -> str:
        homes = [f"{buffer} overwrites {home}" for buffer, home in self.homes.items()]
        return "\n".join([*map(str, self.loops), *homes, f"return {', '.join(map(str, self.outputs))}"])


def assign_memory(program: Program, donated: Collection[Buffer]) -> Schedule:
    last_read = {buffer: loop for loop in program.loops for buffer in loop.reads}
    outputs, bases = set(program.outputs), {loop.base for loop in program.loops}
    untouchable = outputs | {buffer for buffer in program.inputs if buffer not in donated}
    homes: dict[Buffer, Buffer] = {}
    loops = []
    for loop in program.loops:
        dying = [x for x in loop.reads if last_read[x] is loop and x not in untouchable]
        if loop.base is not None:
            homes[loop.writes[0]] = homes.get(loop.base, loop.base)
        for store in loop.stores if loop.kind in ("map", "contract") else ():
            # Temporaries need no help: they share an arena. An output that takes over an input saves an allocation.
            eligible = (
                dying if store.buffer in bases else [x for x in dying if x in donated and store.buffer in outputs]
            )
            old = next((x for x in reversed(eligible) if _may_overwrite(loop, store, x)), None)
            if old is not None:
                dying.remove(old)
                homes[store.buffer] = homes.get(old, old)
        if not (
            len(loop.stores) == len(loop.terms) == len(loop.loads) == 1 and not loop.base and loop.writes[0] in homes
        ):
            loops.append(loop)
    return Schedule(program.inputs, program.outputs, tuple(loops), homes)


def _may_overwrite(loop: Loop, store: Store, old: Buffer) -> bool:
    """Each element must be read only by the point that writes it."""
    operands = terms.accesses(term for term in loop.terms if term.op is Op.CONTRACT)
    same_size = old.dtype is store.buffer.dtype and old.numel == store.buffer.numel
    same_place = all(x.offset == store.offset for x in loop.loads if x.buffer is old)
    return same_size and same_place and all(x.buffer is not old for x in operands)


def pack(
    lifetimes: Mapping[Buffer, tuple[int, int]], sizes: Mapping[Expr, int], alignment: int
) -> tuple[dict[Buffer, int], int]:
    """An offset in one arena for each temporary, and the arena's size. Each takes the tightest gap that is free."""
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last use, by start
    total = 0
    for buffer, (first, last) in lifetimes.items():
        size = -(-evaluate(buffer.nbytes, sizes) // alignment) * alignment
        live = [block for block in live if block[2] >= first]
        offsets[buffer] = start = _tightest_gap(live, size)
        bisect.insort(live, (start, start + size, last))
        total = max(total, start + size)
    return offsets, total


def _tightest_gap(live: Sequence[tuple[int, int, int]], size: int) -> int:
    ends = [0, *(end for _, end, _ in live)]
    gaps = [(start - end, end) for end, (start, _, _) in zip(ends, live, strict=False) if start - end >= size]
    return min(gaps)[1] if gaps else ends[-1]
