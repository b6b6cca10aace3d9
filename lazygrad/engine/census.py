"""Describes pending work as plain data, which is equal from one step of a loop to the next.

This is all that a repeated flush does with its calls: what to compute and to store follows from the description,
and is decided once. Reference counts tell whether the program still holds a value. A miscount from a debugger or a
traceback errs on the safe side, by storing or keeping too much.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from operator import attrgetter, call
from sys import getrefcount
from typing import Any, NamedTuple
from weakref import ref

from lazygrad.engine.lazy import Lazy

_action, _buffer, _passed_over = map(attrgetter, ("action", "buffer", "passed_over"))


class Census(NamedTuple):
    """Of a list of values, which starts with the roots."""

    roots: int
    wiring: tuple[int, ...]  # the position of each input of each value
    actions: tuple[Any, ...]  # which also give all shapes and dtypes
    passed_over: tuple[bool, ...]
    references: tuple[int, ...]
    buffer_references: tuple[int, ...]  # for the values that have a buffer


def take(roots: Iterable[Lazy], others: Sequence[ref[Lazy]]) -> tuple[list[Lazy], Census]:
    """The roots, those of the others that are alive, and all that they need."""
    values, count, wiring = _walk(roots, others)
    fields = (
        count,
        tuple(wiring),
        tuple(map(_action, values)),
        tuple(map(_passed_over, values)),
        tuple(map(getrefcount, values)),
        tuple(map(getrefcount, filter(None, map(_buffer, values)))),
    )
    return values, tuple.__new__(Census, fields)


def _walk(roots: Iterable[Lazy], others: Sequence[ref[Lazy]]) -> tuple[list[Lazy], int, list[int]]:
    unique = dict.fromkeys(roots)
    count, values, wiring = len(unique), [*unique | dict.fromkeys(filter(None, map(call, others)))], []
    places = dict(zip(values, itertools.count()))
    for value in values:  # which grows
        for x in value.inputs:
            place = places.get(x)
            if place is None:
                places[x] = place = len(values)
                values.append(x)
                for reference in x.results:  # a call's results are computed together or never
                    sibling = reference()
                    if sibling is not None and sibling not in places:
                        places[sibling] = len(values)
                        values.append(sibling)
            wiring.append(place)
    return values, count, wiring


def _calibrate() -> tuple[int, int]:
    """What the counting itself adds, as seen on a value that one call reads and on a buffer that one value has."""
    nothing: Any = None
    reader = Lazy(nothing, nothing, (Lazy.holding(nothing, object()),), ())  # type: ignore[arg-type]
    census = take([reader], ())[1]
    return census.references[1] - 1, census.buffer_references[0]


UNREFERENCED, UNSHARED_BUFFER = _calibrate()
