"""Runs flushes: finds each one's plan, launches it, and gives the values their buffers."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar
from weakref import ref

from lazygrad.engine.flush.gather import Flush, FlushCache, Initializers, gather
from lazygrad.engine.flush.segments import Segment
from lazygrad.engine.memory.rollback import roll_back
from lazygrad.engine.plans.cache import PlanCache
from lazygrad.engine.record.lazy import Lazy, materialize
from lazygrad.engine.record.permutation import Permutation, permutation
from lazygrad.engine.record.tape import thread
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.cache import DiskCache, disk_cache
from lazygrad.runtime.distributed import group
from lazygrad.runtime.memory import OutOfMemoryError
from lazygrad.runtime.process import interrupt

P = ParamSpec("P")
T = TypeVar("T")

_NO_VIEWS: dict[int, Permutation] = {}

lock = threading.RLock()  # held while a plan is found and run
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


def with_signals_held(work: Callable[..., T], *arguments: Any) -> T:
    """Call `work` under the lock, and hold the program's signal handlers back, since one that reads would flush.

    Long work should return early once `interrupt.held` is set, and be called again, so that no handler waits long.
    """
    try:
        with lock:
            interrupt.hold(may_raise=True)
            return work(*arguments)
    finally:
        interrupt.resume()  # without the lock, since a handler may wait for a thread that needs it


def walking(walk: Callable[P, T]) -> Callable[P, T]:
    """Marks a function that follows pending calls, which a flush would replace, and whose operands it may overwrite.

    Meanwhile no other thread and no signal handler starts a flush, nor does the growth of the pending work.
    """

    def without_growth(arguments: Any, keywords: Any) -> T:
        tape = thread.tape
        try:
            tape.is_walking = True
            return walk(*arguments, **keywords)
        finally:
            tape.is_walking = False

    @functools.wraps(walk)
    def undisturbed(*arguments: P.args, **keywords: P.kwargs) -> T:
        if thread.tape.is_walking:  # the end of an inner walk must not let the signals through
            return walk(*arguments, **keywords)
        return with_signals_held(without_growth, arguments, keywords)

    return undisturbed


class Executor:
    """All that the engine remembers between flushes, and the steps that use it. Its callers hold the lock."""

    def __init__(self, on_disk: Callable[[], DiskCache] | None = disk_cache) -> None:
        self.flushes, self.plans = FlushCache(), PlanCache(on_disk)

    def run_or_split(
        self, device: str, roots: list[Lazy], recent: Sequence[ref[Lazy]], state: Sequence[ref[Lazy]]
    ) -> list[Segment]:
        """Compute the roots as one plan, or else return the segments that will, last first."""
        found = self.flushes.find(roots, recent, state)
        if isinstance(found, Flush):
            self.run(found, device)
            return []
        if not isinstance(found, Initializers):
            return found[::-1]
        while found.values:  # one by one, since those plans repeat, and equal values of one plan would share a buffer
            if (value := found.values.pop()).buffer is None:
                self.run_segments(self.run_or_split(device, [value], (), ()))
            del value
        roots = [x for x in roots if x.buffer is None]
        return self.run_or_split(device, roots, recent, ()) if roots else []

    def run_segments(self, segments: list[Segment]) -> None:
        """Run and remove segments from the end of the list, until it is empty or a signal waits."""
        whole = object()
        try:
            while segments:
                job = self.flushes.find_segment(segments[-1])
                if job.outputs:
                    self._launch(job, segments[-1].device, whole)
                del job, segments[-1]  # or the next segment could overwrite none of these values
                if interrupt.held:
                    return
        except OutOfMemoryError:
            roll_back([x for segment in segments for x in segment.roots], self._compute_alone)
            raise

    def run_update(self, calls: Sequence[Lazy], recent: Sequence[ref[Lazy]]) -> bool:
        """Run an update's bare calls in place, if that work has been seen before."""
        if (job := self.flushes.find_update(calls, recent)) is not None:
            self.run(job, calls[0].spec.device, calls)
        return job is not None

    def run(self, job: Flush, device: str, bare_calls: Sequence[Lazy] = ()) -> None:
        """Run one plan. If it does not fit in memory, its updates of state are rolled back."""
        try:
            self._launch(job, device)
        except OutOfMemoryError as error:
            if any(x.structure.is_effect for x in job.traced_ops):  # the other ranks roll nothing back
                group.job.note_failure(error)
            roll_back([*job.outputs, *bare_calls], self._compute_alone)
            raise

    def _compute_alone(self, value: Lazy) -> None:
        if value.buffer is None:
            self._launch(gather([value]), value.spec.device)

    def _launch(self, job: Flush, device: str, whole: object = None) -> None:
        """Find the plan, run it, and store its outputs. `whole` is one token for all the segments of a flush."""
        bound = self.plans.find(job, open_device(device), whole)
        inputs: list[Any] = [x.buffer for x in job.leaves]
        orders = bound.plan.record.orders
        views = {n: permutation(job.outputs[n].spec, order) for n, order in orders} if orders else _NO_VIEWS
        if bound.plan.holds_ctrl_c:
            interrupt.hold()
        elif not bound.plan.is_local:
            interrupt.release()
        materialize(job.outputs, bound.run(inputs, job.numbers, None, job.provenance), views)
        for value in job.deferred:
            value.deferred = True
        thread.tape.new_bytes += bound.output_bytes
