"""The probability distributions that policies and variational models use."""

from lazygrad.distributions import constraints
from lazygrad.distributions.bernoulli import Bernoulli
from lazygrad.distributions.bounded import ContinuousBernoulli, GeneralizedPareto, VonMises
from lazygrad.distributions.categorical import Categorical
from lazygrad.distributions.combined import LogNormal, MixtureSameFamily, TransformedDistribution
from lazygrad.distributions.constraint_registry import biject_to, transform_to
from lazygrad.distributions.counts import NegativeBinomial, Poisson
from lazygrad.distributions.distribution import Distribution, Independent
from lazygrad.distributions.gamma import Beta, Dirichlet, Gamma, StudentT
from lazygrad.distributions.kl import kl_divergence, register_kl
from lazygrad.distributions.location import Cauchy, Exponential, Gumbel, Laplace
from lazygrad.distributions.matrices import LKJCholesky, LogisticNormal, LowRankMultivariateNormal, Wishart
from lazygrad.distributions.multivariate_normal import MultivariateNormal
from lazygrad.distributions.normal import Normal
from lazygrad.distributions.one_hot import (
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
    RelaxedBernoulli,
    RelaxedOneHotCategorical,
)
from lazygrad.distributions.positive import (
    Chi2,
    FisherSnedecor,
    HalfCauchy,
    HalfNormal,
    InverseGamma,
    Kumaraswamy,
    Pareto,
    Weibull,
)
from lazygrad.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    CatTransform,
    ComposeTransform,
    CorrCholeskyTransform,
    CumulativeDistributionTransform,
    ExpTransform,
    IndependentTransform,
    LowerCholeskyTransform,
    PositiveDefiniteTransform,
    PowerTransform,
    ReshapeTransform,
    SigmoidTransform,
    SoftmaxTransform,
    SoftplusTransform,
    StackTransform,
    StickBreakingTransform,
    TanhTransform,
    Transform,
    identity_transform,
)
from lazygrad.distributions.trials import Binomial, Geometric, Multinomial
from lazygrad.distributions.uniform import Uniform

__all__ = [
    "AbsTransform", "AffineTransform", "Bernoulli", "Beta", "Binomial", "CatTransform", "Categorical", "Cauchy", "Chi2",
    "ComposeTransform", "ContinuousBernoulli", "CorrCholeskyTransform", "CumulativeDistributionTransform", "Dirichlet",
    "Distribution", "ExpTransform", "Exponential", "FisherSnedecor", "Gamma", "GeneralizedPareto", "Geometric",
    "Gumbel", "HalfCauchy", "HalfNormal", "Independent", "IndependentTransform", "InverseGamma", "Kumaraswamy",
    "LKJCholesky", "Laplace", "LogNormal", "LogisticNormal", "LowRankMultivariateNormal", "LowerCholeskyTransform",
    "MixtureSameFamily", "Multinomial", "MultivariateNormal", "NegativeBinomial", "Normal", "OneHotCategorical",
    "OneHotCategoricalStraightThrough", "Pareto", "Poisson", "PositiveDefiniteTransform", "PowerTransform",
    "RelaxedBernoulli", "RelaxedOneHotCategorical", "ReshapeTransform", "SigmoidTransform", "SoftmaxTransform",
    "SoftplusTransform", "StackTransform", "StickBreakingTransform", "StudentT", "TanhTransform", "Transform",
    "TransformedDistribution", "Uniform", "VonMises", "Weibull", "Wishart", "biject_to", "constraints",
    "identity_transform", "kl_divergence", "register_kl", "transform_to",
]  # fmt: skip
