"""Gathers the pending calls that some values need into a `Flush`, and caches the decisions behind it."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from operator import attrgetter, gt
from typing import NamedTuple, cast
from weakref import ref

from lazygrad.cache import BoundedCache
from lazygrad.engine.backoff import Backoff
from lazygrad.engine.flush import liveness, storage, updates
from lazygrad.engine.flush.liveness import LivenessKey
from lazygrad.engine.flush.macros import Expansion
from lazygrad.engine.flush.segments import Segment, Segmenter
from lazygrad.engine.flush.storage import PendingGraph, StoragePolicy
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.macro import MacroOp, is_macro
from lazygrad.engine.record.structure import OpStructure
from lazygrad.engine.record.tape import thread
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.engine.watching import Provenance, watchers
from lazygrad.graph.dtypes import Number
from lazygrad.settings import settings

MAX_KEYS = 512
MAX_HELD = 16  # policies for one key
MAX_UPDATES = 16

_traced_op = attrgetter("traced_op")


class Flush:
    """The work of one plan: its calls, the stored values that it reads, and the values that it stores."""

    __slots__ = ("key", "traced_ops", "leaves", "outputs", "deferred", "numbers", "provenance")

    def __init__(self, values: list[Lazy], policy: StoragePolicy, traced: bool = False) -> None:
        """Apply a policy to the values of its liveness key. Sites are kept only if it is `traced` or watched."""
        self.key, leaves, outputs, deferred, calls, with_numbers, steps, _, macro_at = policy
        self.traced_ops: tuple[TracedOp, ...] = tuple(map(_traced_op, calls(values)))
        if macro_at is not None:
            before, (macro, *after) = self.traced_ops[:macro_at], self.traced_ops[macro_at:]
            self.traced_ops = (*before, *cast(MacroOp, macro).traced_ops, *after)
        self.leaves: Sequence[Lazy] = leaves(values)
        self.outputs: Sequence[Lazy] = outputs(values)
        self.deferred: Sequence[Lazy] = deferred(values)
        self.numbers: list[Number] = []
        for call in with_numbers(values):
            self.numbers += call.numbers
        self.provenance = None
        if (traced or watchers) and steps is not None:  # a watcher may have begun in another thread meanwhile
            found = steps(values)
            sites = [x.site if x.is_call else None for x in found]
            self.provenance = Provenance.of(self, sites, [x.serial for x in found])

    @property
    def donated(self) -> tuple[bool, ...]:
        return self.key.donated


class Initializers(NamedTuple):
    """Pending initial values of parameters and buffers. They run first, or the model's plan would never repeat."""

    values: list[Lazy]


@dataclass(slots=True)
class _KeyPolicies:
    unheld: list[int]  # the reference count of each value, if the program does not hold it
    by_held: BoundedCache[bytes, StoragePolicy]  # by a flag for each value: whether its count is higher
    latest: tuple[list[int], StoragePolicy | None] = [], None  # the counts of the last lookup, and its answer


class _Policies:
    """The policies so far, by liveness key and then by which of its values the program holds."""

    def __init__(self) -> None:
        self.known: BoundedCache[LivenessKey, _KeyPolicies] = BoundedCache(MAX_KEYS)

    def find(self, key: LivenessKey, counts: list[int]) -> StoragePolicy | None:
        if (found := self.known.get(key)) is None:
            return None
        if counts != found.latest[0]:
            found.latest = counts, found.by_held.get(bytes(map(gt, counts, found.unheld)))
        return found.latest[1]

    def decide(
        self, graph: PendingGraph, steps: list[Lazy], roots: set[Lazy], is_forward: bool = False
    ) -> StoragePolicy:
        unheld = liveness.unheld_counts(graph.values, graph.pending)
        return self.put(graph.key, graph.counts, unheld, storage.decide(graph, steps, roots, is_forward))

    def put(self, key: LivenessKey, counts: list[int], unheld: list[int], policy: StoragePolicy) -> StoragePolicy:
        found = self.known.put(key, self.known.get(key) or _KeyPolicies(unheld, BoundedCache(MAX_HELD)))
        found.latest = counts, policy
        return found.by_held.put(bytes(map(gt, counts, unheld)), policy)


class FlushCache:
    """The policy for each liveness key that has been seen, and what is known of the program's loops."""

    def __init__(self) -> None:
        self.whole, self.of_segments = _Policies(), _Policies()  # for flushes that are one plan, and for segments
        self.forward = _Policies()  # for a loss whose backward pass is still to come
        self.updates = _Policies()  # for the bare calls of an update
        self._backoffs: BoundedCache[OpStructure, Backoff] = BoundedCache(MAX_UPDATES)  # by an update's first call
        self._has_missed_update = False  # so the next flush is likely to be that update, made the ordinary way
        self.segmenter = Segmenter()
        # The hashes of the keys whose `Initializers` have been run apart. That is done only at a key's first flush.
        self.initialized: BoundedCache[int, None] = BoundedCache(MAX_KEYS)

    def find(
        self, roots: Sequence[Lazy], recent: Sequence[ref[Lazy]], state: Sequence[ref[Lazy]]
    ) -> Flush | Initializers | list[Segment]:
        """The work that computes the roots: one plan's, or initial values that must run first, or segments.

        `recent` has the values that may join as extra outputs, and `state` those of parameters and buffers.
        """
        values, key, counts = liveness.take(roots, recent)
        is_forward = thread.tape.expects_backward and _are_losses(roots)
        policies = self.forward if is_forward else self.whole
        policy = policies.find(key, counts)
        if policy is not None and not watchers:
            if self._has_missed_update:
                self._restate_update(PendingGraph(values, key, counts), policy, recent)
            return Flush(values, policy)
        if not any(map(is_macro, values)):
            found = policy or self._decide(PendingGraph(values, key, counts), state, is_forward)
            return Flush(values, found) if isinstance(found, StoragePolicy) else found
        expansion = Expansion(values)
        del values  # or they would all count as held
        graph = PendingGraph(*liveness.take(roots, recent))
        found = policies.find(graph.key, graph.counts) or self._decide(graph, state, is_forward)
        if not isinstance(found, StoragePolicy):
            return found
        if (restated := expansion.restated(graph.values, found)) is not None:
            policies.put(key, counts, expansion.unheld, restated)
        return Flush(graph.values, found)

    def _decide(
        self, graph: PendingGraph, state: Sequence[ref[Lazy]], is_forward: bool
    ) -> StoragePolicy | Initializers | list[Segment]:
        steps, stored = graph.work()
        is_first = hash(graph.key) not in self.initialized or settings.numerics.deterministic
        if state and is_first and (initializers := _initializers(graph, steps, stored, state)):
            self.initialized.put(hash(graph.key), None)
            return Initializers(initializers)
        policies = self.forward if is_forward else self.whole
        return self.segmenter.split(steps, stored) or policies.decide(graph, steps, stored, is_forward)

    def find_update(self, calls: Sequence[Lazy], recent: Sequence[ref[Lazy]]) -> Flush | None:
        """The work of an update's bare calls, if it has run before with results (`updates.py`)."""
        structure = calls[0].traced_op.structure
        backoff = self._backoffs.get(structure) or self._backoffs.put(structure, Backoff())
        if backoff.skips():
            return None
        values, key, counts = liveness.take(calls, recent)
        policy = self.updates.find(key, counts)
        backoff.note(is_hit=policy is not None)
        self._has_missed_update = policy is None
        return policy and Flush(values, policy)

    def _restate_update(self, graph: PendingGraph, policy: StoragePolicy, recent: Sequence[ref[Lazy]]) -> None:
        self._has_missed_update = False
        if (found := updates.restated(graph, policy, recent)) is not None:
            self.updates.put(*found)

    def find_segment(self, segment: Segment) -> Flush:
        """The work of a segment, once those before it have run. Later ones hold what they read, so that is stored."""
        values, key, counts = liveness.take(segment.roots, segment.values)
        policy = self.of_segments.find(key, counts)
        if policy is None:
            graph = PendingGraph(values, key, counts)
            policy = self.of_segments.decide(graph, graph.pending, _results(graph))
        return Flush(values, policy)


def gather(roots: Sequence[Lazy], recent: Sequence[ref[Lazy]] = (), traced: bool = False) -> Flush:
    """The work that computes the roots, which are pending and on one device. Cheap recent values may join it."""
    graph = PendingGraph(*liveness.take(roots, recent))
    if any(map(is_macro, graph.values)):
        Expansion(graph.values)
        del graph
        graph = PendingGraph(*liveness.take(roots, recent))
    return Flush(graph.values, storage.decide(graph, *graph.work()), traced)


def leaves(values: Sequence[Lazy]) -> list[Lazy]:
    """The stored values that these are, or are computed from."""
    return [x for x in liveness.take(values, ())[0] if x.buffer is not None]


def _are_losses(roots: Sequence[Lazy]) -> bool:
    """Whether they are scalars: a loss, and perhaps others and the flags of its checks."""
    return roots[0].spec.dtype.is_floating_point and not any(x.spec.shape for x in roots)


def _results(segment: PendingGraph) -> set[Lazy]:
    """What a segment must store. If it is all elementwise, that includes held values, or it would defer them all."""
    steps = [x for x in segment.pending if not storage.is_free(x)]
    if all(x.is_call and x.traced_op.structure.is_pointwise for x in steps):
        return {*segment.roots, *segment.held(segment.pending).intersection(steps)}
    return set(segment.roots)


def _initializers(
    graph: PendingGraph, steps: Sequence[Lazy], stored: Collection[Lazy], state: Sequence[ref[Lazy]]
) -> list[Lazy]:
    """The state among the steps that follows from stored values with no heavy operation and no collective.

    The first value of a counter joins it. Until that is stored, its increments free nothing, and so would pile up.
    """
    noted, roots = {reference() for reference in state}, graph.roots
    starts = (x for y in graph.pending if y in noted and not y.spec.shape for x in y.inputs)
    counters = [x for x in starts if x in noted and x.buffer is None and not x.inputs]
    if noted.isdisjoint(steps) and not counters:
        return []
    costly: set[Lazy] = set()
    for x in steps:
        is_costly = x.is_call and (x.traced_op.structure.is_heavy or x.traced_op.structure.is_effect)
        if is_costly or not costly.isdisjoint(x.inputs):
            costly.add(x)
    found = [x for x in steps if x in noted and x not in costly] + counters
    is_worthwhile = costly or len(stored) > len(roots)  # the plan is slow to build, or has extra outputs
    return found if is_worthwhile and not set(roots).issuperset(found) else []


def survey(references: Sequence[ref[Lazy]]) -> tuple[list[Lazy], int]:
    """The pending values that the program holds, and the bytes that only pending calls keep alive."""
    graph = PendingGraph(*liveness.take((), references))
    held = graph.held(graph.pending)
    pinned = sum(x.spec.nbytes for x in graph.values if x.buffer is not None and x not in held)
    return [x for x in graph.pending if x in held and not storage.is_free(x)], pinned
