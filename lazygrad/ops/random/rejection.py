"""Rejection sampling. Each element draws a fixed number of candidates at once, and keeps the first that passes."""

from __future__ import annotations

import math

from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.core.deferred_checks import check, depend
from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.scan import running_sum
from lazygrad.graph.value import Value, where
from lazygrad.ops.pointwise.special import log_gamma
from lazygrad.ops.random import formulas
from lazygrad.ops.random.defaults import next_key
from lazygrad.ops.random.generator import Generator
from lazygrad.ops.reductions.rows import take

__all__ = ["poisson"]

_TRIES = 16  # all of which fail less than once in a billion draws
_ARRIVALS = 48  # a Poisson count at a rate below 10 is never that large


def _first(candidates: Value, passed: Value, otherwise: Value) -> Value:
    last = candidates.ndim - 1
    place = build.reduce(where(passed, build.iota(_TRIES), _TRIES), Op.MIN, [last], keepdim=True)
    return where(place < _TRIES, take(candidates, m.minimum(place, _TRIES - 1), last), otherwise)


@composite
def _standard_gamma(concentration: Value, key: Value, second: Value) -> Value:
    """Gamma draws by Marsaglia and Tsang's method. A concentration below 1 is raised by 1, and scaled back."""
    alpha = build.unsqueeze(concentration.wide(), concentration.ndim)
    shape, d = (*concentration.shape, _TRIES), where(alpha < 1, alpha + 1, alpha) - 1 / 3
    x, u = formulas.normal(shape, key, alpha.dtype), formulas.uniform(shape, second, alpha.dtype)
    step = x / m.sqrt(9 * d)
    growth = step * (3 + step * (3 + step))  # the cube of 1 + step, less 1
    draw = _first(d + d * growth, (step > -1) & (m.log(u) < x * x / 2 + d * (3 * m.log1p(step) - growth)), d)
    scale = m.power(1 - formulas.uniform(alpha.shape, second, alpha.dtype, word=1), 1 / alpha)
    return build.reshape(where(alpha < 1, draw * scale, draw), concentration.shape).to(concentration.dtype)


def standard_gamma(concentration: Tensor, generator: Generator | None = None) -> Tensor:
    keys = [next_key(generator, concentration._spec.device, 0 in concentration.shape) for _ in range(2)]
    return _standard_gamma(concentration.detach(), *keys)


def _log_chance(k: Value, excess: Value, rate: Value) -> Value:
    """The log-probability of the Poisson count `k = rate + excess`, arranged so that no huge terms cancel."""
    t = excess / rate
    series = build.zeros_like(t)
    for n in reversed(range(14 if t.dtype.itemsize == 8 else 6)):
        series = 1 / ((n + 1) * (n + 2)) - t * series
    deviance = where(abs(t) < 0.1, excess * t * series, k * m.log1p(t) - excess)
    stirling = m.log(math.tau * k) / 2 + (1 / 12 - (1 / 360 - 1 / (1260 * k * k)) / (k * k)) / k
    return where(k < 16, k * m.log(rate) - rate - log_gamma(k + 1), -deviance - stirling)


@composite
def _poisson(rates: Value, key: Value, second: Value) -> Value:
    """Poisson draws. Rates below 10 count exponential arrivals, and others use Hoermann's transformed rejection."""
    rate, last = build.unsqueeze(rates.wide(), rates.ndim), rates.ndim
    times = running_sum(formulas.exponential((*rates.shape, _ARRIVALS), key, rates.dtype).wide())
    few = build.reduce((times < rate).to(rate.dtype), Op.ADD, [last], keepdim=True)
    u, v = (formulas.uniform((*rates.shape, _TRIES), second, rate.dtype, word) for word in (0, 1))
    b, whole = 0.931 + 2.53 * m.sqrt(rate), m.floor(rate)
    a, edge, fraction = 0.02483 * b - 0.059, 0.5 - abs(u - 0.5), rate - whole
    offset = m.floor((2 * a / edge + b) * (u - 0.5) + fraction + 0.43)
    k, hat = whole + offset, m.log((1 - v) * (1.1239 + 1.1328 / (b - 3.4)) / (a / (edge * edge) + b))
    many = _first(k, (k >= 0) & (hat <= _log_chance(k, offset - fraction, rate)), whole)
    return build.reshape(where(rate < 10, few, many), rates.shape).to(rates.dtype)


def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    doubt = check(input >= 0, "poisson: a rate is negative or NaN")
    keys = [next_key(generator, input._spec.device, 0 in input.shape) for _ in range(2)]
    return depend(_poisson(input.detach(), *keys), doubt)
