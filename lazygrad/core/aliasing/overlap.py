"""In-place operations on a view in which several elements share one place, such as the windows of `unfold`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, TypeAlias

from lazygrad.core.aliasing.storage_formulas import INTEGERS
from lazygrad.core.base import Tensor
from lazygrad.core.layout.geometry import Geometry, agreed_order
from lazygrad.core.layout.strides import geometry_of


class WriteEffect(Enum):
    """What an in-place operation does to the elements, which decides how it runs on a view that overlaps."""

    ELEMENTWISE = auto()  # each new element follows from the old one at its position, as in `add_`
    MASKED = auto()  # as `ELEMENTWISE`, but only some elements are written, as in `masked_fill_`
    REPLACING = auto()  # some elements get values that do not depend on the old ones, as in `index_fill_`
    COMBINING = auto()  # any other, as in `cumsum_`. It is refused on such a view.


ELEMENTWISE, REPLACING, COMBINING = WriteEffect.ELEMENTWISE, WriteEffect.REPLACING, WriteEffect.COMBINING
# An effect, or a function that gives it from the arguments after the target.
EffectRule: TypeAlias = WriteEffect | Callable[..., WriteEffect]


def slice_by_slice(
    method: Callable[..., Tensor],
    effect: EffectRule,
    target: Tensor,
    result: Tensor,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Tensor:
    """Apply a method to one slice after another, so that a place changes once for each element that it holds.

    `result` is the same operation done out of place.
    """
    part, name = geometry_of(target), method.__name__
    if part.is_expanded:
        raise RuntimeError(f"{name}: several elements of an expanded tensor share one place; clone it")
    effect = effect if isinstance(effect, WriteEffect) else effect(*args, **kwargs)
    if effect is COMBINING:
        raise NotImplementedError(f"{name} is not supported on a view whose elements overlap; clone it")
    if effect is REPLACING:
        bits = INTEGERS[target.dtype.itemsize]
        return _replace(target, result.view(bits) != target.view(bits), result)
    axis, indices = _cut(part)

    def piece(x: Any, index: int) -> Any:
        return x.expand(part.shape).select(axis, index) if getattr(x, "ndim", 0) else x

    for index in indices:
        method(
            piece(target, index), *(piece(x, index) for x in args), **{k: piece(x, index) for k, x in kwargs.items()}
        )
    return target


def _replace(target: Tensor, changed: Tensor, new: Tensor) -> Tensor:
    """Write only the changed elements, so that an unchanged one does not undo the change of another in its place."""
    if geometry_of(target).may_overlap:
        axis, indices = _cut(geometry_of(target))
        for index in indices:
            _replace(*(x.select(axis, index) for x in (target, changed, new)))
        return target
    return target.copy_(new.where(changed, target))


def _cut(part: Geometry) -> tuple[int, range]:
    """The shortest axis among those that overlap, and the order in which PyTorch's loop meets its slices at a place."""
    order = [axis for axis in agreed_order(part.shape, [part.strides]) if part.shape[axis] > 1]
    tangled = next(order[at:] for at in reversed(range(len(order))) if part.picked(order[at:]).may_overlap)
    culprits = [axis for axis in tangled if not part.picked(set(tangled) - {axis}).may_overlap]
    axis = min(culprits, key=part.shape.__getitem__)
    return axis, range(part.shape[axis])[:: 1 if axis == tangled[0] else -1]
