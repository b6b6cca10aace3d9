"""The less common distributions: their formulas against PyTorch's, and their draws against their formulas."""

import pytest
import torch
from conftest import EVERYWHERE
from oracle import compare, noise, raised

import lazygrad

pytestmark = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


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


@pytest.mark.parametrize("alpha", [0.02, 0.5, 1, 7, 30, 3000, 1e6])
def test_the_gradient_of_a_gamma_draw_holds_its_quantile(alpha):
    stats = pytest.importorskip("scipy.stats")
    lazygrad.manual_seed(0)
    given = lazygrad.full((200,), float(alpha), dtype=lazygrad.float64, requires_grad=True)
    draws = lazygrad.distributions.Gamma(given, 1).rsample()
    draws.sum().backward()
    quantiles, step = stats.gamma.cdf(draws.detach().numpy(), alpha), alpha * 1e-6
    above, below = (stats.gamma.ppf(quantiles, alpha + change) for change in (step, -step))
    assert stats.kstest(quantiles, "uniform").pvalue > 0.01
    assert given.grad.numpy() == pytest.approx((above - below) / (2 * step), rel=1e-3)


def test_a_gamma_draw_is_never_zero():
    assert lazygrad.distributions.Gamma(1e-3, 1e9).sample((100,)).min() > 0


def test_a_number_takes_the_dtype_of_the_count():
    compare(lambda T, device: T.distributions.NegativeBinomial(T.ones(2, dtype=T.float64), 0.3).mean)


def test_transforms_that_change_shapes():
    def program(T, device):
        D = T.distributions

        class Folding(D.Transform):
            domain, codomain = D.constraints.real_vector, D.constraints.independent(D.constraints.real, 2)

            def _call(self, x):
                return 2 * x.unflatten(-1, (2, 2))

            def _inverse(self, y):
                return y.flatten(-2) / 2

            def log_abs_det_jacobian(self, x, y):
                return x.new_full(x.shape[:-1], 16).log()

            def forward_shape(self, shape):
                return (*shape[:-1], 2, 2)

            def inverse_shape(self, shape):
                return (*shape[:-2], 4)

        x, y = noise(T, device, 3, 4), noise(T, device, 3, 2, 2).exp()
        parts = [D.AffineTransform(x, 3.0), Folding(), D.ExpTransform()]
        p, whole = D.TransformedDistribution(D.Normal(x[0], 1), parts), D.ComposeTransform(parts)
        wider = D.TransformedDistribution(D.Normal(0, 1), parts[::2]).log_prob(T.tensor(2.0))
        return p.batch_shape, p.event_shape, p.log_prob(y), whole.log_abs_det_jacobian(x, whole(x)), wider

    compare(program)


def test_a_subclass_with_shapes_of_its_own():
    def program(T, device):
        class Own(T.distributions.Distribution):
            arg_constraints, batch_shape = {}, property(lambda self: "computed")

        own = Own(event_shape=(2,))
        return own.batch_shape, own._event_shape

    compare(program)


def test_bad_arguments_and_values():
    def program(T, device):
        D = T.distributions
        actions = [
            lambda: D.Gamma(-1.0, 1.0).mean,
            lambda: D.Beta(1.0, 2.0).log_prob(T.tensor(1.5)),
            lambda: D.Poisson(1.0).log_prob(T.tensor(0.5)),
            lambda: D.MultivariateNormal(T.zeros(2), -T.eye(2)).mean,
        ]
        return [raised(lambda action=action: action().tolist()) for action in actions]

    compare(program)


@pytest.mark.parametrize("name", ["Gumbel", "RelaxedBernoulli", "RelaxedOneHotCategorical"])
def test_those_that_are_transformed_distributions(device, name):
    def program(T, device):
        x, D = T.tensor([0.2, 0.3, 0.5]), T.distributions
        made = getattr(D, name)(x if name == "Gumbel" else T.tensor(0.7), x)
        rebuilt = D.TransformedDistribution(made.base_dist, made.transforms)
        wider = made.expand((2, *made.batch_shape))
        return isinstance(made, D.TransformedDistribution), rebuilt.log_prob(x), wider.log_prob(x), wider.sample().shape

    compare(program, device)


def test_the_strides_of_samples_and_the_history_of_undefined_moments():
    def program(T, device):
        x, D = (T.arange(1, 13.0).view(4, 3) / 13).t().requires_grad_(), T.distributions
        half = T.tensor(0.5)
        made = D.Normal(x, x), D.LogNormal(x, x), D.StudentT(x), D.RelaxedBernoulli(half, x)
        made += (D.RelaxedOneHotCategorical(half, x),)
        cauchy = D.Cauchy(x, x)
        return [(d.sample().stride(), d.rsample().stride()) for d in made], cauchy.mean.grad_fn, cauchy.variance.grad_fn

    compare(program)
