"""Watches a stretch of a program, and writes a page on the plans that it ran."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from lazygrad.engine import recorder
from lazygrad.engine.plan import BoundPlan, Plan
from lazygrad.engine.watching import Provenance, watchers
from lazygrad.reports.contents import Subject
from lazygrad.reports.page import destination, write_page
from lazygrad.runtime.device import Timing

TIMED_RUNS = 6  # of each plan. The later ones run at full speed.
MAX_WATCHED = 512  # plans
MAX_SHOWN = 40


@dataclass
class _Seen:
    bound: BoundPlan
    provenance: Provenance
    times: list[list[float]] = field(default_factory=list)
    runs: int = 0

    @property
    def seconds(self) -> float:
        return self.runs * min(map(sum, self.times), default=0)


class _Watcher:
    def __init__(self) -> None:
        self.seen: dict[Plan, _Seen] = {}

    def wants_times(self, bound: BoundPlan) -> bool:
        return bound.plan not in self.seen or self.seen[bound.plan].runs < TIMED_RUNS

    def ran(self, bound: BoundPlan, provenance: Provenance, timing: Timing | None) -> None:
        if bound.plan not in self.seen and len(self.seen) >= MAX_WATCHED:
            del self.seen[min(self.seen, key=lambda plan: self.seen[plan].seconds)]
        seen = self.seen.setdefault(bound.plan, _Seen(bound, provenance))
        if timing is not None and seen.runs < TIMED_RUNS:
            if seen.bound.sizes != bound.sizes:  # the page shows one set of sizes
                seen.bound, seen.provenance, seen.times = bound, provenance, []
            seen.times.append([span.seconds for span in timing()])
        seen.runs += 1

    def subjects(self) -> list[Subject]:
        """Those that took the most time first."""
        longest = sorted(self.seen.values(), key=lambda x: (x.runs > 1, x.seconds), reverse=True)[:MAX_SHOWN]
        return [Subject.of(x.bound, x.provenance, x.times[1:] or x.times, x.runs) for x in longest]


@contextlib.contextmanager
def reporting(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write the page of `explain` for the plans that run in a block, such as whole training steps.

    It is written even if the block raises.
    """
    path, watcher = destination(path), _Watcher()
    watchers.append(watcher)
    try:
        yield
    finally:
        with recorder.lock:
            watchers.remove(watcher)
        write_page(watcher.subjects(), path, "No kernel ran.")
