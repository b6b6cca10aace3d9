"""Copies that stand for views which a transform cannot express. They raise where they would behave unlike a view."""

from __future__ import annotations

from typing import Any

from lazygrad.core.base import Storage, Tensor
from lazygrad.transforms.proxy import Proxy
from lazygrad.transforms.steps import snapshot

_MESSAGE = (
    "under a transform, this view of an argument cannot follow a write to either. It comes from an autograd.Function, "
    "or from view(dtype) in vmap. Return a clone."
)


class Unlinked(Storage):
    """Refuses writes, and refuses reads once the storage that it should share has been written to."""

    __slots__ = ("source", "_source_version", "_copy")
    is_indirect = True

    def __init__(self, copy: Storage, source: Storage) -> None:
        while isinstance(source, Proxy):
            source = source.source._storage
        self.source, self._source_version, self._copy = source, source.version, copy.value
        self.version, self.strides, self.shared, self.is_state = 0, copy.strides, None, False

    @property
    def value(self) -> Any:
        if self.source.version != self._source_version:
            raise NotImplementedError(_MESSAGE)
        return self._copy

    @value.setter
    def value(self, new: Any) -> None:
        raise NotImplementedError(_MESSAGE)


def unlinked(x: Tensor, source: Storage) -> Tensor:
    """The value and history of `x`, which in PyTorch is a view of `source`."""
    result = snapshot(x)
    result._storage = Unlinked(result._storage, source)
    return result
