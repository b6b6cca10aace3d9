"""Errors that only the device can see, such as an index out of range. They are raised at the next read.

Each thread has a status on each device: a lazy scalar that is 0, or the number of the first call that failed.
A negative one is the complement of the rank on which a call failed.
It is an ordinary value, so an optimizer can make its update depend on it.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from lazygrad.engine import recorder
from lazygrad.engine.lazy import Lazy
from lazygrad.engine.sites import user_line
from lazygrad.graph import build, dtypes
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.tensors.base import wrap
from lazygrad.tensors.composite import ChangingInt, Revision
from lazygrad.tensors.jit.spies import current_trace
from lazygrad.tensors.writes import Update

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor

_Check = tuple[type[Exception], str, str, int]  # what to raise, and the file and line of the call
_checks: list[_Check] = []
_numbers: dict[_Check, ChangingInt] = {}
_lock = threading.Lock()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.status: dict[str, Tensor] = {}
        self.unchecked: set[str] = set()


_thread = _Thread()


def status(device: str) -> Tensor:
    if device not in _thread.status:
        with contextlib.nullcontext() if (trace := current_trace()) is None else trace.looking_away():
            _thread.status[device] = wrap(_all_clear(device))
    return _thread.status[device]


def statuses() -> list[Lazy]:
    return [flag._cell.value for flag in _thread.status.values()]


def forget() -> None:
    """For when the work that the statuses wait for can never run."""
    _thread.status.clear()
    _thread.unchecked.clear()


@contextlib.contextmanager
def kept_apart() -> Iterator[None]:
    """Checks in the block get new statuses, which no read looks at afterwards."""
    before = _thread.status, _thread.unchecked
    _thread.status, _thread.unchecked = {}, set()
    try:
        yield
    finally:
        _thread.status, _thread.unchecked = before


def _forget_gpus() -> None:
    """A forked child cannot read their statuses, which would spoil its reads on the CPU too."""
    _thread.status = {device: flag for device, flag in _thread.status.items() if device == "cpu"}
    _thread.unchecked.intersection_update(["cpu"])


os.register_at_fork(after_in_child=_forget_gpus)


def _all_clear(device: str) -> Lazy:
    return recorder.upload(np.zeros(()), dtypes.int32, device)


def _number_of(error: type[Exception], message: str) -> ChangingInt:
    check = (error, message, *user_line())
    if check not in _numbers:
        with _lock:
            _checks.append(check)
            _numbers[check] = ChangingInt(len(_checks))
    return _numbers[check]


@Update
def _check_range(status: Value, x: Value, number: Value, low: Value, high: Value, exempt: Value | None) -> Revision:
    x = x if x.dtype.is_floating_point else x.to(dtypes.int64)
    outside = (x < low) | (x >= high)
    failed = build.reduce(outside if exempt is None else outside & x.ne(exempt), Op.MAX, range(x.ndim))
    return Revision(where(status.eq(0) & failed, number, status), status, is_check=True)


def check_range(
    x: Tensor, low: int, high: int, message: str, error: type[Exception] = IndexError, exempt: int | None = None
) -> Any:
    """The check that `low <= x < high` or `x == exempt` everywhere, for `depend`. The message is a fixed text."""
    device = x._spec.device
    if device == recorder.META:
        return
    flag = status(device)
    (flag._cell.value,) = _check_range(flag, x, _number_of(error, message), low, high, exempt)
    check_at_next_read(device)


def check(condition: Tensor, message: str, error: type[Exception] = RuntimeError) -> Any:
    """The check that a condition holds everywhere, for `depend`."""
    return check_range(condition, 1, 2, message, error)


def check_now(condition: Tensor, message: str, error: type[Exception] = RuntimeError) -> Any:
    """As `check`, but it waits and raises, unless `jit` is tracing. For errors that programs catch."""
    doubt = check(condition, message, error)
    if current_trace() is None:
        raise_pending()
    return doubt


def depend(result: Tensor, *doubts: Any) -> Tensor:
    """The result, which raises when it is read if one of the checks fails."""
    return result


def check_at_next_read(device: str) -> None:
    _thread.unchecked.add(device)
    if (trace := current_trace()) is not None:
        trace.repeat(_thread.unchecked.add, device)


def read(x: Tensor) -> np.ndarray:
    return recorder.download(checked(x))


def checked(x: Tensor) -> Lazy:
    """The value of a tensor, once no error is pending. Every read goes through here."""
    recorder.check_readable()
    value = x._value()
    if _thread.unchecked:
        recorder.flush([value, *(status(device)._value() for device in _thread.unchecked)])
        raise_pending()
    return value


def raise_pending() -> None:
    while _thread.unchecked:
        device = _thread.unchecked.pop()
        number = int(recorder.download(status(device)._value()))
        if number:
            status(device)._cell.value = _all_clear(device)
            if number < 0:
                raise IndexError(f"an index or a value was out of range on rank {~number}, so all skipped the update")
            error, message, file, line = _checks[number - 1]
            raise error(f"{message}, in the call at {file}:{line}")
