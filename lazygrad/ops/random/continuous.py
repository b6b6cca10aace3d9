"""Uniform, normal and exponential random numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Unpack

from lazygrad.core.aliasing.writes import assign
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.composite import Composite, composite
from lazygrad.core.deferred_checks import check, depend
from lazygrad.graph import build, dtypes
from lazygrad.graph import complex as cx
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import DType
from lazygrad.graph.value import Value, broadcast_shapes, result_type, where
from lazygrad.ops.creation.options import Options, Target, like, shape_of, target
from lazygrad.ops.random import formulas
from lazygrad.ops.random.defaults import next_key
from lazygrad.ops.random.generator import Generator

__all__ = ["normal", "rand", "rand_like", "randn", "randn_like", "_ContinuousMethods"]

_TAIL_TRIES = 12  # from 2 deviations on, all of them fail less than once in a billion draws


def draw(operation: Composite, shape: Sequence[int], to: Target, generator: Generator | None, *operands: Any) -> Tensor:
    """A new tensor from a composite that takes a key, the operands, a shape and a dtype."""
    key = next_key(generator, to.device, 0 in shape)
    return to.finish(operation(key, *operands, shape=tuple(shape), dtype=to.dtype, device=to.device))


def redraw(operation: Composite, x: Tensor, generator: Generator | None, *operands: Any) -> Tensor:
    return assign(x, draw(operation, x.shape, Target(x.dtype, x._spec.device), generator, *operands))


@composite
def _rand(key: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    return formulas.uniform(shape, key, dtype)


@composite
def _randn(key: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    return formulas.normal(shape, key, dtype).to(dtype)


@composite
def _uniform(key: Value, low: Value, high: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    def stretched(unit: Value) -> Value:
        x = (unit * (high - low) + low).to(dtype.to_real())
        return where(x < high, x, low)  # rounding can reach the open end

    return cx.by_parts(stretched, formulas.uniform(shape, key, dtypes.widened(dtype)))


@composite
def _normal(key: Value, mean: Value, std: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    return cx.by_parts(lambda part: part * std + mean, formulas.normal(shape, key, dtype)).to(dtype)


@composite
def _normal_around(key: Value, mean: Value, std: Value) -> Value:
    """Normal draws for tensors of means and deviations. As in PyTorch, they have gradients, which are zero."""
    shape, dtype = broadcast_shapes(mean.shape, std.shape), result_type(mean, std)
    return build.stop_gradient(_normal(key, mean, std, shape=shape, dtype=dtype))


@composite
def _log_normal(key: Value, mean: Value, std: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    return m.exp(formulas.normal(shape, key, dtype) * std + mean).to(dtype)


@composite
def _exponential(key: Value, rate: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    return (formulas.exponential(shape, key, dtype) / rate).to(dtype)


@composite
def _normal_tail(key: Value, start: Value, room: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    """Normal draws beyond `start`, less `start`. Marsaglia's method keeps a Rayleigh `x` with chance `start / x`."""
    excess = None
    for attempt in range(_TAIL_TRIES):
        u, v = (formulas.uniform(shape, key ^ attempt << 40, dtype, word) for word in (0, 1))
        rise = -2 * m.log1p(-u * room) / start  # of x² over start², per start
        drawn = rise / (1 + m.sqrt(1 + rise / start))
        excess = drawn if excess is None else where(v * (start + drawn) < start, drawn, excess)
    assert excess is not None
    return excess


def normal_tail(like: Tensor, start: float, width: float, generator: Generator | None) -> Tensor:
    """Standard normal draws truncated to [start, start + width], less `start`, which must be 2 or more."""
    room = -math.expm1(-width * (start + width / 2))  # the share of Rayleigh's tail that lies within the width
    to = Target(dtypes.widened(like.dtype), like._spec.device)
    return draw(_normal_tail, like.shape, to, generator, float(start), room)


def rand(
    *sizes: Any, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    return draw(_rand, shape_of("rand", sizes, size), target("rand", options), generator)


def rand_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    return draw(_rand, input.shape, like("rand_like", input, options), generator)


def randn(
    *sizes: Any, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    return draw(_randn, shape_of("randn", sizes, size), target("randn", options), generator)


def randn_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    return draw(_randn, input.shape, like("randn_like", input, options), generator)


def _deviation(std: Any) -> Any:
    if isinstance(std, TensorBase):
        return depend(std, check(std >= 0, "normal: an element of std is negative or NaN"))  # type: ignore[operator, arg-type]
    if not std >= 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {std}")
    return std


def normal(
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Normal draws. If `mean` and `std` are numbers it needs `size`, and otherwise it takes their shape."""
    to = target("normal", options)
    if not isinstance(mean, TensorBase) and not isinstance(std, TensorBase):
        return draw(_normal, shape_of("normal", (), size), to, generator, mean, _deviation(std))
    if size is not None or options.keys() - {"out"}:
        raise TypeError("normal: with a tensor for mean or std, the only other arguments are `generator` and `out`")
    places = [x._spec.device for x in (mean, std) if isinstance(x, TensorBase)]
    is_empty = any(0 in x.shape for x in (mean, std) if isinstance(x, TensorBase))
    key = next_key(generator, max(places, key="cpu".__ne__), is_empty)  # a scalar on the CPU may meet a tensor on a GPU
    return to.finish(_normal_around(key, mean, _deviation(std)))


def uniform_(
    self: Tensor, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None, **ends: float
) -> Tensor:
    """Fill from [a, b). The two may also be named `from` and `to`."""
    low, high = float(ends.pop("from", a)), float(ends.pop("to", b))
    if ends:
        raise TypeError(f"uniform_() got an unexpected keyword argument {min(ends)!r}")
    if not 0 <= high - low < math.inf:
        raise RuntimeError(f"uniform_: [{low}, {high}) is not a finite range")
    return redraw(_uniform, self, generator, low, high)


def normal_(self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    return redraw(_normal, self, generator, float(mean), _deviation(float(std)))


def log_normal_(self: Tensor, mean: float = 1.0, std: float = 2.0, *, generator: Generator | None = None) -> Tensor:
    if not std > 0:
        raise RuntimeError(f"log_normal_ expects std > 0.0, but found std {std}")
    return redraw(_log_normal, self, generator, float(mean), float(std))


def exponential_(self: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    if not lambd > 0:
        raise RuntimeError(f"exponential_ expects lambda > 0.0, but found lambda {lambd}")
    return redraw(_exponential, self, generator, float(lambd))


@composite
def _cauchy(key: Value, median: Value, sigma: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    return (m.tan((formulas.uniform(shape, key, dtypes.widened(dtype)) - 0.5) * math.pi) * sigma + median).to(dtype)


def cauchy_(self: Tensor, median: float = 0.0, sigma: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    if not (sigma > 0 and self.dtype.is_floating_point):
        raise RuntimeError(f"cauchy_ expects floats and sigma > 0.0, but found {self.dtype.name} and sigma {sigma}")
    return redraw(_cauchy, self, generator, float(median), float(sigma))


@composite
def _geometric(key: Value, rate: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    wide = dtype if dtype is dtypes.float64 else dtypes.float32
    return (m.floor(formulas.exponential(shape, key, wide) / rate) + 1).to(dtype)


def geometric_(self: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    if not 0 < p < 1:
        raise RuntimeError(f"geometric_ expects p to be in (0, 1), but got p={p}")
    return redraw(_geometric, self, generator, -math.log1p(-p))


class _ContinuousMethods:
    cauchy_ = cauchy_
    geometric_ = geometric_
    exponential_ = exponential_
    log_normal_ = log_normal_
    normal_ = normal_
    uniform_ = uniform_
