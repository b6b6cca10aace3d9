"""Restates the policy of a flush that updates state, so that later steps need no new value for each tensor.

An optimizer's update is a call with a result for each parameter and each tensor of its state. When a flush donates all
the old values, nothing can see them afterwards. So the next such flush may start from the bare call, with no results,
and give each *old* value the buffer of the new one:

    ordinary    roots: the results      storage ──> result ──> call ──> old value      outputs: the results
    restated    roots: the call         storage ─────────────> old value <── call      outputs: the old values
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple
from weakref import ref

from lazygrad.engine.flush import liveness
from lazygrad.engine.flush.liveness import LivenessKey
from lazygrad.engine.flush.storage import PendingGraph, StoragePolicy
from lazygrad.engine.picking import Picker, picker
from lazygrad.engine.record.lazy import Lazy


class Restated(NamedTuple):
    """A policy, with the key and the reference counts at which it applies."""

    key: LivenessKey
    counts: list[int]
    unheld: list[int]
    policy: StoragePolicy


def restated(graph: PendingGraph, policy: StoragePolicy, recent: Sequence[ref[Lazy]]) -> Restated | None:
    """The policy for the bare calls. There is none unless the roots are just the results of updates that donate."""
    if (old_of := _replaced(graph.roots)) is None:
        return None
    donated = {x for x, is_donated in zip(policy.leaves(graph.values), policy.key.donated, strict=True) if is_donated}
    replaced = set(old_of.values())
    if len(replaced) < len(old_of) or not replaced <= donated:
        return None
    calls = sorted({x.inputs[0] for x in old_of}, key=attrgetter("serial"))
    values, key, _ = liveness.take(calls, [reference for reference in recent if reference() not in old_of])
    if set(values) != set(graph.values).difference(old_of):
        return None
    if liveness.sharing_buffers(key, values) != liveness.sharing_buffers(graph.key, graph.values):
        return None  # another thread has changed that meanwhile
    held, places = graph.held(graph.pending), {x: place for place, x in enumerate(values)}
    unheld = liveness.unheld_counts(values, [x for x in values if x.buffer is None])
    for x in replaced:
        unheld[places[x]] += 1  # for its storage
    unheld[: len(calls)] = [sys.maxsize] * len(calls)  # whoever holds a bare call has no use for it afterwards

    def moved(part: Picker) -> Picker:
        return picker([places[old_of.get(x) or x] for x in part(graph.values)])

    parts = {name: moved(getattr(policy, name)) for name in ("leaves", "outputs", "deferred", "calls", "with_numbers")}
    counts = [count + (x in held and x not in calls) for x, count in zip(values, unheld, strict=True)]
    return Restated(key, counts, unheld, policy._replace(**parts, steps=None, waiting=None))  # type: ignore[arg-type]


def _replaced(roots: Sequence[Lazy]) -> dict[Lazy, Lazy] | None:
    """The value that each root is the next state of, if the roots are all the results of some calls."""
    if not all(x.is_result and x.position in x.inputs[0].traced_op.state_updates for x in roots):
        return None
    if len(roots) != sum(len(call.traced_op.specs) for call in {x.inputs[0] for x in roots}):
        return None
    return {x: (call := x.inputs[0]).inputs[call.traced_op.state_updates[x.position]] for x in roots}
