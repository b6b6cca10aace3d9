"""Tensors whose elements follow from their positions."""

from __future__ import annotations

import math
import operator
from typing import Any, Unpack

from lazygrad.core.base import Tensor
from lazygrad.core.complex_support import has_complex
from lazygrad.core.composite import composite
from lazygrad.core.unknown_layouts import unknown_batch_strides
from lazygrad.graph import build, dtypes
from lazygrad.graph.dtypes import DType, Number
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, elementwise, where
from lazygrad.ops.creation.host import plain_number
from lazygrad.ops.creation.options import Options, shape_of, target

__all__ = ["arange", "eye", "linspace", "logspace"]


def _working_type(dtype: DType) -> DType:
    return dtypes.float64 if dtype.itemsize == 8 or not dtype.is_floating_point else dtypes.float32


@composite
def _arange(start: Value, step: Value, *, count: int, dtype: DType) -> Value:
    return (build.iota(count) * step + start).to(dtype)


@composite
def _spaced(first: Value, anchor: Value, step: Value, *, count: int, dtype: DType) -> Value:
    """Counts steps from the element nearest to zero, where a sum from the start would lose digits."""
    wide = _working_type(dtype)
    return ((build.iota(count) + first).to(wide) * step + anchor).to(dtype)


def arange(start: Any = None, end: Any = None, step: Any = 1, **options: Unpack[Options]) -> Tensor:
    start, end = (0, start) if end is None else (0 if start is None else start, end)
    numbers = start, end, step = plain_number(start), plain_number(end), plain_number(step)
    if not all(isinstance(x, int | float) for x in numbers):
        raise TypeError(f"arange: start, end and step must be numbers, not {numbers}")
    to = target("arange", options, None if any(isinstance(x, float) for x in numbers) else dtypes.int64)
    if not (math.isfinite(start) and math.isfinite(end) and abs(step) > 0 and (end - start) * step >= 0):
        raise RuntimeError(f"arange: steps of {step} do not lead from {start} to {end}")
    if to.dtype is dtypes.bool:
        raise NotImplementedError("arange: the `dtype` cannot be bool")
    if to.dtype is dtypes.int64:  # PyTorch counts the steps in whole numbers for this dtype alone
        numbers = start, end, step = int(start), int(end), int(step)
        if not step:
            raise ValueError("arange: the step must not round to zero")
    whole = all(isinstance(x, int) for x in numbers)
    count = len(range(start, end, step)) if whole else math.ceil((end - start) / step)
    if not to.dtype.is_floating_point or (isinstance(start, int) and isinstance(step, int)):
        return to.finish(_arange(int(start), int(step), count=count, dtype=to.dtype, device=to.device))
    nearest = round(min(max(-start / step, 0), count))
    anchor = float(start + nearest * step)
    return to.finish(_spaced(-nearest, anchor, float(step), count=count, dtype=to.dtype, device=to.device))


@composite
def _linspace(start: Value, end: Value, step: Value, base: Value | None, *, count: int, dtype: DType) -> Value:
    """Each half counts from its own end, so that both ends are exact."""
    wide, i = _working_type(dtype), build.iota(count)
    x = where(i < count // 2, i.to(wide) * step + start, end - (count - 1 - i).to(wide) * step)
    return (x if base is None else elementwise(Op.POW, base, x)).to(dtype)


def _evenly(name: str, start: Any, end: Any, steps: int, base: float | None, options: Options) -> Tensor:
    to, count = target(name, options), operator.index(steps)
    if count < 0:
        raise RuntimeError(f"{name}: the number of steps must not be negative, but it is {count}")
    if getattr(start, "ndim", 0) or getattr(end, "ndim", 0):
        raise RuntimeError(f"{name}: start and end must be numbers, or tensors with no dimensions")
    if to.dtype.is_complex or any(isinstance(x, complex) or has_complex([x]) for x in (start, end)):
        return _evenly_complex(name, complex(start), complex(end), count, base, options)
    start, end = float(start), float(end if count > 1 else start)
    if base is None and not to.dtype.is_floating_point:
        start, end = float(int(start)), float(int(end))
    step = (end - start) / max(count - 1, 1)
    return to.finish(_linspace(start, end, step, base, count=count, dtype=to.dtype, device=to.device))


def _evenly_complex(
    name: str, start: complex, end: complex, count: int, base: float | None, options: Options
) -> Tensor:
    to = target(name, options, dtypes.default_for(dtypes.complex128))
    if not to.dtype.is_complex:
        raise RuntimeError(f"{name}: complex ends need a complex dtype, not {to.dtype.name}")
    parts: Options = {"dtype": to.dtype.to_real(), "device": to.device}
    line = linspace(start.real, end.real, count, **parts) + 1j * linspace(start.imag, end.imag, count, **parts)
    return to.finish(line if base is None else base**line)


def linspace(start: Number | Tensor, end: Number | Tensor, steps: int, **options: Unpack[Options]) -> Tensor:
    return _evenly("linspace", start, end, steps, None, options)


@unknown_batch_strides
def logspace(
    start: Number | Tensor, end: Number | Tensor, steps: int, base: float = 10.0, **options: Unpack[Options]
) -> Tensor:
    return _evenly("logspace", start, end, steps, float(base), options)


@composite
def _eye(*, shape: tuple[int, ...], dtype: DType) -> Value:
    return build.positions(shape, 0).eq(build.positions(shape, 1)).to(dtype)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    to = target("eye", options)
    return to.finish(_eye(shape=shape_of("eye", (n, n if m is None else m)), dtype=to.dtype, device=to.device))
