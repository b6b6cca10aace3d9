"""Writes: every change of a tensor's values ends here, and points its cell at a new value."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from lazygrad.engine.lazy import Lazy
from lazygrad.engine.recorder import record
from lazygrad.engine.signature import Signature
from lazygrad.engine.sites import here
from lazygrad.graph.value import Value
from lazygrad.tensors.base import mode, wrap
from lazygrad.tensors.composite import Composite, composite
from lazygrad.tensors.history import Call
from lazygrad.tensors.strides import repeats_elements
from lazygrad.tensors.views import fitted, live_base, written_base, written_storage

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor

P = ParamSpec("P")


class Update(Composite):
    """A composite that gives bare values, for `store`. It records no history."""

    def finish(self, signature: Signature, tensors: Sequence[Any], numbers: tuple[Any, ...]) -> Sequence[Lazy]:
        return record(signature, tuple([x._value() if x._chain else x._cell.value for x in tensors]), numbers, here(3))


def check_writable(target: Tensor) -> None:
    owner = target if (base := live_base(target)) is None else base
    if mode.grad and owner._requires_grad and owner._result_of is None:
        kind = "a leaf Variable" if owner is target else "a view of a leaf Variable"
        raise RuntimeError(f"{kind} that requires grad is being used in an in-place operation")


def assign(target: Tensor, source: Tensor | bool | int | float) -> Tensor:
    """Write `source`, cast and broadcast, into the storage of `target`. Every mutation ends here."""
    check_writable(target)
    spec, cell, base = target._spec, target._cell, live_base(target)
    new: Any = source
    tracked = mode.grad and (getattr(new, "_requires_grad", False) or target._edge() is not None)
    if getattr(new, "_spec", None) is not spec or (tracked and not isinstance(new._edge(), tuple)):
        if tracked and not getattr(new, "_requires_grad", False):
            new = _overwrite(_snapshot(target), new)
        else:
            new = fitted(new, shape=spec.shape, dtype=spec.dtype, device=spec.device)
    owner = target
    if base is not None and tracked:
        new, owner = written_base(base, target, new), base
    cell.value = written_storage(owner, new)._value() if owner._chain else new._value()
    cell.version += target._counts_writes
    target._viewed = None
    if tracked:
        owner._result_of, owner._requires_grad = new._result_of, new._requires_grad
        if owner._retains_grad:
            owner.retain_grad()
    return target


def renew_history(x: Tensor) -> None:
    """As after a write, the views of its storage take their history from their base again."""
    spec = x._cell.value.spec
    x._cell.value = fitted(wrap(x._cell.value), shape=spec.shape, dtype=spec.dtype)._value()
    if x._retains_grad:
        x.retain_grad()


def store(targets: Sequence[Tensor], values: Sequence[Lazy]) -> None:
    """As `assign` with history off, for many values that have their targets' shapes and dtypes."""
    for position, target in enumerate(targets):
        if target._chain:
            assign(target, wrap(values[position]))
        else:
            cell = target._cell
            cell.value = values[position]
            cell.version += target._counts_writes


@composite
def _overwrite(old: Value, new: Value) -> Value:
    """Keeps the old value in the history, with a gradient of zero."""
    return new.to(old.dtype).broadcast_to(old.shape)


def _snapshot(x: Tensor) -> Tensor:
    """The value and history of `x` now, which a later write to `x` leaves alone."""
    return wrap(x._value(), x._edge())  # type: ignore[arg-type]


def overwrite(target: Tensor, source: Tensor | bool | int | float) -> Tensor:
    """As `assign`, for a source that was not computed from `target`, whose old history then gets zeros."""
    check_writable(target)
    return assign(target, _overwrite(_snapshot(target), source) if mode.grad and target._edge() is not None else source)


def inplace(function: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The in-place form of an operation: compute it, and write the result into the first argument."""

    @functools.wraps(function)
    def method(self: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        check_writable(self)
        old = _snapshot(self) if mode.grad else self
        result = function(old, *(old if x is self else x for x in args), **kwargs)  # type: ignore[arg-type]
        if result._spec is not self._spec:
            _check_fits(method.__name__, self, result)
        if self._chain and repeats_elements(self):
            raise RuntimeError(f"{method.__name__}: several elements of an expanded tensor share one place; clone it")
        assign(self, result)
        if type(result._result_of) is tuple and isinstance(node := result._result_of[0], Call) and result is not old:
            node.follow(result._cell, self._cell)
        return self

    method.__name__ = f"{function.__name__}_"
    return method


def _check_fits(name: str, target: Tensor, result: Tensor) -> None:
    if result.shape != target.shape:
        raise RuntimeError(f"{name}: a result of shape {tuple(result.shape)} does not fit in {tuple(target.shape)}")
    if result.dtype.rank > target.dtype.rank:
        raise RuntimeError(f"{name}: result type {result.dtype.name} can't be cast to {target.dtype.name}")
