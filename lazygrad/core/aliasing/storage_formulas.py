"""The formulas of the views that treat a tensor as plain storage: by strides, and as another dtype."""

from __future__ import annotations

import functools
import operator

from lazygrad.core.layout.geometry import Geometry, Strides, row_major
from lazygrad.graph import build, dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.math import bitcast
from lazygrad.graph.value import Shape, Value

INTEGERS = {1: dtypes.uint8, 2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}  # by width


def as_strided(x: Value, start: Value, *, order: tuple[int, ...], shape: Shape, strides: Strides) -> Value:
    """The view with that shape and those strides inside `x`, which is dense with its axes in `order`."""
    line = build.reshape(build.permute(x, order), [x.numel])
    if 0 in shape:
        return build.reshape(build.narrow(line, 0, start, 0), shape)
    wanted = Geometry(shape, strides)
    axes = [axis for axis in wanted.order if shape[axis] > 1 and strides[axis]]
    spread = build.permute(_picked(line, start, wanted.picked(axes)), build.inverse(axes))
    result = build.reshape(spread, [extent if axis in axes else 1 for axis, extent in enumerate(shape)])
    return result.broadcast_to(shape)


def _picked(line: Value, start: Value, part: Geometry) -> Value:
    """A part of a vector, with descending strides. It prefers a slice, since a write through windows is a scatter."""
    unit = min(part.strides, default=1)
    if part.strides == tuple(unit * step for step in row_major(part.shape)):
        count = build.product(part.shape)
        return build.reshape(line if count == line.numel else build.narrow(line, 0, start, count, unit), part.shape)
    x = build.narrow(line, 0, start, part.reach)
    for axis, (extent, step) in enumerate(zip(*part, strict=True)):
        x = build.window(x, axis, part.picked(range(axis + 1, len(part.shape))).reach, step, count=extent)
    return build.reshape(x, part.shape)


def view_dtype(x: Value, *, dtype: DType) -> Value:
    """The same bytes. A change of width stretches or shrinks the last axis. Every device is little-endian."""
    old, new = x.dtype.itemsize, dtype.itemsize
    bits = x if old == new and dtypes.bool not in (x.dtype, dtype) else _same_width(x, INTEGERS[old])
    if old > new:
        shifts = (build.iota(old // new) * (8 * new)).to(bits.dtype)
        parts = (build.unsqueeze(bits, x.ndim) >> shifts).to(INTEGERS[new])
        bits = build.reshape(parts, (*x.shape[:-1], x.shape[-1] * old // new))
    elif old < new:
        count, wide = new // old, bits.to(INTEGERS[new]) & ((1 << 8 * old) - 1)
        pieces = (
            build.narrow(wide, x.ndim - 1, at, x.shape[-1] // count, count) << 8 * old * at for at in range(count)
        )
        bits = functools.reduce(operator.or_, pieces)
    return _same_width(bits, dtype)


def _same_width(x: Value, dtype: DType) -> Value:
    is_cast = x.dtype is dtype or not (x.dtype.is_floating_point or dtype.is_floating_point)
    return x.to(dtype) if is_cast else bitcast(x, dtype)
