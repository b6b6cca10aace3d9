"""All that a page says about one plan, as plain data."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from lazygrad.codegen.generate import Generated
from lazygrad.engine.plans.plan import Plan
from lazygrad.engine.record.sites import Site, line_of
from lazygrad.engine.watching import Provenance
from lazygrad.graph.index import Expr, evaluate
from lazygrad.graph.registry import BACKENDS
from lazygrad.graph.target import Target
from lazygrad.reports.calls import CallNode, calls_of
from lazygrad.reports.quotes import quote
from lazygrad.reports.trials import roofs
from lazygrad.runtime.device import Device
from lazygrad.schedule.allocation.assign import Schedule
from lazygrad.schedule.fusion.collectives import is_collective
from lazygrad.schedule.loop import Loop
from lazygrad.schedule.terms import Buffer
from lazygrad.schedule.tuning.cost import cost


@dataclass
class PlanReport:
    """One plan as a page shows it, with its times if it ran."""

    provenance: Provenance
    schedule: Schedule
    kernels: Sequence[Generated]
    sizes: Mapping[Expr, int]
    target: Target
    device: Device | None = None
    times: Sequence[Sequence[float]] = ()  # for some runs, the seconds of each kernel
    note: str = ""  # such as why there are none
    runs: int = 0

    @classmethod
    def of(cls, plan: Plan, sizes: Mapping[Expr, int], provenance: Provenance) -> PlanReport:
        return cls(provenance, plan.schedule, plan.kernels, sizes, plan.device.target, plan.device)


@dataclass
class Contents:
    """Builds a page's JSON. Each source and line is in it once, and plans refer to them by position."""

    sources: dict[str, int] = field(default_factory=dict)
    lines: dict[tuple[str, int, str], int] = field(default_factory=dict)

    def of(self, subjects: Sequence[PlanReport]) -> dict[str, Any]:
        plans = list(map(self._plan, subjects))
        return {"plans": plans, "sources": list(self.sources), "lines": list(self.lines)}

    def _plan(self, subject: PlanReport) -> dict[str, Any]:
        loops, device = subject.schedule.loops, subject.device
        seconds = [statistics.median(times) for times in zip(*subject.times, strict=True)] or [None] * len(loops)
        peaks = roofs(device) if device and subject.times and device.offloader is None else None
        parts = zip(loops, subject.kernels, seconds, _splits(subject.schedule), _memory(subject), strict=True)
        return {
            "device": f"{device.name} ({device.description})" if device else subject.target.backend,
            "backend": subject.target.backend,
            "language": BACKENDS[subject.target.backend].language,
            "runs": subject.runs,
            "note": subject.note,
            "roofs": peaks and peaks._asdict(),
            "calls": list(map(self._call, calls_of(subject.provenance, loops))),
            "kernels": [
                self._kernel(loop, kernel, subject) | {"seconds": time, "splits": splits, "memory": memory}
                for loop, kernel, time, splits, memory in parts
            ],
        }

    def _line(self, site: Site | None) -> int | None:
        return None if site is None else self.lines.setdefault((*line_of(site), quote(site)), len(self.lines))

    def _call(self, call: CallNode) -> dict[str, Any]:
        return {
            "op": call.op,
            "results": [f"{dtype.name}{list(shape)}" for shape, dtype in call.results],
            "operands": call.operands,
            "line": self._line(call.site),
            "kernels": call.kernels,
            "input": call.is_input,
        }

    def _kernel(self, loop: Loop, kernel: Generated, subject: PlanReport) -> dict[str, Any]:
        blocks, step = evaluate(kernel.blocks, subject.sizes), subject.provenance.main_step(loop)
        return {
            "name": kernel.name,
            "kind": loop.kind,
            "line": None if step is None else self._line(subject.provenance.sites[step]),
            "launch": [blocks, kernel.threads if subject.target.is_gpu else None],
            "source": self.sources.setdefault(kernel.source, len(self.sources)),
            "loop": self.sources.setdefault(str(loop), len(self.sources)),
            **cost(loop, subject.sizes)._asdict(),
        }


def _splits(schedule: Schedule) -> list[list[tuple[int, str]]]:
    """For each kernel: the position of each kernel that it reads from, and why the two were not fused."""
    writers: dict[Buffer, list[int]] = {}  # by home, since a copy that was not needed has no kernel
    found = []
    for position, loop in enumerate(schedule.loops):
        reasons, splits = {x.buffer: x.reason for x in reversed(loop.splits)}, dict[int, str]()
        for buffer in loop.reads:
            for writer in writers.get(schedule.home(buffer), ()):
                splits.setdefault(writer, reasons.get(buffer) or _unrecorded(schedule.loops[writer], loop))
        found.append(sorted(splits.items(), reverse=True))
        for buffer in loop.writes:
            others = writers.get(schedule.home(buffer), []) if buffer.in_pieces else []
            writers[schedule.home(buffer)] = [*others, position]
    return found


def _unrecorded(writer: Loop, reader: Loop) -> str:
    """Why two loops are apart, where fusion never compared them and so noted no reason."""
    if is_collective(writer) or is_collective(reader):
        return "a collective is run by a library, on stored values"
    return "a collective or a checkpoint's barrier stands between them, or a very long program was divided there"


class _LiveBytes(NamedTuple):
    inputs: int
    results: int  # that have been written so far
    temporaries: int


def _memory(subject: PlanReport) -> list[_LiveBytes]:
    """The plan's memory during each kernel."""
    schedule, count = subject.schedule, len(subject.schedule.loops)

    def live(spans: Mapping[Buffer, tuple[int, int]]) -> list[int]:
        changes = [0] * (count + 1)
        for buffer, (first, last) in spans.items():
            changes[first] += (nbytes := evaluate(buffer.nbytes, subject.sizes))
            changes[last + 1] -= nbytes
        return list(accumulate(changes[:count]))

    inputs = live(dict.fromkeys(schedule.inputs, (0, count - 1)))
    results = live({x: (first, count - 1) for x, first in schedule.first_uses().items()})
    return list(map(_LiveBytes, inputs, results, live(schedule.lifetimes())))
