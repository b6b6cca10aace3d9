"""Scans and sorts work on rows: the last axis. These move a dimension there and back."""

from __future__ import annotations

from lazygrad.core.arguments import axis
from lazygrad.graph import build
from lazygrad.graph.value import Value


def to_rows(x: Value, dim: int) -> Value:
    """A zero-dimensional value becomes a row of one element."""
    source = axis(dim, x.ndim)
    return build.move_axis(x, source, x.ndim - 1) if x.ndim else build.reshape(x, [1])


def from_rows(rows: Value, dim: int, ndim: int) -> Value:
    return build.move_axis(rows, ndim - 1, axis(dim, ndim)) if ndim else build.reshape(rows, [])


def take(x: Value, index: Value, dim: int) -> Value:
    """The elements of `x` at `index` along a dimension."""
    return build.gather(x, build.along(index, axis(dim, x.ndim))) if x.ndim else x


def in_blocks(rows: Value, size: int, fill: float) -> Value:
    """Each row padded and split into blocks, on a new last axis."""
    *batch, length = rows.shape
    blocks = -(-length // size)
    padded = build.update_axis(build.full([*batch, blocks * size], fill, rows.dtype), rows, len(batch), 0)
    return build.reshape(padded, [*batch, blocks, size])


def joined(blocks: Value, length: int) -> Value:
    """The inverse of `in_blocks`."""
    *batch, count, size = blocks.shape
    return build.narrow(build.reshape(blocks, [*batch, count * size]), len(batch), 0, length)
