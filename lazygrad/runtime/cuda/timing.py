"""Times on the GPU's own clock, from events in its stream."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from lazygrad.runtime.compiler import Compiler
from lazygrad.runtime.cuda.driver import BoundLaunch, Driver
from lazygrad.runtime.device import Mark, Span, Timing
from lazygrad.runtime.launch import Launch, Source, Word
from lazygrad.weak import when_dropped

NANOSECONDS_TO_QUEUE = 20_000  # a launch and its event, on a slow host
MAX_QUEUED = 500  # launches. The driver makes the host wait after about a thousand entries.

_PAUSE = Source(
    "pause_stream",
    """extern "C" __global__ void pause_stream(unsigned long long nanoseconds) {
    unsigned long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
}
""",
)


class Stopwatch:
    """Makes the marks of one device, and uses their events again. It is called inside `with driver:`."""

    def __init__(self, driver: Driver, compiler: Compiler) -> None:
        self.driver, self._compiler = driver, compiler
        self._idle_events: list[object] = []
        self._nanoseconds = np.zeros(1, np.uint64)

    def mark(self) -> CudaMark:
        mark = CudaMark(self.driver, self._idle_events.pop() if self._idle_events else self.driver.new_event())
        when_dropped(mark, self._idle_events.append, mark.event)
        self.driver.record(mark.event)
        return mark

    @cached_property
    def _pause(self) -> BoundLaunch:
        [program] = (x.program for x in self._compiler.fetch([_PAUSE]))
        address = np.array([self._nanoseconds.ctypes.data], np.uint64)
        return BoundLaunch(Launch(program, 1, 1, 0, (Word(0, 8),)), address)

    def time(self, launchers: Sequence[Callable[[], None]]) -> Timing:
        """Time each launch. The GPU first pauses while they are queued, or it would measure the host's delays."""
        self._nanoseconds[0] = min(len(launchers) + 1, MAX_QUEUED) * NANOSECONDS_TO_QUEUE
        marks = []
        for start in (self.driver.launcher(self._pause), *launchers):
            start()
            marks.append(self.mark())
        return lambda: self._spans(marks)

    def _spans(self, marks: Sequence[CudaMark]) -> list[Span]:
        with self.driver:
            now = self.mark()
            self.driver.wait(now.event)
            first = time.perf_counter() - self.driver.seconds_between(marks[0].event, now.event)
            lengths = [self.driver.seconds_between(a.event, b.event) for a, b in pairwise(marks)]
        return [Span(*ends) for ends in pairwise(accumulate(lengths, initial=first))]


class CudaMark(Mark):
    def __init__(self, driver: Driver, event: object) -> None:
        self._driver, self.event = driver, event

    def is_reached(self) -> bool:
        with self._driver:
            return self._driver.has_happened(self.event)

    def wait(self) -> None:
        with self._driver:
            self._driver.wait(self.event)

    def seconds_until(self, later: Mark) -> float:
        assert isinstance(later, CudaMark)
        self.wait()
        later.wait()
        with self._driver:
            return self._driver.seconds_between(self.event, later.event)
