"""Which parameters are shards of larger ones. Whatever looks at all gradients must then ask the other ranks too."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from lazygrad.core.base import Tensor

whole_shapes: dict[int, tuple[int, ...]] = {}  # by the shard's identity. It is empty unless a model is sharded.


def note_shard(x: Tensor, whole_shape: tuple[int, ...]) -> None:
    whole_shapes[id(x)] = whole_shape
    weakref.finalize(x, whole_shapes.pop, id(x), None)


def is_shard(x: object) -> bool:
    return id(x) in whole_shapes


def refuse_shards(name: str, parameters: Iterable[Tensor]) -> None:
    """Raise for an optimizer whose update of an element depends on other elements, which other ranks hold."""
    if any(map(is_shard, parameters)):
        raise NotImplementedError(f"{name} needs whole parameters, but these are sharded among the ranks")
