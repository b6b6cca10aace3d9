"""Listens to the engine and the runtime, and turns what it heard into events."""

from __future__ import annotations

import bisect
import functools
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from lazygrad.engine.plans.bound import BoundPlan
from lazygrad.engine.plans.plan import Plan
from lazygrad.engine.record.lazy import next_serial
from lazygrad.engine.watching import Provenance, watchers
from lazygrad.graph.index import Expr, evaluate
from lazygrad.profiler.events import EventList, FunctionEvent
from lazygrad.runtime import activity
from lazygrad.runtime.counters import counters
from lazygrad.runtime.device import Timing
from lazygrad.schedule.loop import Loop
from lazygrad.schedule.tuning.cost import Cost, cost

MAX_UNREAD = 20_000  # launches whose times are still on a device, where each holds an event
_PREFIXES = {"range": "", "cache_miss": "plan: "}  # of the names of activities. By default it is their kind.


@dataclass
class _Run:
    bound: BoundPlan
    provenance: Provenance
    timing: Timing
    thread: int
    serial: int


class _KernelEvent(NamedTuple):
    event: FunctionEvent
    serial: int  # of its main call, which says what ranges it belongs to


class Recording:
    def __init__(self, on_host: bool, on_gpus: bool, with_memory: bool, origin: float) -> None:
        self._on_host, self._on_gpus, self._with_memory, self._origin = on_host, on_gpus, with_memory, origin
        self._activities: list[activity.Activity] = []
        self._unread: list[_Run] = []
        self._unread_launches = 0
        self._kernels: list[_KernelEvent] = []
        self._costs: dict[BoundPlan, list[Cost]] = {}
        self._new_bytes = functools.cache(_new_bytes)
        self._free_from: dict[str, float] = {}  # when each device's last kernel ended
        self._start = time.perf_counter()
        activity.listeners.append(self._hear)
        watchers.append(self)

    def _hear(self, heard: activity.Activity) -> None:
        if heard.kind == "launch" and self._with_memory:
            heard = heard._replace(details=heard.details | {"bytes_in_use": counters.bytes_in_use})
        self._activities.append(heard._replace(start=max(heard.start, self._start)))

    def wants_times(self, bound: BoundPlan) -> bool:
        return self._on_gpus if bound.device.target.is_gpu else self._on_host

    def ran(self, bound: BoundPlan, provenance: Provenance, timing: Timing | None) -> None:
        if timing is not None and self.wants_times(bound):
            self._unread.append(_Run(bound, provenance, timing, threading.get_native_id(), next_serial()))
            self._unread_launches += len(bound.plan.record.launches)
            if self._unread_launches > MAX_UNREAD:
                self._read_times()

    def finish(self) -> EventList:
        watchers.remove(self)
        activity.listeners.remove(self._hear)
        self._read_times()
        ranges: list[tuple[FunctionEvent, range]] = []
        events = EventList(x.event for x in self._kernels)
        for heard in self._activities if self._on_host else ():
            details = dict(heard.details)
            length = (heard.end - heard.start) * 1e6
            name, start = _PREFIXES.get(heard.kind, f"{heard.kind} ") + heard.name, self._microseconds(heard.start)
            events.append(FunctionEvent(name, heard.kind, start, heard.thread, 1, length, length, details=details))
            events[-1].nbytes = details.pop("bytes", 0)
            if heard.kind == "range":
                ranges.append((events[-1], details.pop("serials")))
        events.sort(key=lambda x: (x.start, -x.cpu_time_total))
        _subtract_children(events)
        _credit_ranges(ranges, self._kernels)
        return events

    def _microseconds(self, moment: float) -> float:
        return (moment - self._origin) * 1e6

    def _read_times(self) -> None:
        runs, self._unread, self._unread_launches = self._unread, [], 0
        for run in runs:
            self._add_kernels(run)

    def _add_kernels(self, run: _Run) -> None:
        plan, device, provenance = run.bound.plan, run.bound.device.name, run.provenance
        if run.bound not in self._costs:
            self._costs[run.bound] = [cost(loop, run.bound.sizes) for loop in plan.schedule.loops]
        parts = zip(run.timing(), plan.kernels, plan.schedule.loops, self._costs[run.bound], strict=True)
        new_bytes = self._new_bytes(plan.whole or plan, *run.bound.sizes.items()) if self._with_memory else Counter()
        for span, kernel, loop, (nbytes, flops) in parts:
            # A device's clock is tied to the host's only within microseconds, and its kernels did not overlap.
            start, length = max(self._microseconds(span.start), self._free_from.get(device, 0)), span.seconds * 1e6
            self._free_from[device], on_host = start + length, length if device == "cpu" else 0
            event = FunctionEvent(kernel.name, "kernel", start, run.thread, 1, on_host, on_host, length, length)
            event.flops, event.nbytes, event.device, serial = flops, nbytes, device, run.serial
            if device == "cpu":
                event.cpu_memory_usage = event.self_cpu_memory_usage = new_bytes[loop]
            else:
                event.device_memory_usage = event.self_device_memory_usage = new_bytes[loop]
            if (step := provenance.main_step(loop)) is not None:
                event.input_shapes = [list(x.shape) for x in provenance.operands(step)]
                event.stack = ["{}:{}".format(*line)] if (line := provenance.line(step)) else []
                serial = provenance.serials[step] if provenance.serials else serial
            self._kernels.append(_KernelEvent(event, serial))


def _new_bytes(plan: Plan, *sizes: tuple[Expr, int]) -> Counter[Loop]:
    """The bytes that each loop is the first to write. Members of bundles count too: they may run alone."""
    found, seen = Counter[Loop](), set(plan.schedule.inputs)
    for loop in plan.schedule.loops:
        for part in loop.members or [loop]:
            fresh = set(map(plan.schedule.home, part.writes)) - seen
            seen |= fresh
            found.update(dict.fromkeys([loop, part], sum(evaluate(x.nbytes, dict(sizes)) for x in fresh)))
    return found


def _subtract_children(events: list[FunctionEvent]) -> None:
    """Take nested events' time out of each event's own. They come in order of their start, with the longer first."""
    open_events: dict[int, list[FunctionEvent]] = defaultdict(list)
    for event in (x for x in events if x.cpu_time_total):
        around = open_events[event.thread]
        while around and around[-1].start + around[-1].cpu_time_total < event.start + event.cpu_time_total / 2:
            around.pop()
        if around:
            around[-1].self_cpu_time_total = max(around[-1].self_cpu_time_total - event.cpu_time_total, 0)
        around.append(event)


def _credit_ranges(ranges: list[tuple[FunctionEvent, range]], kernels: list[_KernelEvent]) -> None:
    """Add each kernel's time and memory to the ranges in which its main call was recorded."""
    kernels = sorted(kernels, key=lambda x: (x.event.thread, x.serial))
    keys = [(x.event.thread, x.serial) for x in kernels]
    for event, serials in ranges:
        first, last = (bisect.bisect_left(keys, (event.thread, x)) for x in (serials.start, serials.stop))
        for kernel, _ in kernels[first:last]:
            event.device_time_total += kernel.device_time_total
            event.cpu_memory_usage += kernel.cpu_memory_usage
            event.device_memory_usage += kernel.device_memory_usage
            kernel.details.setdefault("ranges", []).append(event.name)
