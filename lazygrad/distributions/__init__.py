"""The probability distributions that policies and variational models use."""

from lazygrad.distributions.bernoulli import Bernoulli
from lazygrad.distributions.categorical import Categorical
from lazygrad.distributions.distribution import Distribution, Independent
from lazygrad.distributions.kl import kl_divergence
from lazygrad.distributions.normal import Normal
from lazygrad.distributions.uniform import Uniform

__all__ = ["Bernoulli", "Categorical", "Distribution", "Independent", "Normal", "Uniform", "kl_divergence"]
