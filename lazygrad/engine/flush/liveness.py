"""Describes pending work as plain data, which is equal from one step of a loop to the next.

This is all that a repeated flush does with its calls: what to compute and to store follows from the description,
and is decided once, whatever the sizes. Reference counts tell whether the program still holds a value. A miscount
from a debugger or a traceback errs on the safe side, by storing or keeping too much.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, islice
from operator import attrgetter
from typing import Any
from weakref import ref

from lazygrad.cpython import ALONE, reference_count
from lazygrad.engine.record.lazy import Lazy

# The number of roots. Then for each value: its structure, whether it was deferred and the positions of its inputs; or
# None and whether its buffer has other owners. It is flat, so that it hashes quickly.
LivenessKey = tuple[Any, ...]


def take(roots: Iterable[Lazy], others: Sequence[ref[Lazy]]) -> tuple[list[Lazy], LivenessKey, list[int]]:
    """The roots, those of the others that are alive, and all that they need; their key; and their reference counts."""
    values, entries = _walk(roots, others)
    return values, tuple(entries), list(map(reference_count, values))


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
        if value.buffer is not None:
            entries += None, reference_count(value.buffer) > ALONE
            continue
        action = value.action
        entries += action if type(action) is int else action.structure, value.deferred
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


def root_count(key: LivenessKey) -> int:
    return key[0]


def unheld_counts(values: Sequence[Lazy], readers: Iterable[Lazy]) -> list[int]:
    """The count that `take` gives each value if only these readers refer to it."""
    reads = Counter(chain.from_iterable(map(attrgetter("inputs"), readers))).get
    return [ALONE + reads(x, 0) for x in values]


def sharing_buffers(key: LivenessKey, values: Sequence[Lazy]) -> set[Lazy]:
    """The values whose buffers something else referred to."""
    starts = accumulate((2 + len(value.inputs) for value in values), initial=1)
    entries = [key[start : start + 2] for start in islice(starts, len(values))]
    return {x for x, (action, is_shared) in zip(values, entries, strict=True) if action is None and is_shared}
