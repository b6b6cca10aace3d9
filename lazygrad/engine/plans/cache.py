"""Finds the plan for some work: in memory, on disk, or by building it.

The first lookup is by the exact calls. Behind it, a family holds the plans for all work of one structure. Whatever
size or number has differed within a family is a run-time argument in the plans that it builds from then on.
"""

from __future__ import annotations

import struct
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from lazygrad.cache import BoundedCache
from lazygrad.cpython import collector
from lazygrad.engine import diagnostics
from lazygrad.engine.plans import disk, plan
from lazygrad.engine.plans.assemble import assemble, changing_at_first
from lazygrad.engine.plans.bound import BoundPlan
from lazygrad.engine.plans.key import Calls, FixedCalls
from lazygrad.engine.plans.plan import Plan
from lazygrad.engine.plans.sizes import DynamicSizes, Precedent, are_unrelated
from lazygrad.engine.plans.tuner import Tuner
from lazygrad.engine.record.traced_op import MAX_VARIETY
from lazygrad.graph.graph import Graph
from lazygrad.runtime import progress
from lazygrad.runtime.cache import DiskCache, disk_cache
from lazygrad.runtime.counters import counters
from lazygrad.runtime.device import Device
from lazygrad.runtime.process import interrupt
from lazygrad.settings import settings

MAX_ENTRIES = 512
MAX_FAMILIES = 512
MAX_VARIANTS = 8  # plans in a family
MAX_EXAMPLES = 6  # of a family's sizes
MAX_PRECEDENTS, MIN_PRECEDENT_CALLS = 8, 32
VARIETY_IN_A_LOOP = 3  # values of a number within a segment. With more it is taken for a loop counter.

# A general plan that keeps meeting the same large sizes is worth compiling again for exactly those.
SPECIALIZE_RUNS = 4
SPECIALIZE_SECONDS = 0.05
FLOPS_OF_A_CORE = 5e10


@dataclass
class _Variant:
    """One plan of a family, and the sizes and numbers that it can run with."""

    plan: Plan
    sizes: DynamicSizes
    mask: int  # over `_Family.bits`: the numbers and constants that are compiled into its kernels
    expected: int  # the bits that they must have


class _Family:
    """The plans that share a plan key, and what has been seen to differ between their runs."""

    def __init__(self, work: Calls, is_segment: bool) -> None:
        self.pack = struct.Struct("<" + "".join([x.number_format for x in work.traced_ops])).pack
        self.number_mask = (1 << 64 * len(work.numbers)) - 1
        self.changing = np.array(changing_at_first(work, VARIETY_IN_A_LOOP if is_segment else MAX_VARIETY), bool)
        self.first_bits = np.frombuffer(self.bits(work), np.int64)
        self.examples: list[np.ndarray] = []
        self.variants: list[_Variant] = []  # oldest first
        self.last: object = None  # the entry that ran last
        self.streak = 0  # and in how many flushes in a row
        self.flush: object = None  # the last of those, if it had segments

    def bits(self, work: Calls) -> bytes:
        """The numbers and then the constants of the calls, 8 bytes each."""
        return self.pack(*work.numbers) + b"".join([x.constant_bits for x in work.traced_ops])


class _Entry:
    """A bound plan, and the test that a call's numbers are those that it has built in."""

    __slots__ = ("family", "bound", "mask", "expected", "specialize_after")

    def __init__(self, family: _Family, variant: _Variant, bound: BoundPlan) -> None:
        self.family, self.bound = family, bound
        self.mask, self.expected = variant.mask & family.number_mask, variant.expected & family.number_mask
        self.specialize_after = _specialize_after(bound)


def _specialize_after(bound: BoundPlan) -> float | None:
    """After how many runs in a row to compile for these sizes. Never, if most of the time would stay as it is."""
    general, fixed = bound.values[bound.plan.record.general_work], bound.values[bound.plan.record.fixed_work]
    if 2 * general <= fixed:
        return None
    return max(SPECIALIZE_RUNS, SPECIALIZE_SECONDS * FLOPS_OF_A_CORE * bound.device.target.cores / general)


class PlanCache:
    def __init__(self, on_disk: Callable[[], DiskCache] | None = disk_cache) -> None:
        self.on_disk = on_disk
        self.entries: BoundedCache[Any, _Entry] = BoundedCache(MAX_ENTRIES)
        self.families: BoundedCache[Any, _Family] = BoundedCache(MAX_FAMILIES)
        self.precedents: deque[Precedent] = deque(maxlen=MAX_PRECEDENTS)  # newest first
        self._latest: tuple[Any, _Entry | None] = None, None  # the newest of the entries, with its key
        self.winners: dict[str, int] = {}  # of all that has been tuned

    def find(self, work: Calls, device: Device, flush: object = None) -> BoundPlan:
        """The bound plan for the work. For a segment, `flush` is an object that its sibling segments share."""
        key = (work.key, work.traced_ops, settings.numerics)
        latest_key, entry = self._latest
        if key != latest_key and (entry := self.entries.get(key)) is not None:  # to compare costs less than to hash
            self.entries.move_to_end(key)
        if entry is None or (
            entry.mask and int.from_bytes(entry.family.pack(*work.numbers), "little") & entry.mask != entry.expected
        ):
            entry = self.entries.put(key, self._resolve(work, device, flush, exact=False))
        family = entry.family
        if entry.specialize_after is None:
            family.last = None
        else:
            is_new_flush, family.flush = flush is None or flush is not family.flush, flush
            family.streak = family.streak + is_new_flush if family.last == id(entry) else 1
            if family.streak > entry.specialize_after:
                entry = self.entries[key] = self._resolve(work, device, flush, exact=True)
            family.last = id(entry)
        self._latest = key, entry
        return entry.bound

    @interrupt.insisting()
    def _resolve(self, work: Calls, device: Device, flush: object, exact: bool) -> _Entry:
        key = (work.key, settings.numerics)
        family = self.families.put(key, self.families.get(key) or _Family(work, flush is not None))
        sizes = np.frombuffer(b"".join([x.size_bits for x in work.traced_ops]), np.int64)
        bits = int.from_bytes(family.bits(work), "little")
        for variant in () if exact else sorted(family.variants, key=lambda x: len(x.sizes.variables)):
            if bits & variant.mask == variant.expected and (values := variant.sizes.match(sizes)) is not None:
                break
        else:
            variant, values = self._build(family, work, device, sizes, exact)
        constants = list(chain.from_iterable([x.constants for x in work.traced_ops]))
        return _Entry(family, variant, BoundPlan(variant.plan, values, constants))

    def _build(
        self, family: _Family, work: Calls, device: Device, sizes: np.ndarray, exact: bool
    ) -> tuple[_Variant, list[int]]:
        """A new plan of the family, and the values that its variables have for these sizes."""
        others = [x for x in family.examples if not np.array_equal(sizes, x)]
        if not family.variants:
            reason = "these calls are new"
        elif exact:
            reason = "its sizes have settled"
        else:
            reason = "a size changed" if len(others) == len(family.examples) else "a number changed"
        family.examples = [*others[1 - MAX_EXAMPLES :], sizes]
        bits = np.frombuffer(family.bits(work), np.int64)
        family.changing |= bits != family.first_bits
        mask = family.changing.astype(np.int64) - 1
        related = [x for x in family.examples if not are_unrelated(x, sizes)]
        dynamic = DynamicSizes([sizes]) if exact else self._dynamic_sizes(work, related)
        values = dynamic.match(sizes)
        assert values is not None
        start = time.perf_counter()
        collector.pause()  # a build makes many objects
        try:
            with progress.waiting():
                found, was_on_disk = self._plan(work, device, dynamic, values, family.changing.tolist(), bits & mask)
            collector.sweep()
        finally:
            collector.resume()
        counters.plans_built += 1
        counters.plans_loaded += was_on_disk
        diagnostics.built(found, len(work.traced_ops), reason, start, was_on_disk)
        variant = _Variant(found, dynamic, *(int.from_bytes(x.tobytes(), "little") for x in (mask, bits & mask)))
        family.variants = [*family.variants[1 - MAX_VARIANTS :], variant]
        return variant, values

    def _dynamic_sizes(self, work: Calls, examples: list[np.ndarray]) -> DynamicSizes:
        """Variables for the sizes that have changed in this work. New work goes by similar work, to spare a build."""
        few = max((x.structure.few_rows for x in work.traced_ops), default=0)
        if len(work.traced_ops) < MIN_PRECEDENT_CALLS:
            return DynamicSizes(examples, few=few)
        if len(examples) > 1:
            self.precedents.appendleft(Precedent.of(work.traced_ops, examples))
            return DynamicSizes(examples, few=few)
        suspects = next(filter(None, (x.suspects(work.traced_ops) for x in self.precedents)), ())
        return DynamicSizes(examples, suspects, few)

    def _plan(
        self,
        work: Calls,
        device: Device,
        sizes: DynamicSizes,
        values: Sequence[int],
        changing: list[bool],
        built_in: np.ndarray,
    ) -> tuple[Plan, bool]:
        """The plan, and whether it came from disk."""
        calls, target = FixedCalls(work.key, work.traced_ops, work.numbers), plan.with_numerics(device.target)
        variables = list(sizes.variables)

        def graph() -> Graph:
            return assemble(calls, sizes.formulas, changing)

        # A collective names a group, which means nothing in another process.
        is_kept = not any(x.structure.is_effect for x in calls.traced_ops)
        card = device.description * target.numerics.is_tuned
        particulars = sizes.digest, bytes(changing).hex(), built_in.tobytes().hex(), card
        entry = disk.Entry(self.on_disk(), calls.key, target, *particulars) if self.on_disk and is_kept else None
        record = None if entry is None else entry.read()
        was_on_disk = record is not None
        tuner = None
        if target.numerics.is_tuned:
            cache, winners = self.on_disk() if self.on_disk else None, dict(record.winners if record else ())
            tuner = Tuner(device, target, dict(zip(variables, values, strict=True)), cache, self.winners, winners)
        if record is None or diagnostics.is_dumping():  # a dump is written by the build
            record = plan.build(graph(), calls.key.donated, target, device, tuner).record(variables)
            record = replace(record, winners=tuple(tuner.winners.items())) if tuner else record
        if entry is not None and not was_on_disk:
            entry.write(record)
        key = calls.key
        found = Plan(
            record, device, variables, lambda: plan.compile_graph(graph(), key.donated, target, tuner), key.activations
        )
        return found, was_on_disk
