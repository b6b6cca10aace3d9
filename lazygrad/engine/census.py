"""Describes pending work as plain data, which is equal from one step of a loop to the next.

This is all that a repeated flush does with its calls: what to compute and to store follows from the description,
and is decided once. Reference counts tell whether the program still holds a value. A miscount from a debugger or a
traceback errs on the safe side, by storing or keeping too much.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, islice
from sys import getrefcount
from typing import Any
from weakref import ref

from lazygrad.engine.lazy import Lazy, pending

# The number of roots. For each value, its action and the positions of its inputs, or the reference count of its
# buffer. Then each value's own reference count. The actions also give all shapes and dtypes.
Census = tuple[Any, ...]


def take(roots: Iterable[Lazy], others: Sequence[ref[Lazy]]) -> tuple[list[Lazy], Census]:
    """The roots, those of the others that are alive, and all that they need."""
    values, entries = _walk(roots, others)
    return values, (*entries, *map(getrefcount, values))


def _walk(roots: Iterable[Lazy], others: Sequence[ref[Lazy]]) -> tuple[list[Lazy], list[Any]]:
    places: dict[Lazy, int] = {}
    for root in roots:
        if root not in places:
            places[root] = len(places)
    entries: list[Any] = [len(places)]
    for reference in others:
        other = reference()
        if other is not None and other not in places:
            places[other] = len(places)
    values = [*places]
    for value in values:  # which grows
        entries.append(value.action)
        if value.buffer is not None:
            entries.append(getrefcount(value.buffer))
            continue
        entries.append(value.passed_over)
        for x in value.inputs:
            if x not in places:
                places[x] = len(values)
                values.append(x)
                if x.results:
                    _add_results(x, places, values)
            entries.append(places[x])
    return values, entries


def _add_results(call: Lazy, places: dict[Lazy, int], values: list[Lazy]) -> None:
    """A call's results are computed together or never."""
    for reference in call.results:
        result = reference()
        if result is not None and result not in places:
            places[result] = len(values)
            values.append(result)


def roots(census: Census) -> range:
    return range(census[0])


def references(census: Census, count: int) -> list[int]:
    """How often each of the values was referred to, leaving out what the counting itself added."""
    return [total - _COUNTING for total in census[len(census) - count :]]


def sharing_buffers(census: Census, values: Sequence[Lazy]) -> set[int]:
    """The positions of the values whose buffers something else referred to."""
    starts = accumulate((2 + len(value.inputs) for value in values), initial=1)
    entries = [census[start : start + 2] for start in islice(starts, len(values))]
    return {x for x, (action, count) in enumerate(entries) if action is None and count > _LONE_BUFFER}


def _calibrate() -> tuple[int, int]:
    """The counts of a value that only one call reads, less that call, and of a buffer that only one value has."""
    nothing: Any = None
    reader = pending(nothing, nothing, (Lazy.holding(nothing, object()),), ())  # type: ignore[arg-type]
    *_, buffer, _, value = take([reader], ())[1]
    return value - 1, buffer


_COUNTING, _LONE_BUFFER = _calibrate()
