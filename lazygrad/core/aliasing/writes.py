"""Writes: every change of a tensor's values ends here, and points its storage at a new value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Concatenate, ParamSpec

from lazygrad.core import deferred_checks
from lazygrad.core.aliasing.overlap import COMBINING, ELEMENTWISE, EffectRule, slice_by_slice
from lazygrad.core.aliasing.refusals import refusable
from lazygrad.core.aliasing.repeats import check_partial_write
from lazygrad.core.aliasing.views import (
    TIED,
    fitted,
    live_base,
    prepare_write,
    taken_from,
    written_base,
    written_storage,
)
from lazygrad.core.base import Tensor, TensorBase, mode, note_history, wrap
from lazygrad.core.composite import Composite, composite
from lazygrad.core.gradients.history import GradNode, read_listeners
from lazygrad.core.gradients.hooks import tensor_hooks, tensor_hooks_used
from lazygrad.core.layout.strides import may_overlap
from lazygrad.core.physical import physical
from lazygrad.core.tracer import current_tracer, is_tracing
from lazygrad.engine import recorder
from lazygrad.engine.record import checks
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.sites import here
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.engine.recorder import record
from lazygrad.graph.value import Value
from lazygrad.runtime.process import fork_safe_lock

P = ParamSpec("P")

# A write to a part replaces the storage's whole value, so writes hold this lock. Take it before the recorder's.
lock = fork_safe_lock()
_shared_of = attrgetter("_storage.shared")


class Update(Composite):
    """A composite that gives bare values, for `store`. It records no history."""

    def finish(self, traced_op: TracedOp, tensors: Sequence[Any], numbers: tuple[Any, ...]) -> Sequence[Lazy]:
        if mode.levels:
            return mode.levels[-1].update(traced_op, tensors, numbers)
        return record(
            traced_op, tuple([x._value() if x._chain else x._storage.value for x in tensors]), numbers, here(3)
        )


def check_writable(target: Tensor) -> None:
    owner = target if (base := live_base(target)) is None else base
    if mode.grad and owner._wants_gradient:
        if owner._result_of is None:
            kind = "a leaf Variable" if owner is target else "a view of a leaf Variable"
            raise RuntimeError(f"{kind} that requires grad is being used in an in-place operation")
        if owner._tied_version is not None:
            raise RuntimeError(f"this is {TIED}")
    if base is not None and mode.grad and base._wants_gradient:
        prepare_write(target)


def assign(target: Tensor, source: Tensor | bool | int | float, old: Tensor | None = None) -> Tensor:
    """Write `source`, cast and broadcast, into the storage of `target`. `old` is what it was computed from, if any."""
    check_writable(target)
    if mode.levels and mode.grad and mode.levels[-1].hides_write(target, source):
        mode.grad = False
        try:
            return assign(target, source)
        finally:
            mode.grad = True
    result = target
    with lock:
        if mode.levels:
            target, source = mode.levels[-1].prepare_write(target, source)
        spec, storage, base = target._spec, target._storage, live_base(target)
        if storage.strides is not None and spec.nbytes < storage.spec.nbytes:
            check_partial_write(storage)
        if storage.shared is not None:
            current_tracer(even_suspended=True).on_shared_write(storage)
        if read_listeners:
            for listener in tuple(read_listeners):
                listener.note_write(target)
        new: Any = source
        has_history = mode.grad and isinstance(new, TensorBase) and new._edge() is not None
        tracked = has_history or (mode.grad and target._edge() is not None)
        if getattr(new, "_spec", None) is not spec or (tracked and not isinstance(new._edge(), tuple)):
            if tracked and not has_history:
                new = _overwrite(_snapshot(target), new)
            else:
                new = fitted(new, shape=spec.shape, dtype=spec.dtype, device=spec.device)
        owner = target
        if base is not None and tracked:
            new, owner = written_base(base, target, new), base
        if (shared := storage.shared) is None or mode.levels or not shared.put(owner, new, None if tracked else old):
            if checks.active and not tracked:
                new = _refusable(target, new)
            is_state = storage.is_state and shared is None and not mode.levels
            is_initial = is_state and (old is None or storage.value.buffer is None)  # and no update of a stored value
            storage.value = written_storage(owner, new)._value() if owner._chain else new._value()
            if is_initial:
                recorder.note_state(storage.value)
        storage.version += target._counts_writes
        target._viewed = None
        if tracked:
            if not owner._wants_gradient:
                note_history(owner)
            owner._result_of, owner._wants_gradient = new._result_of, new._wants_gradient
            if owner._retains_grad:
                owner.retain_grad()
        if mode.levels:
            mode.levels[-1].finish_write(owner)
    return result


def _refusable(target: Tensor, new: Tensor) -> Tensor:
    if mode.levels:  # a batch or a tangent has no one old value to keep, so the write waits for its checks
        if target._storage.is_state and not is_tracing():
            deferred_checks.verify(physical(new)._value().checks)
        return new
    value = new._value()
    if value.checks is None:
        return new
    return wrap(refusable(value, target._value(), target._storage.is_state or target._wants_gradient))


def keep_as_state(x: Tensor) -> None:
    """Mark a tensor as a parameter or a buffer, which never holds a result that has failed a check."""
    if x._entries is not None:
        return
    if checks.active and x._storage.shared is None and not is_tracing():
        deferred_checks.verify(physical(x)._value().checks)
    x._storage.is_state = True
    if x._storage.shared is None and isinstance(x._storage.value, Lazy):  # and no batch
        recorder.note_state(x._storage.value)


def renew_history(x: Tensor) -> None:
    """Make the views of its storage take their history from their base again, as they do after a write."""
    spec = x._storage.value.spec
    x._storage.value = fitted(wrap(x._storage.value), shape=spec.shape, dtype=spec.dtype)._value()
    if x._retains_grad:
        x.retain_grad()


def store(targets: Sequence[Tensor], values: Sequence[Lazy]) -> None:
    """As `assign` with history off, for many values that have their targets' shapes and dtypes."""
    is_plain = not mode.levels
    with lock:
        if any(map(_shared_of, targets)):
            recorder.flush(values)  # as one plan, where each write would run its own
        for target, value in zip(targets, values, strict=True):
            storage = target._storage
            if is_plain and not target._chain and storage.shared is None:
                storage.value = value
                storage.version += target._counts_writes
            else:
                assign(target, wrap(value))


@composite
def _overwrite(old: Value, new: Value) -> Value:
    """`new`, with a history that gives `old` a gradient of zeros."""
    return new.to(old.dtype).broadcast_to(old.shape)


def _snapshot(x: Tensor) -> Tensor:
    """The value and history of `x` now, which a later write to `x` leaves alone."""
    edge = x._edge()
    if tensor_hooks_used and mode.grad and (base := live_base(x)) is not None and _has_hook_before(base, edge):
        edge = taken_from(base, x)._edge()  # in PyTorch the gradient of a write goes straight to the base
    return wrap(x._value(), edge)  # type: ignore[arg-type]


def _has_hook_before(base: Tensor, edge: Any) -> bool:
    """Whether the way from a view's history to that of its base passes a hook of the program."""
    end = base._result_of
    while end is not None and type(edge) is tuple and (node := edge[0]).serial > end[0].serial and node.edges:
        if node.hooks and tensor_hooks(node.hooks):
            return True
        edge = node.edges[0]
    return False


def overwrite(target: Tensor, source: Tensor | bool | int | float) -> Tensor:
    """As `assign`, for a source that was not computed from `target`, whose old history then gets zeros."""
    check_writable(target)
    if mode.grad and target._edge() is not None:
        source = _overwrite(_snapshot(target), source)
    elif mode.grad and mode.levels:
        source = mode.levels[-1].overwriting(target, source)
    return assign(target, source)


def inplace(
    function: Callable[Concatenate[Tensor, P], Tensor], effect: EffectRule = COMBINING
) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The in-place form of an operation: compute it, and write the result into the first argument."""

    @functools.wraps(function)
    def method(self: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        check_writable(self)
        with lock:  # `x[indices] = y` computes all of `x`, and must not undo another thread's write to other elements
            old = _snapshot(self) if mode.grad or self._storage.shared is not None else self
            result = function(old, *(old if x is self else x for x in args), **kwargs)  # type: ignore[arg-type]
            if result._spec is not self._spec:
                _check_fits(method.__name__, self, result)
            if self._chain and may_overlap(self):
                return slice_by_slice(method, effect, self, result, args, kwargs)
            if self._storage.strides is not None and effect is not ELEMENTWISE:
                check_partial_write(self._storage)
            assign(self, result, old)
        if (
            type(result._result_of) is tuple
            and isinstance(node := result._result_of[0], GradNode)
            and result is not old
        ):
            node.follow(result._storage, self)
        return self

    method.__name__ = f"{function.__name__}_"
    return method


def _check_fits(name: str, target: Tensor, result: Tensor) -> None:
    if result.shape != target.shape:
        raise RuntimeError(f"{name}: a result of shape {tuple(result.shape)} does not fit in {tuple(target.shape)}")
    if result.dtype.rank > target.dtype.rank:
        raise RuntimeError(f"{name}: result type {result.dtype.name} can't be cast to {target.dtype.name}")
