"""Distributions give PyTorch's densities, moments and divergences, and draw what they describe."""

import pytest
import torch
from conftest import EVERYWHERE
from oracle import compare, noise

import lazygrad

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


# From a tensor of any numbers: a distribution, and a value that it can take.
KINDS = {
    "normal": lambda D, x: (D.Normal(x, x[0].exp()), x.detach() * 2),
    "uniform": lambda D, x: (D.Uniform(-x.exp(), 2.0), x.detach() * 0),
    "bernoulli": lambda D, x: (D.Bernoulli(x.sigmoid()), (x > 0).float()),
    "bernoulli of logits": lambda D, x: (D.Bernoulli(logits=x), (x[0] > 0).float()),
    "categorical": lambda D, x: (D.Categorical(x.exp()), x.argmin(-1)),
    "masked categorical": lambda D, x: (D.Categorical(logits=x.masked_fill(x == x.min(), -1e9)), x.argmax(0)[:, None]),
    "independent": lambda D, x: (D.Independent(D.Normal(x, 2), 1), x.detach() + 1),
}


@pytest.mark.parametrize("kind", KINDS)
def test_densities_and_their_gradients(kind):
    def program(T, device):
        x = noise(T, device, 2, 3, grad=True)
        (p, value), (q, _) = KINDS[kind](T.distributions, x), KINDS[kind](T.distributions, x + x.sigmoid())
        results = p.log_prob(value), p.entropy(), T.distributions.kl_divergence(p, q)
        sample = p.sample((4,))
        gradient = T.autograd.grad(sum(y.square().sum() for y in results), x)
        return results, gradient, p.batch_shape, p.event_shape, sample.shape, sample.dtype, sample.requires_grad

    compare(program)


def test_samples_follow_their_distribution():
    D = lazygrad.distributions
    lazygrad.manual_seed(0)
    for p in D.Normal(1, 2), D.Uniform(-1, 3), D.Bernoulli(0.3):
        draws = p.sample([20000])
        assert [draws.mean().item(), draws.std().item()] == pytest.approx([p.mean.item(), p.stddev.item()], abs=0.05)
    probs = lazygrad.tensor([[0.2, 0.0, 0.8], [0.5, 0.4, 0.1]])
    shares = lazygrad.nn.functional.one_hot(D.Categorical(probs).sample([5000]), 3).float().mean(0)
    assert shares.allclose(probs, atol=0.03)


def covariance(a, b):
    return a.diag() + b[:, None] * b


# Each is made from two positive vectors.
BUILDERS = {
    "Beta": lambda D, a, b: D.Beta(a, b),
    "Cauchy": lambda D, a, b: D.Cauchy(a, b),
    "Dirichlet": lambda D, a, b: D.Dirichlet(a * b),
    "Exponential": lambda D, a, b: D.Exponential(a * b),
    "Gamma": lambda D, a, b: D.Gamma(a, b),
    "Gumbel": lambda D, a, b: D.Gumbel(a, b),
    "Laplace": lambda D, a, b: D.Laplace(a, b),
    "LogNormal": lambda D, a, b: D.LogNormal(a, b / 4),
    "Mixture": lambda D, a, b: D.MixtureSameFamily(D.Categorical(a), D.Independent(D.Normal(covariance(a, b), 1), 1)),
    "MultivariateNormal": lambda D, a, b: D.MultivariateNormal(a * b[:2, None], covariance(a, b)),
    "by precision": lambda D, a, b: D.MultivariateNormal(a, precision_matrix=covariance(a, b)).expand((2,)),
    "NegativeBinomial": lambda D, a, b: D.NegativeBinomial(a, logits=b),
    "OneHot": lambda D, a, b: D.OneHotCategoricalStraightThrough(logits=a * b),
    "Poisson": lambda D, a, b: D.Poisson(a * b),
    "RelaxedBernoulli": lambda D, a, b: D.RelaxedBernoulli(b[0] + 1, logits=a),
    "RelaxedOneHot": lambda D, a, b: D.RelaxedOneHotCategorical(b[0] + 1, logits=a),
    "StudentT": lambda D, a, b: D.StudentT(a + 6, b, a),
    "squashed": lambda D, a, b: D.TransformedDistribution(
        D.Normal(a[:1], 1),
        [D.TanhTransform(1), D.AffineTransform(a, b, 1), D.SigmoidTransform(), D.SoftplusTransform()],
    ),
}


def parameters(T):
    return [(noise(T, "cpu", 3, dtype="float64", seed=seed).abs() + 0.4).requires_grad_() for seed in (0, 1)]


def if_defined(function):
    try:
        return function()
    except NotImplementedError:
        return None


@slow
@pytest.mark.parametrize("name", BUILDERS)
def test_formulas(name):
    torch.manual_seed(0)
    draws = BUILDERS[name](torch.distributions, *parameters(torch)).sample((2,)).numpy()

    def program(T, device):
        D, (a, b) = T.distributions, parameters(T)
        p, q = BUILDERS[name](D, a, b), BUILDERS[name](D, b, a)
        density = p.log_prob(T.tensor(draws))
        summaries = [if_defined(f) for f in (lambda: p.mean, lambda: p.variance, p.entropy)]
        divergence = None if name in ("Cauchy", "Gumbel", "squashed") else if_defined(lambda: D.kl_divergence(p, q))
        return p.batch_shape, p.event_shape, density, T.autograd.grad(density.sum(), (a, b)), summaries, divergence

    compare(program, rtol=1e-7, atol=1e-8)


@slow
@pytest.mark.parametrize("name", BUILDERS)
def test_draws_and_their_gradients(name):
    def program(T, device):
        T.manual_seed(0)
        a, b = parameters(T)
        p = BUILDERS[name](T.distributions, a, b)
        draws = (p.rsample if p.has_rsample else p.sample)((20_000,)).atan()
        gradients = T.autograd.grad(draws.square().mean(), (a, b)) if p.has_rsample else ()
        return draws.mean(0), draws.std(0), gradients

    compare(program, rtol=0, atol=0.025)
