"""Lets the profiler and the reports see each plan that runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from lazygrad.engine.plans.key import Calls, TracedStep
from lazygrad.engine.record.sites import Site, line_of
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.value import Value
from lazygrad.runtime.device import Timing
from lazygrad.schedule.loop import Loop

if TYPE_CHECKING:
    from lazygrad.engine.plans.bound import BoundPlan


class Provenance(NamedTuple):
    """Where in the program a plan's calls were made. There is a site and a serial for each step."""

    steps: Sequence[TracedStep]
    outputs: Sequence[int]
    sites: Sequence[Site | None]
    serials: Sequence[int]  # empty for a replay, whose calls are not recorded again

    @classmethod
    def of(cls, work: Calls, sites: Sequence[Site | None], serials: Sequence[int]) -> Provenance:
        return cls(list(work.key.steps_with(work.traced_ops)), work.key.outputs, sites, serials)

    def traced_op(self, step: int) -> TracedOp:
        return cast(TracedOp, self.steps[step].action)

    def operands(self, step: int) -> Sequence[Value]:
        """Placeholders with the shapes and dtypes of a call's tensors."""
        return self.traced_op(step).graph.inputs[: self.traced_op(step).arity]

    def line(self, step: int) -> tuple[str, int] | None:
        return None if (site := self.sites[step]) is None else line_of(site)

    def main_step(self, loop: Loop) -> int | None:
        """The call that a kernel is mostly about: its product, or else its last."""
        steps = [x.step for x in loop.origins if x.step is not None]
        return max(steps, key=lambda step: (self.traced_op(step).structure.is_heavy, step), default=None)


class Watcher(Protocol):
    def wants_times(self, bound: BoundPlan) -> bool: ...

    def ran(self, bound: BoundPlan, provenance: Provenance, timing: Timing | None) -> None:
        """Called once the plan is launched. Its kernels may not have finished."""


watchers: list[Watcher] = []
