"""The Kullback-Leibler divergence between two distributions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from lazygrad.core.deferred_checks import depend
from lazygrad.distributions.bernoulli import Bernoulli
from lazygrad.distributions.categorical import Categorical
from lazygrad.distributions.combined import LogNormal
from lazygrad.distributions.counts import Poisson
from lazygrad.distributions.distribution import Distribution, Independent
from lazygrad.distributions.gamma import Beta, Dirichlet, Gamma
from lazygrad.distributions.location import Exponential, Laplace
from lazygrad.distributions.multivariate_normal import MultivariateNormal
from lazygrad.distributions.normal import Normal
from lazygrad.distributions.one_hot import OneHotCategorical
from lazygrad.distributions.uniform import Uniform
from lazygrad.nn.functional import logsigmoid
from lazygrad.tensors.tensor import Tensor


def _term(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """One outcome's term of a discrete divergence, with its limits where `p` or `q` is 0."""
    return (p * log_ratio).masked_fill(q == 0, math.inf).masked_fill(p == 0, 0)


def _bernoulli(p: Bernoulli, q: Bernoulli) -> Tensor:
    one = _term(p.probs, q.probs, logsigmoid(p.logits) - logsigmoid(q.logits))
    return one + _term(1 - p.probs, 1 - q.probs, logsigmoid(-p.logits) - logsigmoid(-q.logits))


def _categorical(p: Categorical, q: Categorical) -> Tensor:
    return _term(p.probs, q.probs, p.logits - q.logits).sum(-1)


def _normal(p: Normal, q: Normal) -> Tensor:
    ratio = (p.scale / q.scale) ** 2
    return 0.5 * (ratio + ((p.loc - q.loc) / q.scale) ** 2 - 1 - ratio.log())


def _uniform(p: Uniform, q: Uniform) -> Tensor:
    return (q.entropy() - p.entropy()).masked_fill((q.low > p.low) | (q.high < p.high), math.inf)


def _independent(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError("kl_divergence: the two must have the same reinterpreted_batch_ndims")
    return p._summed(kl_divergence(p.base_dist, q.base_dist))


def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    return q._log_normalizer() - p._log_normalizer() + ((p.concentration - q.concentration) * p._mean_log()).sum(-1)


def _gamma(p: Gamma, q: Gamma) -> Tensor:
    a, b, ratio = p.concentration, q.concentration, q.rate / p.rate
    return (a - b) * a.digamma() - a.lgamma() + b.lgamma() - b * ratio.log() + a * (ratio - 1)


def _laplace(p: Laplace, q: Laplace) -> Tensor:
    gap = (p.loc - q.loc).abs()
    return (p.scale * (-gap / p.scale).exp() + gap) / q.scale + (q.scale / p.scale).log() - 1


def _multivariate_normal(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    return (q._whitening @ p._factor).square().sum((-2, -1)) / 2 - q.log_prob(p.loc) - p.entropy()


Rule = Callable[[Any, Any], Tensor]
_OF_ONE_KIND: dict[type, Rule] = {
    Bernoulli: _bernoulli,
    Beta: lambda p, q: _dirichlet(p._dirichlet, q._dirichlet),
    Categorical: _categorical,
    Dirichlet: _dirichlet,
    Exponential: lambda p, q: q.rate / p.rate - (q.rate / p.rate).log() - 1,
    Gamma: _gamma,
    Independent: _independent,
    Laplace: _laplace,
    LogNormal: lambda p, q: _normal(p.base_dist, q.base_dist),
    MultivariateNormal: _multivariate_normal,
    Normal: _normal,
    OneHotCategorical: _categorical,
    Poisson: lambda p, q: p.rate * (p.rate / q.rate).log() - p.rate + q.rate,
    Uniform: _uniform,
}
_rules = {(kind, kind): rule for kind, rule in _OF_ONE_KIND.items()}


def register_kl(type_p: type, type_q: type) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _rules[type_p, type_q] = rule
        return rule

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    for kinds in itertools.product(type(p).__mro__, type(q).__mro__):
        if kinds in _rules:
            return depend(_rules[kinds](p, q), *p._argument_checks, *q._argument_checks)
    raise NotImplementedError(f"kl_divergence: there is no rule for {type(p).__name__} and {type(q).__name__}")
