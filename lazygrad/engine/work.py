"""Works out what one flush computes, what it stores, and which of its inputs it may overwrite."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple
from weakref import ref

from lazygrad.engine import census
from lazygrad.engine.census import Census
from lazygrad.engine.cut import cheapest_cut
from lazygrad.engine.lazy import Lazy
from lazygrad.engine.outline import Outline
from lazygrad.engine.picking import Picker, picker
from lazygrad.engine.signature import Signature
from lazygrad.engine.watching import Provenance, watchers
from lazygrad.graph.dtypes import Number

MAX_DECISIONS = 512


class _Decision(NamedTuple):
    """The pickers take from the values of a census."""

    outline: Outline
    leaves: Picker
    outputs: Picker
    passed_over: Picker
    with_numbers: Picker
    steps: Picker


_decisions: dict[Census, _Decision] = {}


class Work:
    __slots__ = ("outline", "leaves", "outputs", "passed_over", "numbers", "provenance")

    def __init__(self, values: list[Lazy], decision: _Decision, traced: bool) -> None:
        self.outline, leaves, outputs, passed_over, with_numbers, steps = decision
        self.leaves: Sequence[Lazy] = leaves(values)
        self.outputs: Sequence[Lazy] = outputs(values)
        self.passed_over: Sequence[Lazy] = passed_over(values)
        self.numbers: list[Number] = []
        for call in with_numbers(values):
            self.numbers += call.numbers
        self.provenance = None
        if traced or watchers:
            calls = steps(values)
            sites = [x.site if x.is_call else None for x in calls]
            self.provenance = Provenance(self.outline, sites, [x.serial for x in calls])

    @property
    def donated(self) -> tuple[bool, ...]:
        return self.outline.donated


def gather(roots: Sequence[Lazy], recent: Sequence[ref[Lazy]] = (), traced: bool = False) -> Work:
    """The work that computes the roots, which are pending and on one device. Recent values may ride along.

    It has a provenance if it is `traced` or watched.
    """
    values, found = census.take(roots, recent)
    decision = _decisions.get(found)
    if decision is None:
        if len(_decisions) >= MAX_DECISIONS:
            _decisions.clear()
        decision = _decisions[found] = _decide(_Web(values, found))
    return Work(values, decision, traced)


def leaves(values: Sequence[Lazy]) -> list[Lazy]:
    """The stored values that these are, or are computed from."""
    return [x for x in census.take(values, ())[0] if x.buffer is not None]


def survey(references: Sequence[ref[Lazy]]) -> tuple[list[Lazy], int]:
    """The pending values that the program holds, and the bytes that only pending calls keep alive."""
    values, found = census.take((), references)
    web = _Web(values, found)
    held = web.held(web.pending)
    pinned = sum(web.nbytes[x] for x in web.leaves if x not in held)
    return [values[x] for x in web.pending if x in held and x not in web.free], pinned


class _Web:
    """A census as a graph, in which a value is known by its position."""

    def __init__(self, values: list[Lazy], found: Census) -> None:
        self.values, self.actions = values, [x.action for x in values]
        self.roots, self.references = census.roots(found), census.references(found, len(values))
        self.sharing_buffers = census.sharing_buffers(found, values)  # as equal results and reshaped ones do
        places = {x: place for place, x in enumerate(values)}
        self.inputs = [tuple(places[x] for x in value.inputs) for value in values]
        self.nbytes, self.devices = [x.spec.nbytes for x in values], [x.spec.device for x in values]
        self.leaves = [x for x, action in enumerate(self.actions) if action is None]
        pending = [x for x, action in enumerate(self.actions) if action is not None]
        self.pending = sorted(pending, key=lambda x: values[x].serial)
        self.calls = {x: action for x, action in enumerate(self.actions) if isinstance(action, Signature)}
        self.free = {x for x, signature in self.calls.items() if signature.is_free}
        self.results: dict[int, list[int]] = {}  # of each call that has several
        for x in pending:
            if x not in self.calls:
                self.results.setdefault(self.inputs[x][0], []).append(x)

    def needed(self, roots: Iterable[int]) -> list[int]:
        """The pending values that are computed with the roots, oldest first."""
        seen, stack = set(), list(roots)
        while stack:
            x = stack.pop()
            if x not in seen:
                seen.add(x)
                stack += self.inputs[x]
                stack += self.results.get(x, ())
        return [x for x in self.pending if x in seen]

    def held(self, readers: Iterable[int]) -> set[int]:
        """The values that something other than these readers refers to."""
        others = list(self.references)
        for reader in readers:
            for x in self.inputs[reader]:
                others[x] -= 1
        return {x for x, count in enumerate(others) if count > 0}


def _decide(web: _Web) -> _Decision:
    roots = set(web.roots)
    roots.update(_riders(web, set(web.needed(roots))))
    steps = web.needed(roots)
    held = web.held(steps)
    stored = _choose_stored(web, steps, held, roots)
    waiting = _still_needed(web, steps, held, stored)
    outputs = [x for x in steps if x in stored]
    leaves = list(dict.fromkeys(x for step in steps for x in web.inputs[step] if web.actions[x] is None))
    places = {x: place for place, x in enumerate(steps)} | {x: ~place for place, x in enumerate(leaves)}
    outline = Outline.of(
        tuple((web.actions[step], tuple(places[x] for x in web.inputs[step])) for step in steps),
        tuple(places[x] for x in outputs),
        tuple(x not in waiting and x not in web.sharing_buffers for x in leaves),
    )
    passed_over = [x for x in steps if x in waiting and x not in stored and x not in web.free]
    with_numbers = [x for x in steps if x in web.calls and web.calls[x].changing]
    return _Decision(outline, *map(picker, (leaves, outputs, passed_over, with_numbers, steps)))


def _riders(web: _Web, planned: Collection[int]) -> list[int]:
    """Held values that are cheap to add to the work, and free at least their own size once stored.

    These are running totals and updated statistics, whose chains would otherwise grow with every step.
    """
    held = web.held(web.pending)
    frees: dict[int, float] = {}
    for x in web.pending:
        if x not in planned and web.devices[x] == web.devices[0]:
            parts = (frees.get(y, 0 if y in held else web.nbytes[y]) for y in web.inputs[x])
            frees[x] = -math.inf if x in web.calls and web.calls[x].is_heavy else sum(parts)
    return [x for x, freed in frees.items() if x in held and freed >= max(web.nbytes[x], 1) and x not in web.free]


def _choose_stored(web: _Web, steps: list[int], held: set[int], roots: set[int]) -> set[int]:
    """The roots, and the fewest bytes from which the held values follow by views and elementwise calls.

    Nothing else is computed twice, since it could round differently. An elementwise call waits only once, so that
    chains of them do not grow.
    """
    repeatable = {
        x: web.inputs[x]
        for x in steps
        if x in web.free or (x in web.calls and web.calls[x].is_pointwise and not web.values[x].passed_over)
    }
    costs: dict[int, float] = {x: 0 if x in held else max(web.nbytes[x], 1) for x in web.leaves}
    costs |= {x: 0 if x in roots else math.inf if x in web.free else max(web.nbytes[x], 1) for x in steps}
    return roots | cheapest_cut(held.intersection(steps), repeatable, costs)


def _still_needed(web: _Web, steps: list[int], held: set[int], stored: set[int]) -> set[int]:
    """What is held, and what the held values that stay lazy are made from."""
    needed = set(held)
    for x in reversed(steps):
        if x in needed and x not in stored:
            needed.update(web.inputs[x])
    return needed
