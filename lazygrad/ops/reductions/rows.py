"""Helpers for scans and sorts, which work along the last axis: they move a dimension there, and cut it into blocks."""

from __future__ import annotations

from lazygrad.core.arguments import axis
from lazygrad.graph import build
from lazygrad.graph.value import Value


def to_rows(x: Value, dim: int) -> Value:
    """Move a dimension to the end. A zero-dimensional value becomes a row of one element."""
    source = axis(dim, x.ndim)
    return build.move_axis(x, source, x.ndim - 1) if x.ndim else build.reshape(x, [1])


def from_rows(rows: Value, dim: int, ndim: int) -> Value:
    return build.move_axis(rows, ndim - 1, axis(dim, ndim)) if ndim else build.reshape(rows, [])


def take(x: Value, index: Value, dim: int) -> Value:
    """The elements of `x` at `index` along a dimension."""
    return build.gather(x, build.along(index, axis(dim, x.ndim))) if x.ndim else x
