"""The gradients, limits and strides of draws."""

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise

import lazygrad
from lazygrad.core.gradients import history
from lazygrad.core.overriding import redirection

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


def test_gumbel_softmax_draws_by_the_softmax_and_passes_gradients():
    lazygrad.manual_seed(0)
    logits = lazygrad.tensor([0.2, 0.7, 0.1]).log().requires_grad_()
    draws = lazygrad.nn.functional.gumbel_softmax(logits.expand(5000, 3), tau=0.5, hard=True)
    assert set(draws.flatten().tolist()) == {0, 1} and draws.mean(0).allclose(logits.exp(), atol=0.03)
    draws[:, 0].mean().backward()
    assert logits.grad.sign().tolist() == [1, -1, -1]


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


def test_the_first_draw_fixes_the_probabilities():
    def program(T, device):
        p = T.distributions.Categorical(logits=noise(T, device, 2, 3))
        p.sample()
        p.logits.mul_(3)
        return p.probs, p.logits

    compare(program)


def test_a_draw_and_its_log_probability_take_one_call_each(monkeypatch):
    monkeypatch.setattr(redirection, "is_active", lambda: False)  # other tests' subclasses may still be alive
    logits = lazygrad.nn.Linear(3, 4, device="cpu")(lazygrad.ones(3, device="cpu"))
    p, names, record = lazygrad.distributions.Categorical(logits=logits), [], history.record
    monkeypatch.setattr(history, "record", lambda op, *rest: (names.append(op.name), record(op, *rest))[1])
    assert p.log_prob(p.sample()).item() < 0
    assert names == ["draw", "log_prob"]


@slow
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


@slow
def test_a_gamma_draw_is_never_zero():
    assert lazygrad.distributions.Gamma(1e-3, 1e9).sample((100,)).min() > 0


@slow
def test_the_strides_of_samples_and_the_history_of_undefined_moments():
    def program(T, device):
        x, D = (T.arange(1, 13.0).view(4, 3) / 13).t().requires_grad_(), T.distributions
        half = T.tensor(0.5)
        made = D.Normal(x, x), D.LogNormal(x, x), D.StudentT(x), D.RelaxedBernoulli(half, x)
        made += (D.RelaxedOneHotCategorical(half, x),)
        cauchy = D.Cauchy(x, x)
        return [(d.sample().stride(), d.rsample().stride()) for d in made], cauchy.mean.grad_fn, cauchy.variance.grad_fn

    compare(program)
