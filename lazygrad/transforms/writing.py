"""`detach` and writes under a transform.

The derivatives that levels keep hang on a value, which a detached tensor would share and a write would replace. So a
detached tensor is a view that drops them, and a write that must leave them alone carries them over to the new value.
"""

from __future__ import annotations

from typing import Any

from lazygrad.core.aliasing.views import alias, written_storage
from lazygrad.core.base import Tensor, TensorBase, mode, wrap
from lazygrad.core.composite import composite
from lazygrad.core.mode_switch import ModeSwitch
from lazygrad.core.physical import Batched, running, suspended
from lazygrad.graph import build, dtypes
from lazygrad.graph.value import Value
from lazygrad.ops.creation import zeros
from lazygrad.transforms import steps
from lazygrad.transforms.steps import has_history, has_tangent

_STOPS = (steps.detach.name, steps.primal.name, steps.tie.name)


def _has_derivative(x: Tensor) -> bool:
    return (has_history(x, mode.levels) and mode.grad) or has_tangent(x, mode.levels)


def detached(x: Tensor) -> Tensor:
    """From an alias that has no history of its own, one that has no derivative at any level."""
    if not x._spec.dtype.is_inexact or not _is_differentiated(x._value(), mode.levels):
        return x
    with ModeSwitch(False):
        return steps.detach(x)


def is_differentiated(x: Tensor) -> bool:
    """Whether a level keeps a derivative for its storage, which a new value with the same elements would not have."""
    return _is_differentiated(x._storage.value, mode.levels)


def _is_differentiated(value: Any, levels: tuple[Any, ...]) -> bool:
    if type(value) is Batched and value.items._edge() is not None:
        return True
    if any(level.owns(value) for level in levels if type(value) is not Batched or level is not value.level):
        return True
    return type(value) is Batched and _is_differentiated(value.items._value(), levels)


def batches_of(x: object) -> set[Any]:
    """The levels that it is batched by."""
    value: object = x._value() if isinstance(x, TensorBase) else None
    return {value.level, *batches_of(value.items)} if type(value) is Batched else set()


@composite
def _spread(old: Value, new: Value) -> Value:
    """`new`, for every item that `old` has."""
    new = new.to(old.dtype).broadcast_to(old.shape)
    return build.with_gradient(new, lambda g, *_: [None, g], old, new)


@composite
def _carry(old: Value, new: Value) -> Value:
    """`new`, with the derivatives of both."""
    return build.with_gradient(new, lambda g, *_: [g, g], old, new)


@composite
def _beside(x: Value, other: Value) -> Value:
    """`x`, batched as `other` is too."""
    return build.with_gradient(x, lambda g, *_: [g], x, other)


def batched_like(model: Tensor, x: Tensor) -> Tensor:
    """A new tensor, with an item for each that `model` has, so that values computed from that can be written to it."""
    for level in batches_of(model) - batches_of(x):
        with suspended():
            items = zeros(level.size, dtype=dtypes.bool, device=x._spec.device)
        x = _beside(x, level.raised(items)) if level in mode.levels else x
    return x


def overwriting(target: Tensor, source: Any) -> Any:
    """The source, with a gradient of zeros for the history that the levels keep for the target."""
    return _spread(wrap(target._value()), source) if has_history(target, mode.levels) else source


def _is_stopped(x: Tensor) -> bool:
    return any(traced_op.name.endswith(_STOPS) for traced_op, _ in x._chain)


def hides_write(target: Tensor, source: Any) -> bool:
    """Whether a write to `target` leaves every history alone, and so may reach a leaf."""
    is_stopped, is_tensor = _is_stopped(target), isinstance(source, TensorBase)
    if is_stopped and is_tensor:
        _check_has_no_derivative(source, is_stopped)
    return is_stopped


def prepared(target: Tensor, source: Any) -> tuple[Tensor, Any]:
    """The target and source that `assign` must use under a transform, to keep batches and derivatives right."""
    have, given = batches_of(target), batches_of(source)
    if not given <= have:
        raise RuntimeError(
            "vmap: inplace arithmetic is not possible here, since it would write a batched value into a tensor that is "
            "not batched. Use the out-of-place operation, or make the tensor from a batched one, as with x.new_zeros() "
            "or zeros_like(x). Running statistics must be batched too, or turned off with track_running_stats=False."
        )
    is_tensor = isinstance(source, TensorBase)
    is_stopped = _is_stopped(target)
    shared = target._storage.shared
    if is_tensor and (is_stopped or (shared is not None and not shared.end_if_exclusive(target._storage))):
        _check_has_no_derivative(source, is_stopped)
    new = steps.renewed(source) if is_tensor and given == have else _spread(wrap(target._value()), source)
    keeps_history = not mode.grad and _is_differentiated(target._storage.value, mode.levels)
    if not (is_stopped or keeps_history):
        return target, new
    old, whole = wrap(target._storage.value), alias(target)
    whole._spec, whole._chain, whole._viewed, whole._counts_writes = old._spec, (), None, target._counts_writes
    with ModeSwitch(False):
        new = _spread(wrap(target._value()), new)
        new = written_storage(target, new) if target._chain else new
    with ModeSwitch(True):
        if is_stopped:
            return whole, _carry(old, steps.detach(new))
        with running(tuple(level for level in mode.levels if not level.has_tangents)):
            old = steps.renewed(old)  # `no_grad` does not stop tangents, so the new ones count
        return whole, _carry(old, new)


def _check_has_no_derivative(source: Tensor, is_stopped: bool) -> None:
    if _has_derivative(source) if is_stopped else _is_differentiated(source._value(), mode.levels):
        kind = "in memory that is shared, as with NumPy"
        if is_stopped:
            kind = "detached from one that has a derivative, or an autograd.Function's view of one"
        raise NotImplementedError(
            f"under a transform, a value that has a derivative cannot be written into a tensor that is {kind}. "
            "Write into a clone of it."
        )
