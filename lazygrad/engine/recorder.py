"""Records calls, and decides when they run."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import ref

import numpy as np

from lazygrad.cpython import collector
from lazygrad.engine.flush.gather import Flush, FlushCache, Initializers, gather, survey
from lazygrad.engine.flush.segments import Segment
from lazygrad.engine.memory import pressure, rollback
from lazygrad.engine.memory.remat import RematRecorder
from lazygrad.engine.plans.cache import PlanCache
from lazygrad.engine.record import checks, known
from lazygrad.engine.record.lazy import Lazy, materialize, pending
from lazygrad.engine.record.sites import Site
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.build import full
from lazygrad.graph.dtypes import DType, Number
from lazygrad.graph.graph import Graph
from lazygrad.runtime import activity
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.counters import counters
from lazygrad.runtime.device import Device, Download, host_bytes
from lazygrad.runtime.distributed import group
from lazygrad.runtime.memory import Buffer, OutOfMemoryError
from lazygrad.runtime.process import interrupt, is_lost
from lazygrad.settings import settings

if TYPE_CHECKING:
    from lazygrad.core.tracer import Tracer

META = "meta"  # a device whose values stay pending for ever, so that tensors there have only shapes

# Past either limit, pending work runs when the outermost module call ends. Past twice the limit it runs at once.
MAX_PENDING_CALLS = 8192
MAX_PINNED_BYTES = 256 << 20
INFERENCE_SHARE = 8  # of the bytes, after a module call without history: no backward pass could join that work


class Tape:
    """What one thread has recorded. It refers to calls weakly, so those that the program drops never run."""

    def __init__(self) -> None:
        self.recent: list[ref[Lazy]] = []  # since the last flush
        self.older: list[ref[Lazy]] = []
        self.gradients: list[ref[Lazy]] = []  # of the last backward pass
        self.doubtful: list[ref[Any]] = []  # the leaves of that pass, if it may have depended on a deferred check
        self.state: list[ref[Lazy]] = []  # what parameters and buffers have been set to lately
        self.state_limit = 0  # the length at which to drop those that are stored or gone
        self.new_bytes = 0  # in buffers made since the size of the pending work was last checked
        self.has_read = True  # from a GPU, since the last backward pass. See `overlap.py`.
        self.had_read = True  # the same, for the step before
        self.is_ahead = False  # of a GPU that may still be at that pass
        self.module_depth = 0
        self.site: Site | None = None  # for all calls, while only the library runs. It spares each a search.
        self.after_module: list[Callable[[Any], None]] = []  # they get the output of each outermost call
        self.remat_recorders: list[RematRecorder] = []  # of the checkpointed functions that are running
        self.before_flush: list[Callable[[Tape], None]] = []  # for those who need to know how values were computed
        self.effect_token: Lazy | None = None  # what the last collective gave. See `effects.py`.
        self.trace: Tracer | None = None  # while `jit` or `export` runs a function. Nothing is computed meanwhile.


class _Thread(threading.local):
    def __init__(self) -> None:
        self.tape = Tape()


thread = _Thread()
flushes, plans = FlushCache(), PlanCache()
lock = threading.RLock()  # held while a plan is found and run
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]


def record(
    traced_op: TracedOp, inputs: tuple[Lazy, ...], numbers: tuple[Number, ...], site: Site | None = None
) -> Sequence[Lazy]:
    """The results of one call."""
    tape = thread.tape
    if len(tape.recent) + len(tape.older) > MAX_PENDING_CALLS or tape.new_bytes > MAX_PINNED_BYTES:
        limit_growth()
    call = pending(traced_op.specs[0], traced_op, inputs, numbers)
    call.site = site
    if checks.active:
        call.checks = checks.inherited(inputs)
    if traced_op.single:
        results = [call]
        tape.recent.append(ref(call))
    else:
        results = _record_results(call, tape)
    if settings.eager:
        del call  # or it would count as a value that the program holds
        flush([x for x in results if not traced_op.structure.is_free], extra_outputs=False)
    return results


def _record_results(call: Lazy, tape: Tape) -> list[Lazy]:
    results, references, inputs = [], [], (call,)
    for position, spec in enumerate(call.action.specs):
        results.append(pending(spec, position, inputs, ()))
        results[position].checks = call.checks
        references.append(ref(results[position]))
    call.results = references
    tape.recent += references
    return results


def by_device(values: Iterable[Lazy]) -> dict[str, list[Lazy]]:
    """Those that are pending."""
    groups: dict[str, list[Lazy]] = {}
    for x in values:
        if x.buffer is None:
            if x.spec.device in groups:
                groups[x.spec.device].append(x)
            else:
                groups[x.spec.device] = [x]
    groups.pop(META, None)
    return groups


def with_effect_token(values: Iterable[Lazy]) -> list[Lazy]:
    return [*values, *filter(None, [thread.tape.effect_token])]


def flush(values: Iterable[Lazy], extra_outputs: bool = True) -> None:
    if thread.tape.trace is None:
        compute(values, extra_outputs)


def compute(values: Iterable[Lazy], extra_outputs: bool) -> None:
    """Compute the values. Riders are cheap held values, and pending collectives."""
    segments: list[Segment] = []
    _compute_until_signal(values, extra_outputs, segments)
    while segments:
        _compute_until_signal((), extra_outputs, segments)


def _compute_until_signal(values: Iterable[Lazy], extra_outputs: bool, segments: list[Segment]) -> None:
    """What has not run by then is left in `segments`, so that a long loop keeps no handler waiting."""
    tape, has_work = thread.tape, False
    try:
        with lock:
            groups = by_device(values if tape.effect_token is None or not extra_outputs else with_effect_token(values))
            if not groups and not segments:
                return
            has_work = True
            try:
                interrupt.hold(may_raise=True)  # a handler that reads would change the work that is being gathered
                for remat_recorder in tape.remat_recorders:
                    remat_recorder.note_pending(tape.recent, tape.older)
                for note in tape.before_flush:
                    note(tape)
                collector.pause()
                if interrupt.handler is not None:  # one may have run just before
                    groups = by_device([x for roots in groups.values() for x in roots])
                for device, roots in groups.items():
                    segments += _run_or_split(device, roots, tape.recent if extra_outputs else (), tape.state)
                if segments:
                    _run_segments(segments)
                if extra_outputs:
                    tape.older += _still_pending(tape.recent)
                    tape.recent = []
            finally:
                collector.after_flush(counters.taken_bytes)
    finally:
        if has_work:
            interrupt.resume()  # without the lock, since a handler may wait for a thread that needs it


def _run_or_split(
    device: str, roots: list[Lazy], recent: Sequence[ref[Lazy]], state: Sequence[ref[Lazy]]
) -> Sequence[Segment]:
    """Compute the roots as one plan, or else give the segments that will, last first."""
    found = flushes.find(roots, recent, state)
    if isinstance(found, Flush):
        _run_or_roll_back(found, device)
        return ()
    if not isinstance(found, Initializers):
        return found[::-1]
    while found.values:  # alone, since those plans repeat, and equal values of one plan would share a buffer
        if (value := found.values.pop()).buffer is None:
            _run_segments([*_run_or_split(device, [value], (), ())])
        del value
    roots = [x for x in roots if x.buffer is None]
    return _run_or_split(device, roots, recent, ()) if roots else ()


def _run_segments(segments: list[Segment]) -> None:
    whole = object()
    try:
        while segments:
            job = flushes.find_segment(segments[-1])
            if job.outputs:
                _run(job, segments[-1].device, whole)
            del job, segments[-1]  # or the next segment could overwrite none of these values
            if interrupt.held:
                return
    except OutOfMemoryError:
        rollback.roll_back([x for segment in segments for x in segment.roots], _compute_alone)
        raise


def run(job: Flush, device: str) -> None:
    """The caller holds the lock."""
    try:
        _run_or_roll_back(job, device)
    finally:
        interrupt.resume()


def _run_or_roll_back(job: Flush, device: str) -> None:
    try:
        _run(job, device)
    except OutOfMemoryError as error:
        if any(x.structure.is_effect for x in job.traced_ops):  # the other ranks withdraw nothing
            group.job.note_failure(error)
        rollback.roll_back(job.outputs, _compute_alone)
        raise


def _compute_alone(value: Lazy) -> None:
    if value.buffer is None:
        _run(gather([value]), value.spec.device)


def _run(job: Flush, device: str, whole: object = None) -> None:
    bound = plans.find(job, open_device(device), whole)
    inputs: list[Any] = [x.buffer for x in job.leaves]
    if bound.plan.holds_ctrl_c:
        interrupt.hold()
    elif not bound.plan.is_local:
        interrupt.release()
    materialize(job.outputs, bound.run(inputs, job.numbers, None, job.provenance))
    for value in job.deferred:
        value.deferred = True
    thread.tape.new_bytes += bound.output_bytes


def _still_pending(references: list[ref[Lazy]]) -> list[ref[Lazy]]:
    return [r for r in references if (x := r()) is not None and x.buffer is None]


def flush_held() -> None:
    """Compute everything that this thread has recorded and the program still holds."""
    tape = thread.tape
    if tape.trace is not None:
        tape.trace.on_flush()
        return
    with lock:
        flush([x for x in survey(tape.older + tape.recent)[0] if not is_lost(x.spec.device)], extra_outputs=False)
    tape.older, tape.recent, tape.new_bytes = [], [], 0


def limit_growth(is_inference: bool = False) -> None:
    """Run the pending work if it has grown large. Inside a module call it waits longer, to cut each step alike."""
    tape = thread.tape
    if tape.trace is not None:
        return
    slack = 2 if tape.module_depth else 1
    if len(tape.recent) + len(tape.older) > MAX_PENDING_CALLS * slack:
        tape.older, tape.recent = _still_pending(tape.older), _still_pending(tape.recent)
        if len(tape.recent) + len(tape.older) > MAX_PENDING_CALLS * slack // 2:
            flush_held()
    most = MAX_PINNED_BYTES // INFERENCE_SHARE if is_inference else MAX_PINNED_BYTES * slack
    if tape.new_bytes > most:
        tape.older, tape.new_bytes = _still_pending(tape.older), 0
        if survey(tape.older + tape.recent)[1] > most:
            flush_held()


def note_state(value: Lazy) -> None:
    """For the new value of a parameter or a buffer."""
    tape = thread.tape
    if value.buffer is None:
        tape.state.append(ref(value))
    if len(tape.state) > tape.state_limit:
        tape.state = _still_pending(tape.state)
        tape.state_limit = 2 * len(tape.state) + 16


def begin_backward() -> None:
    """A loop with no read and no optimizer still runs one step behind its recording."""
    tape, collector.expects_backward = thread.tape, False
    earlier, tape.gradients = tape.gradients, []
    if waiting := [x for reference in earlier if (x := reference()) is not None and x.buffer is None]:
        flush([x for x in waiting if not is_lost(x.spec.device)])


def end_backward(gradients: Iterable[Lazy]) -> None:
    thread.tape.gradients = list(map(ref, gradients))


def upload(array: np.ndarray, dtype: DType, device: str) -> Lazy:
    """A copy of the array, converted to the dtype."""
    start, array = time.perf_counter(), np.asarray(array, dtype.numpy, order="C")
    value = stored(Spec.of(array.shape, dtype, device), lambda opened: opened.upload(array))
    if device not in ("cpu", META) and known.is_worth_keeping(array, dtype):
        value.host = array.copy()
    if activity.listeners:
        activity.ended("copy", f"to {device}", start, bytes=array.nbytes)
    return value


def zeros(spec: Spec) -> Lazy:
    """Stored zeros, with a buffer of their own."""
    return stored(spec, lambda opened: opened.allocate_zeros(spec.nbytes))


def stored(spec: Spec, make: Callable[[Device], Buffer]) -> Lazy:
    """The value in the buffer that `make` gives, which is called again if room must be made first."""
    if spec.device == META:
        nothing = Graph((), (full(spec.shape, 0, spec.dtype),))
        return record(TracedOp("empty", nothing, META, [], True), (), ())[0]
    tape = thread.tape
    tape.new_bytes += spec.nbytes
    value = Lazy.holding(spec, _make_buffer(open_device(spec.device), make, spec.nbytes))
    if tape.trace is not None:
        tape.trace.on_upload(value)
    return value


def _make_buffer(device: Device, make: Callable[[Device], Buffer], nbytes: int) -> Buffer:
    if device.offloader is None:
        try:
            return make(device)
        except OutOfMemoryError:
            if not pressure.can_make_room(device, nbytes):
                raise
    with lock:
        return pressure.allocate(device, lambda: make(device), nbytes)


def check_readable() -> None:
    if thread.tape.trace is not None:
        raise RuntimeError(thread.tape.trace.why_unreadable)


def download(value: Lazy, into: np.ndarray | None = None) -> np.ndarray:
    check_readable()
    if value.spec.device == META:
        raise NotImplementedError("a tensor on the meta device has no data. Use to_empty() to move its module.")
    if value.buffer is None:
        compute([value], extra_outputs=True)
    if into is None or into.flags.c_contiguous:
        return fetch(value, into)
    into[...] = fetch(value)
    return into


def fetch(value: Lazy, into: np.ndarray | None = None) -> np.ndarray:
    """A copy of a stored value."""
    assert value.buffer is not None
    start, array = time.perf_counter(), np.empty(value.spec.shape, value.spec.dtype.numpy) if into is None else into
    with lock:  # or another thread could offload it meanwhile
        if isinstance(value.host, Download):
            host_bytes(array)[:], thread.tape.has_read = value.host.wait(), True
        elif value.buffer.saved is not None:
            host_bytes(array)[:] = value.buffer.saved[: array.nbytes]
        elif array.size:
            open_device(value.spec.device).download(value.buffer, array)
            if value.spec.device != "cpu":
                thread.tape.has_read, thread.tape.is_ahead = True, False
    if activity.listeners:
        activity.ended("copy", f"from {value.spec.device}", start, bytes=array.nbytes)
    return array
