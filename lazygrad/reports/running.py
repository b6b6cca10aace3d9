"""Watches a stretch of a program, and writes a page on the plans that it ran."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping

from lazygrad.engine import recorder
from lazygrad.engine.plans.bound import BoundPlan
from lazygrad.engine.plans.plan import Plan
from lazygrad.engine.watching import Provenance, watchers
from lazygrad.graph.index import Expr
from lazygrad.reports.contents import PlanReport
from lazygrad.reports.page import destination, write_page
from lazygrad.reports.quotes import quote
from lazygrad.runtime.device import Timing
from lazygrad.schedule.loop import Loop

TIMED_RUNS = 6  # of each plan. The later ones run at full speed.
MAX_WATCHED = 512  # plans
MAX_SHOWN = 40


class _PlanRuns:
    def __init__(self, plan: Plan, sizes: Mapping[Expr, int], provenance: Provenance) -> None:
        self.subject = PlanReport.of(plan, sizes, provenance)
        self.times: list[list[float]] = []
        self._parts: dict[Loop, float] = {}  # the seconds so far of a run that goes a kernel at a time
        for site in set(filter(None, provenance.sites)):  # now, since a file may be edited during a long run
            quote(site)

    @property
    def seconds(self) -> float:
        return self.subject.runs * min(map(sum, self.times), default=0)

    def add_run(self, bound: BoundPlan, provenance: Provenance, times: list[float] | None) -> None:
        if times is not None:
            if self.subject.sizes != bound.sizes:  # the page shows one set of sizes
                self.subject.sizes, self.subject.provenance, self.times = bound.sizes, provenance, []
            self.times.append(times)
            self.subject.times = self.times[1:] or self.times
        self.subject.runs += 1

    def add_part(self, bound: BoundPlan, provenance: Provenance, times: list[float] | None) -> None:
        """Note one kernel of a plan that runs a kernel at a time. The last one completes the run."""
        [part], loops, seconds = bound.plan.schedule.loops, self.subject.schedule.loops, self._parts
        self.subject.note = "It did not fit in memory, and ran a kernel at a time."
        seconds[part] = sum(times or ())
        if part in (loops[-1], *loops[-1].members[-1:]):
            whole = [sum(seconds.pop(x, 0) for x in (loop, *loop.members)) for loop in loops]
            self.add_run(bound, provenance, None if times is None else whole)


class _Watcher:
    def __init__(self) -> None:
        self.seen: dict[Plan, _PlanRuns] = {}

    def wants_times(self, bound: BoundPlan) -> bool:
        seen = self.seen.get(bound.plan.whole or bound.plan)
        return seen is None or seen.subject.runs < TIMED_RUNS

    def ran(self, bound: BoundPlan, provenance: Provenance, timing: Timing | None) -> None:
        plan = bound.plan.whole or bound.plan
        if plan not in self.seen:
            if len(self.seen) >= MAX_WATCHED:
                del self.seen[min(self.seen, key=lambda plan: self.seen[plan].seconds)]
            self.seen[plan] = _PlanRuns(plan, bound.sizes, provenance)
        times = [span.seconds for span in timing()] if timing is not None and self.wants_times(bound) else None
        (self.seen[plan].add_run if plan is bound.plan else self.seen[plan].add_part)(bound, provenance, times)

    def subjects(self) -> list[PlanReport]:
        """The plans to show, with those that took the most time first."""
        longest = sorted(self.seen.values(), key=lambda x: (x.subject.runs > 1, x.seconds), reverse=True)
        return [x.subject for x in longest[:MAX_SHOWN]]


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
