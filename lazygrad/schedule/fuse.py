"""Merges loops into kernels. In program order, each joins a group that it reads from or reads with, if it can."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from lazygrad.graph.index import hint
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target
from lazygrad.schedule.align import merge
from lazygrad.schedule.loop import Loop, count, footprint
from lazygrad.schedule.lower import Program
from lazygrad.schedule.terms import Buffer

MAX_TERMS = 600
MAX_EPILOGUE_TERMS = 120
NEARBY = 6  # groups. Joining an older one for a shared read would keep a result in memory for long.
TINY = 1024  # points. Loops this small cost a launch and nothing else, so any two of one size may share it.

_JOINS = {"map": ("map", "reduce"), "reduce": ("map", "reduce"), "contract": ("map",), "scatter": ()}


@dataclass(eq=False)
class _Group:
    position: int
    loop: Loop
    needs: set[_Group] = field(default_factory=set)
    ancestors: int = 0  # a bit for each group that must run first
    is_read: bool = False


def fuse(program: Program, donated: Collection[Buffer], target: Target) -> Program:
    fusion = _Fusion(program, donated, target)
    for loop in program.loops:
        fusion.add(loop)
    return replace(program, loops=_without_dead_stores(fusion.ordered(), program.outputs))


class _Fusion:
    def __init__(self, program: Program, donated: Collection[Buffer], target: Target) -> None:
        self.outputs, self.donated, self.target = set(program.outputs), donated, target
        self.bases = {loop.base for loop in program.loops if loop.base}
        self.groups: list[_Group] = []
        self.writers: dict[Buffer, _Group] = {}
        self.readers: dict[Buffer, list[_Group]] = defaultdict(list)

    def add(self, loop: Loop) -> None:
        sources = {self.writers[buffer] for buffer in loop.reads if buffer in self.writers}
        notes = []
        for group, must_share in self._candidates(loop, sources):
            reason = self._refusal(group, loop, sources)
            merged = None if reason else merge(group.loop, loop, must_share)
            if merged is not None:
                group.loop = merged
                break
            if group in sources:
                notes.append(f"not fused with {' '.join(group.loop.names)}: {reason or 'it is read in another order'}")
        else:
            group = _Group(len(self.groups), replace(loop, notes=tuple(notes)))
            self.groups.append(group)
        self._depend(group, sources - {group})
        self.writers.update(dict.fromkeys(loop.writes, group))
        for buffer in loop.reads:
            self.readers[buffer].append(group)

    def _candidates(self, loop: Loop, sources: set[_Group]) -> Iterator[tuple[_Group, bool]]:
        for group in sorted(sources, key=lambda group: -group.position):
            yield group, False
        points = count(loop.outer + loop.inner)
        bulk = {buffer for buffer, offset in loop.places if 4 * footprint(buffer, offset) >= hint(points)}
        for group in reversed(self.groups[-NEARBY:]):
            if group not in sources and group.loop.kind != "contract":
                if group.loop.kind == loop.kind == "map" and count(group.loop.outer) == points and hint(points) <= TINY:
                    yield group, False
                elif not bulk.isdisjoint(group.loop.reads):
                    yield group, True

    def _refusal(self, group: _Group, loop: Loop, sources: set[_Group]) -> str | None:
        other = group.loop
        if loop.kind not in _JOINS[other.kind]:
            return f"a {loop.kind} loop cannot join a {other.kind} loop"
        if any(source.ancestors >> group.position & 1 for source in sources):
            return "another kernel must run between them"
        if self._is_copy_to_write_into(loop) or self._is_copy_to_write_into(other):
            return "a copy that may not be needed stays apart"
        limit = MAX_EPILOGUE_TERMS if other.kind == "contract" else MAX_TERMS
        if len(other.terms) + len(loop.terms) > limit or _arguments(other, loop) > min(self.target.max_arguments, 96):
            return "the kernel would be too large"
        if self._would_lose_its_place(group, loop):
            return "it could no longer overwrite its input"
        return None

    def _is_copy_to_write_into(self, loop: Loop) -> bool:
        return loop.is_copy and loop.writes[0] in self.bases

    def _would_lose_its_place(self, group: _Group, loop: Loop) -> bool:
        """An update of a parameter must stay after the parameter's other readers."""
        ((buffer, offset, _),) = loop.stores
        olds = [x.buffer for x in loop.loads if x.buffer in self.donated and x.offset == offset]
        return buffer in self.outputs and any(r.position > group.position for old in olds for r in self.readers[old])

    def _depend(self, group: _Group, sources: set[_Group]) -> None:
        before = group.ancestors
        for source in sources:
            group.ancestors |= source.ancestors | 1 << source.position
            source.is_read = True
        group.needs |= sources
        if group.is_read and group.ancestors != before:
            for other in self.groups:
                if other.ancestors >> group.position & 1:
                    other.ancestors |= group.ancestors

    def ordered(self) -> list[Loop]:
        """Program order, but that a group is preceded by whatever its later members need."""
        done: dict[_Group, Loop] = {}
        stack = self.groups[::-1]
        while stack:
            missing = [group for group in stack[-1].needs if group not in done]
            if missing:
                stack += sorted(missing, key=lambda group: -group.position)
            else:
                done.setdefault(stack[-1], stack[-1].loop)
                stack.pop()
        return list(done.values())


def _arguments(*loops: Loop) -> int:
    parameters = {term for loop in loops for term in loop.terms if term.op is Op.PARAM}
    return len(parameters) + len({buffer for loop in loops for buffer in (*loop.reads, *loop.writes)})


def _without_dead_stores(loops: list[Loop], outputs: Collection[Buffer]) -> tuple[Loop, ...]:
    needed, kept = set(outputs), []
    for loop in reversed(loops):
        stores = tuple(store for store in loop.stores if store.buffer in needed)
        if stores:
            kept.append(replace(loop, stores=stores))
            needed.update(kept[-1].reads)
    return tuple(reversed(kept))
