"""Restates the policy of a flush for the same work with its macro call unexpanded, so that later flushes skip that."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import cast
from weakref import ref

from lazygrad.engine.flush import liveness
from lazygrad.engine.flush.storage import StoragePolicy
from lazygrad.engine.picking import Picker, picker
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.macro import MacroOp, expand, is_macro


class Expansion:
    """Expands the macro calls among a flush's values, and remembers those values as they were. It holds none."""

    def __init__(self, values: Sequence[Lazy]) -> None:
        self.unheld = liveness.unheld_counts(values, [x for x in values if x.buffer is None])
        self._before = list(map(ref, values))
        places = [place for place, x in enumerate(values) if is_macro(x)]
        self._place, self._op = places[0], cast(MacroOp, values[places[0]].action)
        self._is_whole = len(places) == 1 and all(result() for result in values[places[0]].results)
        for place in places:
            expand(values[place])

    def restated(self, values: Sequence[Lazy], policy: StoragePolicy) -> StoragePolicy | None:
        """A policy for the expanded `values`, as one for those from before.

        There is none unless it runs all or none of the macro's calls, in order, and needs no value inside later.
        """
        serials, places = self._op.serials, {reference(): place for place, reference in enumerate(self._before)}
        calls, outputs = policy.calls(values), policy.outputs(values)
        assert policy.waiting is not None
        inner = sum(x.serial in serials for x in calls)
        if not self._is_whole or inner not in (0, len(self._op.traced_ops)):
            return None
        if any(a.serial > b.serial for a, b in pairwise(calls)):
            return None  # the policy is from the same work in another order, and the macro lists its calls in its own
        if any(x not in places for x in outputs) or any(x.serial in serials for x in policy.waiting(values)):
            return None

        def with_macro(some_calls: Sequence[Lazy]) -> list[int]:
            before = [places[x] for x in some_calls if x.serial < serials.start]
            return before + [self._place] * bool(inner) + [places[x] for x in some_calls if x.serial >= serials.stop]

        def moved(part: Picker) -> Picker:
            return picker([places[x] for x in part(values)])

        called = with_macro(calls)
        return StoragePolicy(
            policy.key,
            leaves=moved(policy.leaves),
            outputs=moved(policy.outputs),
            deferred=moved(policy.deferred),
            calls=picker(called),
            with_numbers=picker(with_macro(policy.with_numbers(values))),
            steps=None,
            waiting=None,
            macro_at=called.index(self._place) if inner else None,
        )
