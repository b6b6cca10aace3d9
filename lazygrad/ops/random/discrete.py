"""Random whole numbers, permutations, coin flips and choices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Unpack

from lazygrad.core.arguments import integers
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.composite import composite
from lazygrad.core.deferred_checks import check, depend, within
from lazygrad.graph import build, dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, elementwise, where
from lazygrad.ops import reductions
from lazygrad.ops.creation.options import Options, like, shape_of, target
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.random import formulas
from lazygrad.ops.random.continuous import draw, redraw
from lazygrad.ops.random.defaults import next_key
from lazygrad.ops.random.generator import Generator
from lazygrad.ops.reductions.extrema import first_place

__all__ = ["bernoulli", "multinomial", "randint", "randint_like", "randperm", "_DiscreteMethods"]


def _last_exact(dtype: DType) -> int:
    """The largest whole number up to which the dtype holds every one exactly."""
    return 1 << formulas.DIGITS[dtype] if dtype.is_floating_point else int(dtype.highest)


@composite
def _randint(key: Value, low: Value, spread: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    """Uniform integers from `low` to `low + spread`, both included."""
    x = formulas.natural(shape, key)
    return (where(spread.eq(formulas.LARGEST), x, elementwise(Op.REM, x, spread + 1)) + low).to(dtype)


def _bounds(name: str, low: Any, high: Any, dtype: DType) -> tuple[int, int]:
    """The operands of `_randint` for [low, high). Without `high`, `low` is the upper end."""
    low, high = integers(0, low) if high is None else integers(0 if low is None else low, high)
    if low >= high:
        raise RuntimeError(f"{name}: the lower bound {low} must be less than the upper bound {high}")
    if low < dtype.lowest or high - 1 > dtype.highest:
        raise RuntimeError(f"{name}: [{low}, {high}) is out of bounds for {dtype.name}")
    if high - 1 - low > formulas.LARGEST:
        raise NotImplementedError(f"{name}: `low` and `high` are more than 2**63 apart")
    return low, high - 1 - low


def randint(
    low: Any = None,
    high: Any = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Uniform integers in [low, high). It takes `high, size` or `low, high, size`."""
    high, size = (None, high) if size is None and isinstance(high, Sequence) else (high, size)
    to = target("randint", options, dtypes.int64)
    least, span = _bounds("randint", low, high, to.dtype)
    return within(draw(_randint, shape_of("randint", (), size), to, generator, least, span), least, least + span + 1)


def randint_like(
    input: Tensor, low: Any = None, high: Any = None, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    to = like("randint_like", input, options)
    return draw(_randint, input.shape, to, generator, *_bounds("randint_like", low, high, to.dtype))


def random_(self: Tensor, *ends: int | None, to: int | None = None, generator: Generator | None = None) -> Tensor:
    """Fill with uniform integers below `to`, or in `from, to`. The default is all that the dtype holds exactly."""
    low, high = (0, 0, None, *ends)[-2:] if to is None else (ends[0] if ends else 0, to)
    high = _last_exact(self.dtype) + 1 if high is None else high
    return redraw(_randint, self, generator, *_bounds("random_", low, high, self.dtype))


@composite
def _randperm(key: Value, *, shape: tuple[int], dtype: DType) -> Value:
    if shape[0] - 1 > _last_exact(dtype):
        raise RuntimeError(f"{dtype.name} cannot hold every number below {shape[0]}")
    return formulas.permutation(shape[0], key).to(dtype)


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    shape, to = tuple(shape_of("randperm", (n,))), target("randperm", options, dtypes.int64)
    key = next_key(generator, to.device, shape[0] < 2)
    order = to.finish(_randperm(key, shape=shape, dtype=to.dtype, device=to.device))
    return within(order, 0, len(order)) if order.dtype is dtypes.int64 else order


@composite
def _bernoulli(key: Value, p: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    wide = dtypes.float32 if p.weak else dtypes.widened(p.dtype)
    return (formulas.uniform(shape, key, wide) < p.to(wide).broadcast_to(shape)).to(dtype)


@composite
def _is_probability(p: Value) -> Value:
    return (p >= 0) & (p <= 1)


def _probability(p: Any) -> Any:
    if isinstance(p, TensorBase):
        return depend(p, check(_is_probability(p), "bernoulli: a probability is outside [0, 1]"))  # type: ignore[arg-type]
    if not 0 <= p <= 1:
        raise RuntimeError(f"bernoulli expects p to be in [0, 1], but got p={p}")
    return p


@common_keywords
def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """1 with the probability that `input` holds, or else with `p`."""
    chance = _probability(input if p is None else p)
    return draw(_bernoulli, input.shape, like("bernoulli", input, {}, keeps_order=False), generator, chance)


def bernoulli_(self: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None) -> Tensor:
    return redraw(_bernoulli, self, generator, _probability(p))


@composite
def _is_distribution(weights: Value) -> Value:
    """Whether each row's weights are finite, not negative, and not all zero."""
    last = [weights.ndim - 1]
    return build.reduce((weights >= 0) & (weights < math.inf), Op.MIN, last) & build.reduce(weights > 0, Op.MAX, last)


@composite
def _race(key: Value, weights: Value) -> Value:
    """Each weight over an exponential draw. In descending order, these give a sample without replacement."""
    return weights.wide() / formulas.exponential(weights.shape, key, weights.dtype)


@composite
def fastest(key: Value, weights: Value, *, keepdim: bool) -> Value:
    """One index drawn from each row of weights: that of the largest `_race` value."""
    speeds, last = _race(key, weights), [weights.ndim - 1]
    return first_place(speeds, build.reduce(speeds, Op.MAX, last), last, keepdim)


@composite
def _marks(key: Value, totals: Value, *, count: int) -> Value:
    """Uniform draws to look up in each row of running totals. They exclude 0, so that none picks a weight of zero."""
    total = build.narrow(totals, totals.ndim - 1, totals.shape[-1] - 1, 1)
    return (1 - formulas.uniform((*totals.shape[:-1], count), key, totals.dtype)) * total


@common_keywords
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    if input.ndim not in (1, 2) or not input.dtype.is_floating_point or not input.shape[-1]:
        found = f"{input.dtype.name}{list(input.shape)}"
        raise RuntimeError(f"multinomial: the weights must be floats in 1 or 2 dimensions, not {found}")
    if num_samples < 1 or (not replacement and num_samples > input.shape[-1]):
        raise RuntimeError(f"multinomial: cannot draw {num_samples} of {input.shape[-1]} with {replacement=}")
    weights, key = input.detach(), next_key(generator, input._spec.device, 0 in input.shape)
    message = "multinomial: the weights hold a NaN, an infinity or a negative number, or are all zero"
    weights = depend(weights, check(_is_distribution(weights), message))
    if num_samples == 1:
        return within(fastest(key, weights, keepdim=True), 0, input.shape[-1])
    if not replacement:
        return _race(key, weights).topk(num_samples).indices
    totals = weights.to(dtypes.widened(weights.dtype)).cumsum(-1)
    totals = totals.masked_fill(weights == 0, 0).cummax(-1).values  # rounding must give no width to a weight of zero
    return reductions.searchsorted(totals, _marks(key, totals, count=num_samples))


class _DiscreteMethods:
    bernoulli = bernoulli
    bernoulli_ = bernoulli_
    multinomial = multinomial
    random_ = random_
