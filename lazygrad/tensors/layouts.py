"""Names for layouts in memory. They are hints, since the compiler chooses the layout."""

from __future__ import annotations

from dataclasses import dataclass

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
contiguous_format = memory_format("contiguous_format")
preserve_format = memory_format("preserve_format")
channels_last = memory_format("channels_last", (0, 2, 3, 1))
channels_last_3d = memory_format("channels_last_3d", (0, 2, 3, 4, 1))
