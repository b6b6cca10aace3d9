"""The engine's interface: records calls, decides when they run, and copies values to and from devices."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from weakref import ref

import numpy as np

from lazygrad.cpython import collector
from lazygrad.engine.flush.executor import Executor, lock, with_signals_held
from lazygrad.engine.flush.gather import Flush, survey
from lazygrad.engine.flush.segments import Segment
from lazygrad.engine.memory import pressure
from lazygrad.engine.record import checks, known
from lazygrad.engine.record.lazy import Lazy, pending
from lazygrad.engine.record.sites import Site
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.tape import Tape, thread
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.engine.watching import watchers
from lazygrad.graph.build import full
from lazygrad.graph.dtypes import DType, Number
from lazygrad.graph.graph import Graph
from lazygrad.runtime import activity
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.counters import counters
from lazygrad.runtime.device import Device, Download, host_bytes
from lazygrad.runtime.memory import Buffer, OutOfMemoryError
from lazygrad.runtime.process import interrupt, is_lost
from lazygrad.settings import settings

META = "meta"  # a device whose values stay pending for ever, so that tensors there have only shapes

# Past either limit, pending work runs when the outermost module call ends. Past twice the limit it runs at once.
MAX_PENDING_CALLS = 8192
MAX_PINNED_BYTES = 256 << 20
INFERENCE_SHARE = 8  # divides the bytes' limit after a module call with no history, which no backward pass could join


executor = Executor()


def record(
    traced_op: TracedOp, inputs: tuple[Lazy, ...], numbers: tuple[Number, ...], site: Site | None = None
) -> Sequence[Lazy]:
    """Record one call, and return its pending results."""
    tape = thread.tape
    if len(tape.recent) + len(tape.older) > MAX_PENDING_CALLS or tape.new_bytes > MAX_PINNED_BYTES:
        limit_growth()
    call = pending(traced_op.specs[0], traced_op, inputs, numbers)
    call.site = site
    if checks.active:
        found = None
        for x in inputs:
            if x.checks is not found and x.checks is not None:
                found = x.checks if found is None else checks.union(found, x.checks)
        call.checks = found
    if traced_op.single:
        results: Sequence[Lazy] = (call,)
        tape.recent.append(ref(call))
    else:
        results = _record_results(call, tape)
    if settings.eager:
        del call  # or it would count as a value that the program holds
        flush([x for x in results if not traced_op.structure.is_free], extra_outputs=False)
    return results


def _record_results(call: Lazy, tape: Tape) -> list[Lazy]:
    results, inputs = [], (call,)
    for position, spec in enumerate(call.traced_op.specs):
        results.append(pending(spec, position, inputs, ()))
    for result in results if call.checks is not None else ():
        result.checks = call.checks
    call.results = references = [*map(ref, results)]
    tape.recent += references
    return results


def takes_macros() -> bool:
    """Whether calls may be recorded as a macro, because nothing is looking at them one by one."""
    tape = thread.tape
    return tape.trace is None and not (tape.remat_recorders or tape.before_flush or watchers or settings.eager)


def has_room_for(values: int) -> bool:
    """Whether so many more values can be recorded before `limit_growth` is due."""
    return len(thread.tape.recent) + len(thread.tape.older) + values <= MAX_PENDING_CALLS


def by_device(values: Iterable[Lazy]) -> dict[str, list[Lazy]]:
    """The pending values, grouped by device. Those on the meta device are left out."""
    groups: dict[str, list[Lazy]] = {}
    device = None
    for x in values:
        if x.buffer is None:
            if x.spec.device is not device:
                group = groups.setdefault(device := x.spec.device, [])
            group.append(x)
    groups.pop(META, None)
    return groups


def with_effect_token(values: Iterable[Lazy]) -> list[Lazy]:
    return [*values, *filter(None, [thread.tape.effect_token])]


def flush(values: Iterable[Lazy], extra_outputs: bool = True) -> None:
    """Give the values buffers, as `compute` does. Inside a function under `jit` or `export` it does nothing."""
    if thread.tape.trace is None:
        compute(values, extra_outputs)


def compute(values: Iterable[Lazy], extra_outputs: bool) -> None:
    """Give the values buffers. With `extra_outputs`, pending collectives and cheap held values are computed too."""
    if extra_outputs and thread.tape.effect_token is not None:
        values = with_effect_token(values)
    if roots := [x for x in values if x.buffer is None and x.spec.device != META]:
        segments: list[Segment] = []
        with_signals_held(_compute_until_signal, roots, extra_outputs, segments)
        while segments:
            with_signals_held(_compute_until_signal, (), extra_outputs, segments)


def _compute_until_signal(roots: Sequence[Lazy], extra_outputs: bool, segments: list[Segment]) -> None:
    """Run the roots' plans and the segments. Those that have not run when a signal comes are left in the list."""
    tape = thread.tape
    try:
        for remat_recorder in tape.remat_recorders:
            remat_recorder.note_pending(tape.recent, tape.older)
        for note in tape.before_flush:
            note(tape)
        collector.pause()
        for device, own in by_device(roots).items():  # another thread or a handler may just have computed some
            segments += executor.run_or_split(device, own, tape.recent if extra_outputs else (), tape.state)
        if segments:
            executor.run_segments(segments)
        if extra_outputs or not tape.recent:
            _start_anew(tape)
    finally:
        collector.after_flush(counters.bytes_in_use, tape.expects_backward)


def run_update(calls: list[Lazy]) -> bool:
    """Run an update's bare calls in place, and empty the list. False if that work is new.

    The caller holds the lock and the signals.
    """
    tape = thread.tape
    if tape.effect_token is not None and tape.effect_token.buffer is None:
        return False
    try:
        collector.pause()
        if has_run := executor.run_update(calls, tape.recent):
            calls.clear()
            _start_anew(tape)
        return has_run
    finally:
        collector.after_flush(counters.bytes_in_use, tape.expects_backward)


def _start_anew(tape: Tape) -> None:
    """After a flush, what it has left pending is no longer recent."""
    tape.older += _still_pending(tape.recent)
    tape.recent = []
    if tape.new_bytes > MAX_PINNED_BYTES:
        tape.older = _still_pending(tape.older)
        if not tape.older:  # so no buffer is pinned, and `limit_growth` need not look
            tape.new_bytes = 0


def run(job: Flush, device: str) -> None:
    """Run work that the caller has gathered, under the lock."""
    try:
        executor.run(job, device)
    finally:
        interrupt.resume()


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
    if tape.trace is not None or tape.is_walking:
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


@contextmanager
def lasting_memory() -> Iterator[None]:
    """Buffers that are made inside do not count as growth of the pending work, since the program will keep them."""
    tape = thread.tape
    before, tape.new_bytes = tape.new_bytes, -sys.maxsize
    try:
        yield
    finally:
        tape.new_bytes = before


def note_state(value: Lazy) -> None:
    """Note the new value of a parameter or a buffer, so that a flush can compute initial values first."""
    tape = thread.tape
    if value.buffer is None:
        tape.state.append(ref(value))
    if len(tape.state) > tape.state_limit:
        tape.state = _still_pending(tape.state)
        tape.state_limit = 2 * len(tape.state) + 16


def begin_backward() -> None:
    """Compute the last pass's gradients, so that a loop with no read and no optimizer still runs step by step."""
    tape = thread.tape
    earlier, tape.gradients, tape.expects_backward = tape.gradients, [], False
    if waiting := [x for reference in earlier if (x := reference()) is not None and x.buffer is None]:
        flush([x for x in waiting if not is_lost(x.spec.device)])


def end_backward(gradients: Iterable[Lazy]) -> None:
    thread.tape.gradients = list(map(ref, gradients))


def upload(array: np.ndarray, dtype: DType, device: str) -> Lazy:
    """A stored copy of the array, converted to the dtype."""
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
    """The elements of a value, which is computed first if it is pending."""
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
    """The elements of a stored value, copied to the host."""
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
