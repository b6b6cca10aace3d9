"""Assigns memory. This is the only place that decides to overwrite a buffer, and it does so after its last reader."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from lazygrad.graph.index import hint, variables
from lazygrad.graph.ops import Op
from lazygrad.schedule import terms
from lazygrad.schedule.fusion.collectives import in_flight, is_collective
from lazygrad.schedule.fusion.profit import continues_long_sum
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, Store, count, runs_along_rows
from lazygrad.schedule.lowering.lower import LoopProgram, Orders
from lazygrad.schedule.terms import Buffer, Term

LONG_ROW = 4096  # a block's threads share such a row, so none of them runs past the last row and reads it again


@dataclass(frozen=True)
class Schedule:
    """The scheduler's result: a loop for each launch, and which buffers take over the memory of others."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    loops: tuple[Loop, ...]
    homes: Mapping[Buffer, Buffer]  # the buffers that live in the memory of an earlier one
    orders: Orders = ()

    def home(self, buffer: Buffer) -> Buffer:
        return self.homes.get(buffer, buffer)

    def homes_of(self, loop: Loop) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(map(self.home, loop.reads + loop.writes)))

    def lifetimes(self) -> dict[Buffer, tuple[int, int]]:
        """The first and the last loop that use each temporary."""
        lasting = {self.home(buffer) for buffer in self.inputs + self.outputs}
        spans: dict[Buffer, tuple[int, int]] = {}
        for position, loop in enumerate(self.loops):
            for buffer in self.homes_of(loop):
                if buffer not in lasting:
                    spans[buffer] = (spans.get(buffer, (position,))[0], position)
        for buffer, position in in_flight(self.loops, self.home):
            if buffer in spans:
                spans[buffer] = (spans[buffer][0], max(spans[buffer][1], position))
        return spans

    def first_uses(self) -> dict[Buffer, int]:
        """The first loop that uses each output with new memory."""
        fresh = set(map(self.home, self.outputs)).difference(self.inputs)
        found: dict[Buffer, int] = {}
        for position, loop in enumerate(self.loops):
            for buffer in self.homes_of(loop):
                if buffer in fresh:
                    found.setdefault(buffer, position)
        return found

    def verify(self) -> None:
        """Every read finds the value that it expects: written already, and not yet overwritten."""
        holds = {buffer: buffer for buffer in self.inputs}
        copies = set(self.homes).difference(*(loop.writes for loop in self.loops))
        for loop in self.loops:
            for buffer in loop.reads:
                if holds.get(self.home(buffer)) is not buffer and not (buffer in loop.updated and buffer in copies):
                    raise AssertionError(f"{buffer} is not in memory when this reads it: {loop}")
            holds.update({self.home(buffer): buffer for buffer in loop.writes})
        if any(holds.get(self.home(buffer)) is not buffer for buffer in self.outputs if buffer.numel != 0):
            raise AssertionError("an output is not in memory at the end")

    def __str__(self) -> str:
        homes = [f"{buffer} overwrites {home}" for buffer, home in self.homes.items()]
        return "\n".join([*map(str, self.loops), *homes, f"return {', '.join(map(str, self.outputs))}"])


def assign_memory(program: LoopProgram, donated: Collection[Buffer]) -> Schedule:
    last_read = {buffer: loop for loop in program.loops for buffer in loop.reads}
    outputs, bases = set(program.outputs), {loop.base for loop in program.loops}
    untouchable = outputs | {buffer for buffer in program.inputs if buffer not in donated}
    homes: dict[Buffer, Buffer] = {}
    loops = []
    for loop in program.loops:
        dying = [x for x in loop.reads if last_read[x] is loop and x not in untouchable]
        if loop.base is not None:
            homes[loop.writes[0]] = homes.get(loop.base, loop.base)
        for store in loop.stores:
            if store.value.op == terms.CROSS_SUM:
                homes[store.buffer] = store.value.args[2].attr.buffer
        # Most temporaries need no help: they share an arena. An output that takes over an input saves an allocation.
        wanted = [
            (store, old)
            for store, old in _takeovers(loop, dying)
            if store.buffer in bases or is_collective(loop) or (store.buffer in outputs and old in donated)
        ]
        wanted += [
            (store, old)
            for store, old in (_takeovers if continues_long_sum(loop) else _row_takeovers)(loop, dying)
            if store.buffer not in outputs and homes.get(old, old) not in donated
        ]
        for store, old in wanted:
            if old in dying and store.buffer not in homes:
                dying.remove(old)
                homes[store.buffer] = homes.get(old, old)
        if not (loop.is_copy and loop.writes[0] in homes):
            loops.append(loop)
    return Schedule(program.inputs, program.outputs, tuple(loops), homes, program.orders)


def _takeovers(loop: Loop, dying: Collection[Buffer]) -> list[tuple[Store, Buffer]]:
    """The buffers that each store could overwrite, because each element is read only by the point that writes it.

    Those that reach the store most directly come first, so a parameter keeps its own memory from step to step.
    """
    results = loop.find(Op.ROUTINE) if loop.kind is Kind.ROUTINE else []
    if not dying or not (results[0].attr.routine if results else loop.traits).may_overwrite:
        return []
    repeated = results or loop.find(*terms.SUMS) + [x.value for x in _per_element(loop)]
    return _in_step(loop, loop.stores, set(dying) - {x.buffer for x in terms.accesses(repeated)})


def _row_takeovers(loop: Loop, dying: Collection[Buffer]) -> list[tuple[Store, Buffer]]:
    """What the last pass along a long row could overwrite. Logits and their gradient are often a step's peak."""
    if loop.kind is not Kind.REDUCE or loop.part or hint(count(loop.inner)) < LONG_ROW or not runs_along_rows(loop):
        return []
    reductions = set(loop.find(Op.REDUCE))
    last = [store for store in _per_element(loop) if reductions.issubset(terms.walk([store.value]))]
    return _in_step(loop, last, dying)


def _per_element(loop: Loop) -> list[Store]:
    return [store for store in loop.stores if not variables(store.offset).isdisjoint(loop.inner)]


def _in_step(loop: Loop, stores: Iterable[Store], free: Collection[Buffer]) -> list[tuple[Store, Buffer]]:
    """Each store with the free buffers of its size and type that the loop reads only where that store writes."""
    found = []
    for store in (x for x in stores if not x.buffer.in_pieces):
        for term, distance in _distances(store.value).items():
            old = term.attr.buffer if term.op == terms.LOAD else None
            if old is None or old not in free or (old.dtype, old.numel) != (store.buffer.dtype, store.buffer.numel):
                continue
            if all(x.offset == store.offset for x in loop.loads if x.buffer is old):
                found.append((distance, store, old))
    return [(store, old) for _, store, old in sorted(found, key=lambda entry: entry[0])]


def _distances(root: Term) -> dict[Term, int]:
    distances, queue = {root: 0}, [root]
    for term in queue:
        for source in term.args:
            if source not in distances:
                distances[source] = distances[term] + 1
                queue.append(source)
    return distances
