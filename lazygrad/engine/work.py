"""Works out what one flush computes, what it stores, and which of its inputs it may overwrite.

Reference counts tell whether the program still holds a value: it does if anything but the pending calls refers to
it. A miscount from a debugger or a traceback errs on the safe side, by storing or keeping too much.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from sys import getrefcount
from typing import Any
from weakref import ref

from lazygrad.engine.lazy import Lazy
from lazygrad.graph.dtypes import Number

Uses = dict[Lazy, int]
_by_age = attrgetter("serial")


@dataclass
class Work:
    key: tuple[Any, ...]  # all that a plan depends on, but for the numbers
    calls: list[Lazy]
    leaves: list[Lazy]
    outputs: list[Lazy]
    donated: list[bool]  # for each leaf: nothing reads it after this work
    numbers: list[Number]
    passed_over: list[Lazy]


def _walk(roots: Iterable[Lazy], uses: Uses) -> None:
    """Add what the roots need to `uses`, which counts the references among them."""
    stack = [x for x in dict.fromkeys(roots) if x not in uses]
    uses.update(dict.fromkeys(stack, 0))
    while stack:
        node = stack.pop()
        for x in node.inputs:
            if x in uses:
                uses[x] += 1
                continue
            uses[x] = 1
            if x.buffer is None:
                stack.append(x)
                if type(node.action) is int:  # a call's results are computed together or never
                    siblings = [y for y in map(ref.__call__, x.results) if y is not None and y not in uses]
                    uses.update(dict.fromkeys(siblings, 0))
                    stack += siblings


def _held(uses: Uses) -> set[Lazy]:
    """The values that something outside `uses` refers to. The caller keeps them in no other collection."""
    uses[Lazy.__new__(Lazy)] = 0  # a value that nothing holds shows what the counting itself adds
    others = [getrefcount(x) - count for x, count in uses.items()]
    uses.popitem()
    none = others.pop()
    return {x for x, count in zip(uses, others, strict=True) if count > none}


def _alive(references: Iterable[ref[Lazy]]) -> Iterable[Lazy]:
    return (x for x in map(ref.__call__, references) if x is not None and x.buffer is None)


def survey(references: Sequence[ref[Lazy]]) -> tuple[list[Lazy], int]:
    """The pending values that the program holds, and the bytes that only pending calls keep alive."""
    uses: Uses = {}
    _walk(_alive(references), uses)
    held = _held(uses)
    pinned = sum(x.spec.nbytes for x in uses if x.buffer is not None and x not in held)
    return [x for x in uses if x in held and x.buffer is None and not _is_free(x)], pinned


def _is_free(x: Lazy) -> bool:
    return x.is_call and x.action.is_free


def _riders(planned: Uses, recent: Sequence[ref[Lazy]], device: str) -> list[Lazy]:
    """Held values that are cheap to add to the work, and free at least their own size once stored.

    These are running totals and updated statistics, whose chains would otherwise grow with every step.
    """
    loose = [r for r in recent if (x := r()) is not None and x not in planned and x.buffer is None]
    if not loose:
        return []
    x = None  # the comprehension left a reference here
    count = len(planned)
    uses, planned_counts = planned, list(planned.values())
    _walk((y for y in _alive(loose) if y.spec.device == device), uses)
    held = _held(uses)
    outside = [uses.popitem()[0] for _ in range(len(uses) - count)]
    planned.update(zip(list(planned), planned_counts, strict=True))
    frees: dict[Lazy, float] = {}
    for y in sorted((y for y in outside if y.buffer is None), key=_by_age):
        parts = (frees.get(z, 0 if z in held else z.spec.nbytes) for z in y.inputs)
        frees[y] = -float("inf") if y.is_call and y.action.is_heavy else sum(parts)
    return [y for y, freed in frees.items() if y in held and freed >= max(y.spec.nbytes, 1) and not _is_free(y)]


def gather(roots: Sequence[Lazy], recent: Sequence[ref[Lazy]] = ()) -> Work:
    """The work that computes the roots, which are pending and on one device."""
    uses: Uses = {}
    _walk(roots, uses)
    roots = [*roots, *_riders(uses, recent, roots[0].spec.device)]
    _walk(roots, uses)
    held = _held(uses)
    calls = sorted([x for x in uses if x.buffer is None], key=_by_age)
    outputs, passed_over = _choose_outputs(calls, held, set(roots))

    places: dict[Lazy, int] = {}
    key: list[Any] = []
    leaves: list[Lazy] = []
    numbers: list[Number] = []
    for position, call in enumerate(calls):
        places[call] = position
        key.append(call.action)
        numbers += call.numbers
        for x in call.inputs:
            if x not in places:
                places[x] = ~len(leaves)
                leaves.append(x)
            key.append(places[x])
    donated = _unshared(leaves, held)
    key += (tuple([places[x] for x in outputs]), tuple(donated))
    return Work(tuple(key), calls, leaves, outputs, donated, numbers, passed_over)


def _choose_outputs(calls: list[Lazy], held: set[Lazy], roots: set[Lazy]) -> tuple[list[Lazy], list[Lazy]]:
    """Store what is held, so that it is never computed again with other rounding. Two kinds stay lazy.

    Views and constants always do. Elementwise results whose operands are kept anyway do once.
    """
    stored = []
    for x in reversed(calls):
        if x in held and x not in roots and _is_free(x):
            held.update(x.inputs)
        elif x in held or x in roots:
            stored.append(x)
    outputs: list[Lazy] = []
    passed_over: list[Lazy] = []
    for x in reversed(stored):
        waits = x not in roots and not x.passed_over and x.is_call and x.action.is_pointwise
        (passed_over if waits and held.issuperset(x.inputs) else outputs).append(x)
    return outputs, passed_over


def _unshared(leaves: list[Lazy], held: set[Lazy]) -> list[bool]:
    """Equal results and reshaped ones share a buffer, so the buffer's references count too."""
    probe = Lazy.__new__(Lazy)
    probe.buffer = object()  # type: ignore[assignment]
    *counts, alone = [getrefcount(x.buffer) for x in (*leaves, probe)]
    return [count == alone and x not in held for x, count in zip(leaves, counts, strict=True)]
