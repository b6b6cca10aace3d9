"""A plan is a graph compiled for a device. Its sizes may still be variables."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from lazygrad.codegen.generate import Generated, generate
from lazygrad.engine import diagnostics
from lazygrad.graph.graph import Graph
from lazygrad.graph.target import Target
from lazygrad.runtime import launch, progress
from lazygrad.runtime.counters import counters
from lazygrad.runtime.device import Device
from lazygrad.schedule.collectives import collective_of, is_collective
from lazygrad.schedule.loop import Loop
from lazygrad.schedule.memory import Schedule
from lazygrad.schedule.pipeline import schedule


def compile_graph(graph: Graph, donated: Sequence[bool], target: Target) -> tuple[Schedule, list[Generated]]:
    graph.verify()
    scheduled = schedule(graph, donated, target)
    scheduled.verify()
    loops = progress.counted(scheduled.loops, len(scheduled.loops), "writing")
    return scheduled, [generate(loop, scheduled.home, target) for loop in loops]


class Plan:
    whole: Plan | None = None  # if this is one loop of it

    def __init__(self, graph: Graph, donated: Sequence[bool], device: Device) -> None:
        self.device = device
        self.schedule, self.kernels = compile_graph(graph, donated, device.target)
        diagnostics.dump(graph, self.schedule, self.kernels, device.target)
        self._load()
        counters.plans_built += 1

    def _load(self) -> None:
        built = iter(self.device.build([launch.Source(x.name, x.source) for x in self.kernels if x.source]))
        self.programs = [collective_of(loop) if is_collective(loop) else next(built) for loop in self.schedule.loops]
        self.kernel_count = sum(not is_collective(loop) for loop in self.schedule.loops)
        self.lifetimes, self.first_uses = self.schedule.lifetimes(), self.schedule.first_uses()
        loops, home, inputs = self.schedule.loops, self.schedule.home, set(self.schedule.inputs)
        harmless = (not is_collective(loop) and inputs.isdisjoint(map(home, loop.writes)) for loop in loops)
        self.undoable = list(accumulate(harmless, min))  # for each loop: it and all before it are harmless
        written = {home(x) for loop in loops for x in loop.writes}
        self.overwritten = [slot for slot, x in enumerate(self.schedule.inputs) if x in written]
        # A wait for other ranks must stay open to Ctrl-C.
        self.is_local = self.kernel_count == len(loops)
        self.holds_ctrl_c = bool(self.overwritten) and self.is_local

    def alone(self, loop: Loop) -> Plan:
        """A plan for one of its loops, or a member of one. All buffers of the loop are its inputs."""
        part = copy.copy(self)
        part.whole = self
        part.schedule = replace(self.schedule, inputs=self.schedule.homes_of(loop), outputs=(), loops=(loop,))
        part.kernels = [generate(loop, self.schedule.home, self.device.target)]
        part._load()
        return part
