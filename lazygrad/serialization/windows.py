"""Where a tensor lies in its storage."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from lazygrad.core.aliasing.growth import over_storage
from lazygrad.core.layout.geometry import Geometry
from lazygrad.core.layout.strides import storage_offset, strides
from lazygrad.engine.record.spec import Size
from lazygrad.tensors.tensor import Tensor

MAX_DIMENSIONS = 64


class Window(NamedTuple):
    """An offset, a shape and strides, in elements, as PyTorch has them."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(x: Tensor) -> Window:
        return Window(storage_offset(x), tuple(x.shape), strides(x))

    @staticmethod
    def checked(offset: Any, shape: Any, strides: Any) -> Window:
        """A window from the values in a file, which may be anything."""
        if not all(type(x) in (tuple, list, Size) and len(x) <= MAX_DIMENSIONS for x in (shape, strides)):
            raise ValueError(f"a tensor's shape and strides must be tuples of up to {MAX_DIMENSIONS} numbers")
        in_range = all(type(n) is int and 0 <= n < 1 << 63 for n in (offset, *shape, *strides))
        if not in_range or len(shape) != len(strides) or math.prod(filter(None, shape)) >> 63:
            raise ValueError(f"a tensor has the impossible shape {shape}, strides {strides} or offset {offset}")
        return Window(offset, tuple(shape), tuple(strides))

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.shape, self.strides)

    @property
    def end(self) -> int:
        """The least length of a storage that has it."""
        return self.offset + reach if (reach := self.geometry.reach) else 0

    @property
    def distinct(self) -> int:
        """Its number of elements, with an expanded axis counted once."""
        return math.prod(extent for extent, step in zip(self.shape, self.strides, strict=True) if step or not extent)

    def over(self, x: Tensor) -> Tensor:
        """This part of the storage of `x`, as a new leaf."""
        return over_storage(x, x.dtype, self.geometry, self.offset)
