"""Distributions give PyTorch's densities, and draw what they describe."""

import pytest
from oracle import compare, noise, raised

import lazygrad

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


def test_gumbel_softmax_draws_by_the_softmax_and_passes_gradients():
    lazygrad.manual_seed(0)
    logits = lazygrad.tensor([0.2, 0.7, 0.1]).log().requires_grad_()
    draws = lazygrad.nn.functional.gumbel_softmax(logits.expand(5000, 3), tau=0.5, hard=True)
    assert set(draws.flatten().tolist()) == {0, 1} and draws.mean(0).allclose(logits.exp(), atol=0.03)
    draws[:, 0].mean().backward()
    assert logits.grad.sign().tolist() == [1, -1, -1]


def test_bad_arguments():
    def program(T, device):
        D, x = T.distributions, T.tensor([0.5, -1.0])
        actions = [
            lambda: D.Normal(0, x).entropy(),
            lambda: D.Categorical(x).entropy(),
            lambda: D.Categorical(x, x),
            lambda: D.Categorical(logits=x).log_prob(T.tensor(2)),
            lambda: D.Bernoulli(logits=x).log_prob(x),
            lambda: D.Uniform(0, 1).log_prob(x),
            lambda: D.Uniform(0, 1, validate_args=False).log_prob(x),
        ]
        return [raised(lambda action=action: action().tolist()) for action in actions]

    compare(program)


@pytest.mark.parametrize(
    "build",
    [
        lambda D, x: D.Categorical(logits=x),
        lambda D, x: D.Bernoulli(logits=x),
        lambda D, x: D.RelaxedBernoulli(x.new_ones(()), x.sigmoid()),
    ],
)
def test_a_draw_without_gradients_takes_none_from_later_results(build):
    def program(T, device):
        x = noise(T, device, 2, 3, grad=True)
        p = build(T.distributions, x)
        with T.no_grad():
            p.sample()
        return T.autograd.grad((p.probs * p.logits).sum(), x)

    compare(program)


def test_supports():
    def program(T, device):
        D, x = T.distributions, T.tensor([[-1.0, 0.5], [1.0, 0.0], [2.0, float("nan")]])
        kinds = [D.Bernoulli(0.5), D.Categorical(T.ones(3)), D.Uniform(0, 1), D.Independent(D.Normal(x[0], 1), 1)]
        return [p.support.check(x) for p in kinds]

    compare(program)


@pytest.mark.parametrize("validate", [True, False])
def test_a_covariance_that_is_not_positive_definite_raises_at_once(validate):
    def program(T, device):
        covariance = noise(T, device, 2, 1) @ T.zeros(1, 2)
        error = raised(lambda: T.distributions.MultivariateNormal(T.zeros(2), covariance, validate_args=validate))
        return error.strip("_")

    compare(program)


def test_the_constraints_name_every_argument():
    def program(T, device):
        D, x = T.distributions, T.ones(2)
        kinds = [D.Categorical(x), D.Beta(x, x), D.LogNormal(x, x), D.Uniform(-x, x), D.NegativeBinomial(x, x / 2)]
        kinds += [D.MultivariateNormal(x, x.diag()), D.OneHotCategorical(x), D.RelaxedBernoulli(x[0], x / 2)]
        return [{name: rule.check(getattr(d, name)) for name, rule in d.arg_constraints.items()} for d in kinds]

    compare(program)
