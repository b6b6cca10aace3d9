"""Starting and stopping a profile, by hand or by a schedule."""

from __future__ import annotations

import contextlib
import enum
import json
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from lazygrad import execution
from lazygrad.engine import recorder
from lazygrad.profiler.dropped import DroppedOutputs
from lazygrad.profiler.events import EventList
from lazygrad.profiler.ranges import record_function
from lazygrad.profiler.recording import Recording
from lazygrad.profiler.schedules import ProfilerAction
from lazygrad.profiler.traces import write_stacks, write_trace


class ProfilerActivity(enum.Enum):
    CPU = 0  # the host's work, and kernels on the CPU
    CUDA = 1  # kernels on a GPU, under either backend


def supported_activities() -> set[ProfilerActivity]:
    return set(ProfilerActivity)


class profile:
    """Records a block, or the steps that `schedule` picks. Shapes, lines and operation counts are always recorded.

    Pending work that the program holds runs before the recording begins, and at the end of each step and of the block.
    So does a module call whose output the program has dropped without using it.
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
        use_cuda: bool | None = None,
    ) -> None:
        self.activities = supported_activities() if activities is None else set(activities)
        if not self.activities or not self.activities <= supported_activities():
            raise ValueError("profile: `activities` takes ProfilerActivity.CPU, ProfilerActivity.CUDA or both")
        if use_cuda is not None:
            (self.activities.add if use_cuda else self.activities.discard)(ProfilerActivity.CUDA)
        self.schedule, self.on_trace_ready = schedule, on_trace_ready
        self.step_num = 0
        self._with_memory, self._accumulates = profile_memory, acc_events
        self._origin = time.perf_counter()
        self._is_started = False
        self._recording: Recording | None = None
        self._step = contextlib.ExitStack()
        self._metadata: dict[str, Any] = {}
        self._events: EventList | None = None

    @property
    def current_action(self) -> ProfilerAction:
        return ProfilerAction.RECORD if self.schedule is None else self.schedule(self.step_num)

    @property
    def _is_watching(self) -> bool:
        """Whether this step is recorded or warms up. Both are cut into the same plans, so a warm-up compiles them."""
        return self._is_started and self.current_action is not ProfilerAction.NONE

    def __enter__(self) -> profile:
        self.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        is_watching, self._is_started = self._is_watching, False
        try:
            self._end_step(run_pending=is_watching and kind is None)
        finally:
            self._end_recording()

    def start(self) -> None:
        if self._is_started:
            raise RuntimeError("profile: it is running already")
        self._is_started = True
        try:
            self._begin_step()
        except BaseException:
            self._is_started = False
            raise

    def stop(self) -> None:
        self.__exit__(None)

    def step(self) -> None:
        """Tell it that a step of the loop has ended."""
        ends_cycle = self.current_action is ProfilerAction.RECORD_AND_SAVE
        self._end_step(run_pending=self._is_watching)
        if ends_cycle:
            self._end_recording()
        self.step_num += 1
        if self._is_started:
            self._begin_step()

    def _begin_step(self) -> None:
        if self.current_action in (ProfilerAction.NONE, ProfilerAction.WARMUP):
            self._end_recording()
        elif self._recording is None:
            recorder.flush_held()
            execution.synchronize()
            on_host, on_gpus = ProfilerActivity.CPU in self.activities, ProfilerActivity.CUDA in self.activities
            self._recording = Recording(on_host, on_gpus, self._with_memory, self._origin)
        if self._is_watching:
            self._dropped = DroppedOutputs()
            self._step.callback(self._dropped.stop)
        if self._recording is not None and self.schedule is not None:
            self._step.enter_context(record_function(f"ProfilerStep#{self.step_num}"))

    def _end_step(self, run_pending: bool) -> None:
        with self._step:
            if run_pending:
                self._dropped.run()
                recorder.flush_held()

    def _end_recording(self) -> None:
        recording, self._recording = self._recording, None
        if recording is None:
            return
        with recorder.lock:
            self._events = EventList([*(self._events or ()) * self._accumulates, *recording.finish()])
        if self.on_trace_ready is not None:
            self.on_trace_ready(self)

    def events(self) -> EventList:
        """The recorded events, in order of their start."""
        if self._events is None:
            raise RuntimeError("profile: nothing has been recorded yet. Ask after the block, or after an active step.")
        return self._events

    def key_averages(self, group_by_input_shape: bool = False, group_by_stack_n: int = 0) -> EventList:
        return self.events().key_averages(group_by_input_shape, group_by_stack_n)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a trace for Perfetto. A name that ends in `.gz` gets it compressed."""
        write_trace(self.events(), path, self._metadata)

    def export_stacks(self, path: str | os.PathLike[str], metric: str = "self_cpu_time_total") -> None:
        """Write the microseconds of each kernel under its line, as flame graphs take them."""
        write_stacks(self.events(), path, metric)

    def add_metadata(self, key: str, value: str) -> None:
        """Add an entry to the top level of the exported trace."""
        self._metadata[key] = value

    def add_metadata_json(self, key: str, value: str) -> None:
        self._metadata[key] = json.loads(value)
