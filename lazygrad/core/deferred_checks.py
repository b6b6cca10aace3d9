"""Errors in values, such as an index out of range.

The call raises those that the host can see. Any other is a deferred check (`engine/record/checks.py`), which raises
when a result that depends on it is read, or else at exit:

    flag = check_range(index, 0, len(table), "embedding: index out of range")
    return depend(rows, flag)
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import multiprocessing.util
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any
from weakref import ref

import numpy as np

from lazygrad.core.base import Tensor, mode, wrap
from lazygrad.core.composite import composite
from lazygrad.core.physical import physical, suspended
from lazygrad.core.tracer import is_tracing
from lazygrad.engine import overlap, recorder
from lazygrad.engine.flush.executor import walking
from lazygrad.engine.record import checks, known
from lazygrad.engine.record.checks import Check, Checks, Complaint, Range
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.sites import user_line
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.memory import OutOfMemoryError
from lazygrad.runtime.process import fail_at_exit, fail_now, is_lost

SWEEP = 32  # flags that a GPU combines for one read


class _Thread(threading.local):
    is_trusting = False
    last_check: tuple[Any, Check] | None = None  # with its subject, for reuse: layers check the same index
    last_flag: tuple[list[Check], ref[Lazy]] | None = None  # the last result of `flag_of`, for reuse


_thread = _Thread()
_failure = attrgetter("failure")
_bounds = walking(known.bounds)
_next_sweep = 0  # the number of undecided checks at which to look for finished ones


@composite
def _outside(x: Value, low: Value, high: Value, exempt: Value | None) -> Value:
    x = x if x.dtype.is_inexact else x.to(dtypes.int64)
    outside = (x < low) | (x >= high)
    outside = outside if exempt is None else outside & x.ne(exempt)
    return build.reduce(outside, Op.MAX, range(x.ndim)).to(dtypes.int32)


@composite
def _any(*flags: Value) -> Value:
    return functools.reduce(m.maximum, flags)


@composite
def _depend(x: Value, *flags: Value) -> Value:
    """`x`. The flags are operands only so that they are computed with `x`, and pass their checks on."""
    return x


def check_range(
    x: Tensor, low: int, high: int, message: str, error: type[Exception] = IndexError, exempt: int | None = None
) -> Tensor | None:
    """Check that `low <= x < high` or `x == exempt` everywhere. If that must wait, it gives a flag for `depend`."""
    if x._spec.device == recorder.META or _thread.is_trusting:
        return None
    if mode.levels:
        with suspended():
            return check_range(physical(x), low, high, message, error, exempt)
    value, is_traced = x._value(), is_tracing()
    limits = _as_range(value, low, high, exempt) if is_traced else None
    judge = _verdict_on_pending if value.buffer is None else _verdict_of_host
    verdict = None if is_traced else judge(value, low, high, exempt)
    if verdict or (limits is not None and not limits.serials):
        return None
    complaint = Complaint(error, message, *user_line())
    subject = (value.serial, known.overwrites, low, high, exempt, complaint)
    if _thread.last_check and _thread.last_check[0] == subject and (same := _thread.last_check[1].flag):
        return wrap(same)
    flag = _outside(wrap(value), low, high, exempt)
    made = defer(flag._value(), complaint)
    made.range, _thread.last_check = limits, (subject, made)
    if verdict is None:
        return flag
    verify(flag._value().checks)  # the device decides, since the host's bounds are loose and floats round
    return None


def check(condition: Tensor, message: str, error: type[Exception] = RuntimeError) -> Tensor | None:
    """As `check_range`, for a condition that must hold everywhere."""
    return check_range(condition, 1, 2, message, error)


def check_now(condition: Tensor, message: str, error: type[Exception] = RuntimeError) -> Tensor | None:
    """As `check`, for an error that programs catch to take another path. It waits and raises, except in a trace."""
    flag = check(condition, message, error)
    if flag is None or is_tracing():
        return flag
    recorder.flush([flag._value()])  # with what the call holds, which would else be computed again
    verify(flag._value().checks)
    return None


def check_nonzero(x: Tensor, message: str) -> Tensor | None:
    """As `check`, for integers. It waits if the host has too many to compare, and their range has a zero."""
    flag = check(x != 0, message)
    if flag is not None and not mode.levels and not is_tracing():
        bounds = _bounds(x._value(), None)
        if bounds is not None and bounds[0] <= 0 <= bounds[1]:
            verify(flag._value().checks)
    return flag


def depend(result: Tensor, *flags: Tensor | None) -> Tensor:
    """The result, as one that raises when it is read if a check behind one of the flags fails."""
    given = []
    for flag in flags:
        if flag is not None and (doubts := checks.pruned(flag._value().checks)):
            own = not (mode.levels or result._chain or result._storage.shared) and result._storage.value.checks
            if not (own and doubts <= own):
                given.append(flag)
    return _depend(result, *given) if given else result


def open_checks(x: Tensor) -> Checks:
    """The checks that a read of the tensor could raise for."""
    return checks.pruned(physical(x)._value().checks) if checks.active else None


def inheriting(result: Tensor, source: Tensor) -> Tensor:
    """The result, as one that depends on the checks of a tensor that it was not computed from."""
    if (found := open_checks(source)) is None or found <= (open_checks(result) or frozenset()):
        return result
    result = _depend(result)
    value = physical(result)._value()
    value.checks = checks.union(value.checks, found)
    return result


@contextlib.contextmanager
def trusting() -> Iterator[None]:
    """Skips checks, for code that has made sure of its indices."""
    before, _thread.is_trusting = _thread.is_trusting, True
    try:
        yield
    finally:
        _thread.is_trusting = before


def _verdict_of_host(value: Lazy, low: int, high: int, exempt: int | None) -> bool | None:
    """True if all is in range, False if it may not be, and None if the host cannot tell."""
    bounds = None if value.spec.dtype.is_inexact else known.bounds(value, exempt)
    if bounds is not None and low <= bounds[0] and bounds[1] < high:
        return True
    if (array := known.evaluated(value)) is not None:
        bounds = known.extremes_of(array, exempt)[:2]
    return bounds and low <= bounds[0] and bounds[1] < high


_verdict_on_pending = walking(_verdict_of_host)


@walking
def _as_range(value: Lazy, low: int, high: int, exempt: int | None) -> Range | None:
    """A traced check as a range for the inputs that the value comes from, which each replay tests on the host."""
    found = None if value.spec.dtype.is_inexact else known.sources(value)
    if found is None or found.low < low or found.high >= high:
        return None
    return Range([x.serial for x in found.stored], low, high, exempt)


def within(result: Tensor, low: int, high: int) -> Tensor:
    """Note that a new tensor's integers are at least `low` and below `high`, so that to index by it takes no check."""
    if not mode.levels and not result._chain and not result.dtype.is_inexact and result._storage.shared is None:
        result._storage.value.extremes = known.Extremes(low, high - 1, None)
    return result


def defer(flag: Lazy, complaint: Complaint) -> Check:
    """A new check. What is computed from the flag depends on it."""
    trace = recorder.thread.tape.trace
    if trace is None and len(checks.undecided) >= _next_sweep:
        _sweep()
    made = Check(flag, complaint, trace)
    flag.checks = checks.union(flag.checks, frozenset([made]))
    if is_lost(flag.spec.device):  # nothing that depends on it can be computed either
        made.decide(0)
    return made


def _sweep() -> None:
    """Decide the checks whose flags have been computed, so that a loop that reads nothing does not collect them."""
    global _next_sweep
    _compute_left_behind()
    by_device: dict[str, list[tuple[Check, Lazy]]] = {}
    for x in list(checks.undecided):
        if (flag := x.flag) is not None and flag.buffer is not None:
            by_device.setdefault(flag.spec.device, []).append((x, flag))
    for device, finished in by_device.items():
        if device == "cpu" or open_device(device).target.emulates_threads:  # to wait for a CPU leaves nothing idle
            decide([x for x, _ in finished])
            continue
        for start in range(0, len(finished) - SWEEP + 1, SWEEP):
            batch = finished[start : start + SWEEP]
            combined = _any(*(wrap(flag) for _, flag in batch))._value()
            recorder.compute([combined], extra_outputs=False)
            if recorder.fetch(combined):
                decide([x for x, _ in batch])
            for x, _ in batch:
                if x.flag is not None:
                    x.decide(0)
    _next_sweep = 2 * len(checks.undecided)


def _compute_left_behind() -> None:
    """Compute the flags of dropped results, which no flush includes. Each runs alone, to reuse its plan."""
    pending = [flag for x in list(checks.undecided) if (flag := x.flag) is not None and flag.buffer is None]
    if len(pending) >= SWEEP:
        older = {reference() for reference in recorder.thread.tape.older}
        for flag in filter(older.__contains__, pending):
            with contextlib.suppress(OutOfMemoryError):  # the call that is being recorded did not cause it
                recorder.compute([flag], extra_outputs=False)


def decide(waiting: Sequence[Check]) -> None:
    """Wait for the flags of checks, which are oldest first. It raises nothing."""
    flags = [(x, flag) for x in waiting if (flag := x.flag) is not None]
    if unfinished := [flag for _, flag in flags if flag.buffer is None]:
        recorder.compute(unfinished, extra_outputs=False)
    for x, flag in flags:
        x.decide(known.flag_on_cpu(flag.buffer) if flag.spec.device == "cpu" else int(recorder.fetch(flag)))  # type: ignore[arg-type]


def verify(found: Checks) -> None:
    """Wait for the checks, and raise the error of the first that has failed."""
    waiting = checks.oldest_first(found)
    decide(waiting)
    _raise_first(waiting)


def _raise_first(candidates: Sequence[Check]) -> None:
    if failed := [*filter(_failure, candidates)]:
        for x in failed:
            x.note_seen()
        raise failed[0].complaint.exception(failed[0].failure)


def flag_of(found: Checks) -> Tensor | None:
    """A flag that is set if one of the checks fails, or None if none can. It raises if one is known to have failed."""
    waiting = checks.oldest_first(found)
    flags = [flag for x in waiting if (flag := x.flag) is not None]
    _raise_first(waiting)
    if not flags:
        return None
    if len(flags) == 1:
        return wrap(flags[0])
    if _thread.last_flag and _thread.last_flag[0] == waiting and (same := _thread.last_flag[1]()):
        return wrap(same)
    combined = functools.reduce(_any, map(wrap, flags))
    _thread.last_flag = (waiting, ref(combined._value()))
    return combined


def read(x: Tensor) -> np.ndarray:
    """A copy of the values."""
    if (shared := x._storage.shared) is not None:
        recorder.check_readable()
        if (array := shared.read(x)) is not None:
            return array
    value = checked(x)
    if recorder.thread.tape.is_ahead and (array := overlap.read_on_cpu(value)) is not None:
        return array
    return recorder.download(value)


def checked(x: Tensor) -> Lazy:
    """The value of a tensor, once its checks have passed. Every read goes through here."""
    recorder.check_readable()
    return verified(x._value())


def verified(value: Lazy) -> Lazy:
    if value.checks is not None:
        waiting = checks.oldest_first(value.checks)
        flags = [flag for x in waiting if (flag := x.flag) is not None]
        recorder.compute([value, *flags], extra_outputs=not is_tracing())
        decide(waiting)
        _raise_first(waiting)
        value.checks = None
    return value


def made_by(trace: Any) -> list[Check]:
    """Take the checks that a jitted or exported function has made. A second call gives none."""
    made = [x for x in list(checks.undecided) if x.trace is trace]
    for x in made:
        x.trace = None
    return made


def forget() -> None:
    """Drop the checks whose flags wait for work that can never run."""
    for x in list(checks.undecided):
        if x.flag is not None and x.flag.buffer is None:
            x.decide(0)


def raise_unseen() -> None:
    """Raise the first error that no read has raised."""
    for x in list(checks.undecided):
        with contextlib.suppress(OutOfMemoryError):  # then neither can a result that depends on it be computed
            decide([x])
    _raise_first(sorted(checks.unseen, key=lambda x: x.serial))


@atexit.register
def _report_at_exit(fail: Callable[[], None] = fail_at_exit) -> None:
    has_failed = hasattr(sys, "last_value") or sys.exception() is not None
    if (checks.undecided or checks.unseen) and not has_failed:
        try:
            raise_unseen()
        except Exception as error:
            print(
                "lazygrad: this error was never read, and the writes that depend on it were refused:", file=sys.stderr
            )
            traceback.print_exception(error, limit=0)
            fail()


def _report_in_child(report: Callable[..., None]) -> None:
    """Report at the end of a `multiprocessing` child too, which runs finalizers but no handler of `atexit`."""
    multiprocessing.util.Finalize(None, report, (fail_now,), exitpriority=-100)


multiprocessing.util.register_after_fork(_report_at_exit, _report_in_child)
