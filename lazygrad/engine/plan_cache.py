"""Finds the plan for some work, or builds one.

The first lookup is by the exact calls. Behind it, a family holds the plans for all work of one structure. Whatever
size or number has differed within a family is a run-time argument in the plans that it builds from then on.
"""

from __future__ import annotations

import struct
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lazygrad.engine import collector, diagnostics
from lazygrad.engine.assemble import Calls, assemble, changing_at_first
from lazygrad.engine.bound_plan import BoundPlan
from lazygrad.engine.extents import Extents
from lazygrad.engine.plan import Plan
from lazygrad.engine.recent import Recent
from lazygrad.graph.index import Index, evaluate, total
from lazygrad.runtime import progress
from lazygrad.runtime.device import Device
from lazygrad.runtime.process import interrupt
from lazygrad.settings import settings

MAX_ENTRIES = 512
MAX_FAMILIES = 512
MAX_VARIANTS = 8  # plans in a family
MAX_EXAMPLES = 6  # of a family's sizes

# A general plan that keeps meeting the same large sizes is worth compiling again for exactly those.
SETTLED_RUNS = 4
SETTLED_SECONDS = 0.05
FLOPS_OF_A_CORE = 5e10


@dataclass
class _Variant:
    plan: Plan
    extents: Extents
    fixed: np.ndarray  # which numbers and constants it has built in
    bits: np.ndarray  # and what they are

    @cached_property
    def work(self) -> tuple[Index, Index]:
        """Of the kernels that depend on run-time sizes, and of the others. A byte counts as five operations."""
        costs = [loop.flops + 5 * loop.nbytes for loop in self.plan.schedule.loops]
        return total(x for x in costs if not isinstance(x, int)), total(x for x in costs if isinstance(x, int))


class _Family:
    def __init__(self, changing: list[bool], bits: np.ndarray) -> None:
        self.changing, self.bits = np.array(changing, bool), bits
        self.examples: list[np.ndarray] = []
        self.variants: list[_Variant] = []
        self.last: object = None  # the entry that ran last
        self.streak = 0  # and how often in a row


class _Entry:
    """A bound plan, and the test that a call's numbers are those that it has built in."""

    def __init__(self, family: _Family, variant: _Variant, bound: BoundPlan, pack: Any, count: int) -> None:
        self.family, self.bound, self.pack = family, bound, pack
        mask = -variant.fixed[:count].astype(np.int64)
        self.mask, self.expected = (int.from_bytes(x.tobytes()) for x in (mask, mask & variant.bits[:count]))
        self.patience = _patience(variant, bound) if bound.sizes else None


def _patience(variant: _Variant, bound: BoundPlan) -> float | None:
    """After how many runs in a row to compile for these sizes. Never, if most of the time would stay as it is."""
    general, fixed = (evaluate(x, bound.sizes) / (FLOPS_OF_A_CORE * bound.device.target.cores) for x in variant.work)
    return max(SETTLED_RUNS, SETTLED_SECONDS / general) if 2 * general > fixed else None


class PlanCache:
    def __init__(self) -> None:
        self.entries: Recent[Any, _Entry] = Recent(MAX_ENTRIES)
        self.families: Recent[Any, _Family] = Recent(MAX_FAMILIES)

    def find(self, work: Calls, device: Device) -> BoundPlan:
        key = (work.outline, settings.numerics)
        entry = self.entries.get(key)
        if entry is None or (entry.mask and int.from_bytes(entry.pack(*work.numbers)) & entry.mask != entry.expected):
            entry = self.entries.remember(key, self._resolve(work, device, exact=False))
        self.entries.move_to_end(key)
        family = entry.family
        if entry.patience is None:
            family.last = None
            return entry.bound
        family.streak = family.streak + 1 if family.last == id(entry) else 1
        if family.streak > entry.patience:
            entry = self.entries[key] = self._resolve(work, device, exact=True)
        family.last = id(entry)
        return entry.bound

    @interrupt.insisting()
    def _resolve(self, work: Calls, device: Device, exact: bool) -> _Entry:
        signatures = work.outline.signatures
        pack = struct.Struct("<" + "".join([s.number_format for s in signatures])).pack
        bits = np.frombuffer(pack(*work.numbers) + b"".join([s.constant_bits for s in signatures]), np.int64)
        sizes = np.concatenate([s.sizes for s in signatures])
        key = (device.name, settings.numerics, work.outline.structure())
        family = self.families.remember(key, self.families.get(key) or _Family(changing_at_first(work), bits))
        for variant in () if exact else sorted(family.variants, key=lambda x: len(x.extents.variables)):
            values = variant.extents.match(sizes)
            if values is not None and np.array_equal(bits[variant.fixed], variant.bits[variant.fixed]):
                break
        else:
            variant = self._build(family, work, device, sizes, bits, exact)
            values = variant.extents.match(sizes)
            assert values is not None
        bound = BoundPlan(variant.plan, values, [number for s in signatures for number in s.constants])
        return _Entry(family, variant, bound, pack, len(work.numbers))

    def _build(
        self, family: _Family, work: Calls, device: Device, sizes: np.ndarray, bits: np.ndarray, exact: bool
    ) -> _Variant:
        is_new = not any(np.array_equal(sizes, x) for x in family.examples)
        if not family.variants:
            reason = "these calls are new"
        else:
            reason = "its sizes have settled" if exact else "a size changed" if is_new else "a number changed"
        others = [x for x in family.examples if not np.array_equal(sizes, x)]
        family.examples = [*others[1 - MAX_EXAMPLES :], sizes]
        family.changing |= bits != family.bits
        extents = Extents([sizes] if exact else family.examples)
        start = time.perf_counter()
        collector.pause()  # a build makes many objects that live on
        try:
            with progress.waiting():
                plan = Plan(assemble(work, extents.sizes, family.changing.tolist()), work.outline.donated, device)
        finally:
            collector.resume()
        diagnostics.built(plan, len(work.outline.signatures), reason, start)
        variant = _Variant(plan, extents, ~family.changing, bits)
        family.variants = [*family.variants[1 - MAX_VARIANTS :], variant]
        return variant
