"""Storages with unknown strides that may be expanded in PyTorch, where a write to a part changes the rest too.

Only one whose values repeat along an axis can be. So such a write first looks at them, and most go on.
"""

from __future__ import annotations

from collections.abc import Iterable

from lazygrad.core import deferred_checks
from lazygrad.core.base import Storage, Tensor, wrap
from lazygrad.core.layout.strides import repeats_elements
from lazygrad.core.layout.unknown import REASON, is_unknown
from lazygrad.core.physical import physical, suspended
from lazygrad.core.tracer import current_tracer
from lazygrad.engine.recorder import META
from lazygrad.runtime.host_memory import differing
from lazygrad.weak import WeakKeys

_axes: WeakKeys[Storage, set[int]] = WeakKeys()  # those that may have a stride of 0, counted from the end


def doubt_repeats(x: Tensor, axes: Iterable[int] | None = None) -> Tensor:
    """`x`. If its strides are unknown, those axes of its storage may be expanded. By default any may be."""
    if is_unknown(x):
        every = range(-len(x._storage.spec.shape), 0)
        _axes[x._storage] = {*repeating_axes(x._storage), *(every if axes is None else axes)}
    return x


def repeating_axes(storage: Storage) -> set[int]:
    return _axes.get(storage) or set()


def inherit_repeats(copy: Tensor, source: Tensor) -> None:
    """For a copy that may be a view in PyTorch."""
    if source._storage in _axes or repeats_elements(source):
        doubt_repeats(copy)


def may_repeat(storage: Storage) -> bool:
    if not (axes := repeating_axes(storage)) or storage.spec.device == META:
        return False
    current_tracer(even_suspended=True).give_up("it writes to a part of a tensor that may be expanded in PyTorch")
    items = physical(wrap(storage.value))
    with suspended():
        values = deferred_checks.read(items)
    if any(values.shape[axis] > 1 and not differing(values, values.take([0], axis)).any() for axis in axes):
        return True
    _axes.pop(storage, None)
    return False


def check_partial_write(storage: Storage) -> None:
    if may_repeat(storage):
        raise NotImplementedError(
            f"a write to a part of this tensor is not supported: {REASON}, and so whether it is expanded. Write to a "
            "clone()."
        )
