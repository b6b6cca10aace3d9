"""Names for layouts in memory. A format sets the strides that a tensor reports; the compiler chooses the real ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lazygrad.core.layout import geometry
from lazygrad.core.layout.geometry import CHANNELS_LAST, Geometry, Strides
from lazygrad.settings import settings


@dataclass(frozen=True, repr=False)
class layout:
    name: str

    def __repr__(self) -> str:
        return f"{settings.package}.{self.name}"


@dataclass(frozen=True, repr=False)
class memory_format:
    name: str
    order: tuple[int, ...] = ()  # of the axes, from the outermost to the contiguous one

    def __repr__(self) -> str:
        return f"{settings.package}.{self.name}"


strided = layout("strided")
sparse_coo, sparse_csr, sparse_csc = layout("sparse_coo"), layout("sparse_csr"), layout("sparse_csc")
contiguous_format = memory_format("contiguous_format")
preserve_format = memory_format("preserve_format")
channels_last = memory_format("channels_last", CHANNELS_LAST[4])
channels_last_3d = memory_format("channels_last_3d", CHANNELS_LAST[5])


def checked_format(given: Any, default: memory_format) -> memory_format:
    if given is not None and not isinstance(given, memory_format):
        raise TypeError(f"memory_format must be one such as contiguous_format, not {type(given).__name__}")
    return given or default


def strides_in(wanted: memory_format, shape: tuple[int, ...]) -> Strides:
    """The strides of a new tensor in that format."""
    if wanted == preserve_format:
        raise RuntimeError("preserve_format is not supported here: there are no strides to preserve")
    if wanted.order and len(wanted.order) != len(shape):
        raise RuntimeError(f"required rank {len(wanted.order)} tensor to use {wanted.name} format")
    return geometry.packed(shape, wanted.order) if wanted.order else geometry.row_major(shape)


def is_dense_in(wanted: memory_format, x: Geometry) -> bool:
    return len(wanted.order) == len(x.shape) and x.follows(wanted.order) if wanted.order else x.is_contiguous


def nearest_format(x: Geometry) -> memory_format:
    if not x.looks_channels_last:
        return contiguous_format
    return channels_last if len(x.shape) == 4 else channels_last_3d
