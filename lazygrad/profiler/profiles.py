"""Starting and stopping a profile, by hand or by a schedule."""

from __future__ import annotations

import enum
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from lazygrad import execution
from lazygrad.engine import recorder
from lazygrad.profiler.events import EventList
from lazygrad.profiler.ranges import record_function
from lazygrad.profiler.recording import Recording
from lazygrad.profiler.schedules import ProfilerAction
from lazygrad.profiler.traces import write_trace


class ProfilerActivity(enum.Enum):
    CPU = 0  # the host's work, and kernels on the CPU
    CUDA = 1  # kernels on a GPU, under either backend


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


class profile:
    """Records a block, or the steps that `schedule` picks. Shapes, lines and operation counts are always recorded.

    Pending work that the program holds runs before the recording begins, and again before it ends.
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        schedule: Callable[[int], ProfilerAction] | None = None,
        on_trace_ready: Callable[[profile], Any] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        acc_events: bool = False,
    ) -> None:
        self.activities = supported_activities() if activities is None else set(activities)
        if not self.activities or not self.activities <= supported_activities():
            raise ValueError("profile: `activities` takes ProfilerActivity.CPU, ProfilerActivity.CUDA or both")
        self.schedule, self.on_trace_ready = schedule, on_trace_ready
        self.step_num = 0
        self._with_memory, self._accumulates = profile_memory, acc_events
        self._origin = time.perf_counter()
        self._is_started = False
        self._recording: Recording | None = None
        self._step_range: record_function | None = None
        self._events: EventList | None = None

    @property
    def current_action(self) -> ProfilerAction:
        return ProfilerAction.RECORD if self.schedule is None else self.schedule(self.step_num)

    def __enter__(self) -> profile:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._is_started = False
        self._end_step()
        self._end_recording(run_pending=kind is None)

    def start(self) -> None:
        if self._is_started:
            raise RuntimeError("profile: it is running already")
        self._is_started = True
        self._begin_step()

    def stop(self) -> None:
        self.__exit__(None)

    def step(self) -> None:
        """Tell it that a step of the loop has ended."""
        ends_cycle = self.current_action is ProfilerAction.RECORD_AND_SAVE
        self._end_step()
        if ends_cycle:
            self._end_recording()
        self.step_num += 1
        if self._is_started:
            self._begin_step()

    def _begin_step(self) -> None:
        if self.current_action in (ProfilerAction.NONE, ProfilerAction.WARMUP):
            return self._end_recording()
        if self._recording is None:
            recorder.flush_held()
            execution.synchronize()
            wanted = (x in self.activities for x in (ProfilerActivity.CPU, ProfilerActivity.CUDA))
            self._recording = Recording(next(wanted), next(wanted), self._origin)
        if self.schedule is not None:
            self._step_range = record_function(f"ProfilerStep#{self.step_num}").__enter__()

    def _end_step(self) -> None:
        if self._step_range is not None:
            self._step_range.__exit__()
            self._step_range = None

    def _end_recording(self, run_pending: bool = True) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        try:
            if run_pending:
                recorder.flush_held()
        finally:
            with recorder.lock:
                self._events = EventList([*(self._events or ()) * self._accumulates, *recording.finish()])
        if self.on_trace_ready is not None:
            self.on_trace_ready(self)

    def events(self) -> EventList:
        """In order of their start."""
        if self._events is None:
            raise RuntimeError("profile: nothing has been recorded yet. Ask after the block, or after an active step.")
        return self._events

    def key_averages(self, group_by_input_shape: bool = False, group_by_stack_n: int = 0) -> EventList:
        return self.events().key_averages(group_by_input_shape, group_by_stack_n)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a trace for Perfetto. A name that ends in `.gz` gets it compressed."""
        write_trace(self.events(), path, self._with_memory)
