"""The probability distributions that policies and variational models use."""

from lazygrad.distributions import constraints
from lazygrad.distributions.bernoulli import Bernoulli
from lazygrad.distributions.categorical import Categorical
from lazygrad.distributions.combined import LogNormal, MixtureSameFamily, TransformedDistribution
from lazygrad.distributions.counts import NegativeBinomial, Poisson
from lazygrad.distributions.distribution import Distribution, Independent
from lazygrad.distributions.gamma import Beta, Dirichlet, Gamma, StudentT
from lazygrad.distributions.kl import kl_divergence, register_kl
from lazygrad.distributions.location import Cauchy, Exponential, Gumbel, Laplace
from lazygrad.distributions.multivariate_normal import MultivariateNormal
from lazygrad.distributions.normal import Normal
from lazygrad.distributions.one_hot import (
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
    RelaxedBernoulli,
    RelaxedOneHotCategorical,
)
from lazygrad.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    SigmoidTransform,
    SoftplusTransform,
    TanhTransform,
    Transform,
)
from lazygrad.distributions.uniform import Uniform

__all__ = [
    "AffineTransform", "Bernoulli", "Beta", "Categorical", "Cauchy", "ComposeTransform", "Dirichlet", "Distribution",
    "ExpTransform", "Exponential", "Gamma", "Gumbel", "Independent", "Laplace", "LogNormal", "MixtureSameFamily",
    "MultivariateNormal", "NegativeBinomial", "Normal", "OneHotCategorical", "OneHotCategoricalStraightThrough",
    "Poisson", "RelaxedBernoulli", "RelaxedOneHotCategorical", "SigmoidTransform", "SoftplusTransform", "StudentT",
    "TanhTransform", "Transform", "TransformedDistribution", "Uniform", "constraints", "kl_divergence", "register_kl",
]  # fmt: skip
