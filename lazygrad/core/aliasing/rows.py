"""`x[i] = row` as one call, for the loops that fill a buffer step by step. It takes no view, and has no history."""

from __future__ import annotations

from lazygrad.core import deferred_checks
from lazygrad.core.aliasing import refusals
from lazygrad.core.aliasing.repeats import repeating_axes
from lazygrad.core.aliasing.writes import Update, lock
from lazygrad.core.base import Storage, Tensor, mode
from lazygrad.core.gradients.history import read_listeners
from lazygrad.core.tracer import is_tracing
from lazygrad.graph import build
from lazygrad.graph.value import Value, where


def _write(whole: Value, row: Value, flag: Value | None, index: Value) -> Value:
    new = build.unsqueeze(row.to(whole.dtype), 0)
    new = new if flag is None else where(flag.eq(0), new, build.narrow(whole, 0, index, 1))
    return build.update_axis(whole, new, 0, index)


_with_row = Update(_write)


def write_row(x: Tensor, index: int, row: Tensor) -> bool:
    """Do what `assign` would for the view `x[index]`, or return False if the write needs more than a new value."""
    if x._entries is not None or row._entries is not None or row._storage is x._storage:
        return False
    spec, shape = row._spec, tuple(x._spec.shape)
    fits = shape and 0 <= index < shape[0] and shape[1:] == spec.shape and spec.device == x._spec.device
    if not fits or spec.dtype.is_complex or x._spec.dtype.is_complex or mode.levels or read_listeners or is_tracing():
        return False
    if x._wants_gradient or x._chain or x._history_base is not None or row._storage.shared is not None:
        return False
    if mode.grad and (row._wants_gradient or row._history_base is not None):
        return False
    with lock:
        storage = x._storage
        if storage.shared is not None:
            storage.shared.end_if_exclusive(storage, spec.nbytes)
        if type(storage) is not Storage or storage.is_state or (storage.strides and repeating_axes(storage)):
            return False
        old, gained = storage.value, refusals.gained_checks(row._value(), storage.value)
        flag = deferred_checks.flag_of(gained) if gained else None
        (new,) = _with_row(x, row, flag, index)
        if flag is not None:
            refusals.mark(new, old.checks, gained, is_state=False)
        storage.value = new
        storage.version += x._counts_writes
    return True
