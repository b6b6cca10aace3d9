"""In-place operations on a view in which several elements share one place, such as the windows of `unfold`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lazygrad.core.aliasing.storage_formulas import INTEGERS
from lazygrad.core.layout.geometry import Geometry, agreed_order
from lazygrad.core.layout.strides import geometry_of

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor

_ELEMENTWISE = tuple(f"lazygrad.ops.{name}" for name in ("pointwise", "neural.activations", "neural.dropouts"))
_REPLACING = {"index_copy_", "index_fill_", "index_put_", "masked_scatter_", "scatter_", "tril_", "triu_"}


def in_turns(
    method: Callable[..., Tensor], target: Tensor, result: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Tensor:
    """Apply a method to one slice after another, so that a place changes once for each element that it holds.

    `result` is the same operation done out of place.
    """
    part, name = geometry_of(target), method.__name__
    if part.is_expanded:
        raise RuntimeError(f"{name}: several elements of an expanded tensor share one place; clone it")
    if not method.__module__.startswith(_ELEMENTWISE):
        accumulates = kwargs.get("accumulate") or kwargs.get("reduce") or (name == "index_put_" and any(args[2:]))
        if accumulates or name not in _REPLACING:
            raise NotImplementedError(f"{name} is not supported on a view whose elements overlap; clone it")
        bits = INTEGERS[target.dtype.itemsize]
        return _replace(target, result.view(bits) != target.view(bits), result)
    axis, turns = _cut(part)

    def piece(x: Any, turn: int) -> Any:
        return x.expand(part.shape).select(axis, turn) if getattr(x, "ndim", 0) else x

    for turn in turns:
        method(piece(target, turn), *(piece(x, turn) for x in args), **{k: piece(x, turn) for k, x in kwargs.items()})
    return target


def _replace(target: Tensor, changed: Tensor, new: Tensor) -> Tensor:
    """An element that has not changed must not undo the change of another in its place."""
    if geometry_of(target).may_overlap:
        axis, turns = _cut(geometry_of(target))
        for turn in turns:
            _replace(*(x.select(axis, turn) for x in (target, changed, new)))
        return target
    return target.copy_(new.where(changed, target))


def _cut(part: Geometry) -> tuple[int, range]:
    """The shortest axis among those that overlap, and the order in which PyTorch's loop meets its slices at a place."""
    order = [axis for axis in agreed_order(part.shape, [part.strides]) if part.shape[axis] > 1]
    tangled = next(order[at:] for at in reversed(range(len(order))) if part.picked(order[at:]).may_overlap)
    culprits = [axis for axis in tangled if not part.picked(set(tangled) - {axis}).may_overlap]
    axis = min(culprits, key=part.shape.__getitem__)
    return axis, range(part.shape[axis])[:: 1 if axis == tangled[0] else -1]
