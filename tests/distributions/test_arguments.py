"""The arguments of distributions: their constraints, dtypes and shapes."""

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise, raised

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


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


@slow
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


@slow
def test_a_number_takes_the_dtype_of_the_count():
    compare(lambda T, device: T.distributions.NegativeBinomial(T.ones(2, dtype=T.float64), 0.3).mean)


@slow
def test_a_subclass_with_shapes_of_its_own():
    def program(T, device):
        class Own(T.distributions.Distribution):
            arg_constraints, batch_shape = {}, property(lambda self: "computed")

        own = Own(event_shape=(2,))
        return own.batch_shape, own._event_shape

    compare(program)


def test_supports_and_what_lists_them():
    def program(T, device):
        D, p = T.distributions, T.full((2, 3), 0.25)
        listed = [D.Bernoulli(p), D.Categorical(p), D.OneHotCategorical(p), D.Binomial(2, p)]
        listed.append(D.Independent(listed[0], 0))
        others = [D.Chi2(p), D.LowRankMultivariateNormal(p[0], p.T, p[0]), D.Independent(listed[0], 1)]
        return [
            [(d.enumerate_support(), d.enumerate_support(False)) for d in listed],
            [(d.has_enumerate_support, list(d.arg_constraints)) for d in [*listed[:3], *others]],
            [raised(d.enumerate_support) for d in others],
            raised(lambda: D.Chi2(-p).entropy().tolist()),
            D.LogNormal(p, p).support.lower_bound,
        ]

    compare(program)


def test_an_argument_is_kept_as_given_and_others_are_derived_on_first_use():
    def program(T, device):
        D, p, matrix = T.distributions, T.tensor([0.25, 0.5]), (T.eye(2) + 0.25).requires_grad_()
        beta, trials, failures = D.Beta(p, p), D.Binomial(3, p), D.NegativeBinomial(3, logits=p)
        p.mul_(0.5)
        matrices = [
            D.MultivariateNormal(p, matrix).expand([3]).covariance_matrix,
            D.MultivariateNormal(p, precision_matrix=matrix).precision_matrix,
            D.Wishart(T.tensor(3.0), matrix).mean,
        ]
        gradients = [T.autograd.grad(x[..., 0, 1].sum(), matrix) for x in matrices]
        return beta.concentration1, trials.logits, failures.probs, gradients

    compare(program)


@pytest.mark.parametrize("name", ["Weibull", "Kumaraswamy", "Gumbel"])
def test_a_write_to_an_argument_leaves_the_transforms_as_they_were(name):
    def program(T, device):
        a, b, x = T.tensor([1.5, 2.0]), T.tensor([3.0, 0.7]), T.tensor([0.3, 0.6])
        d = getattr(T.distributions, name)(a, b)
        a.add_(1), b.mul_(2)
        is_transformed = isinstance(d, T.distributions.TransformedDistribution)
        return d.log_prob(x), d.cdf(x), d.icdf(x), d.mean, d.variance, d.entropy(), is_transformed, d.transforms[0](x)

    compare(program)


def test_wishart_lists_its_constraints():
    def program(T, device):
        listed = T.distributions.Wishart(T.tensor(3.0), T.eye(2)).arg_constraints
        return list(listed), listed["df"].check(T.tensor([1.0, 1.5]))

    compare(program)


@pytest.mark.parametrize("cache_size", [0, 1])
def test_the_cache_of_a_transform_reaches_its_parts(cache_size):
    def program(T, device):
        D, x = T.distributions, T.tensor([[30.0], [-30.0]])
        tanh = D.TanhTransform()
        composed = D.ComposeTransform([tanh, D.AffineTransform(1, 2)], cache_size)
        inner = D.IndependentTransform(D.TanhTransform(1), 1, cache_size).base_transform
        stacked = D.StackTransform([D.ComposeTransform([tanh])] * 2, 0, cache_size).transforms[0].parts[0]
        return [part.inv(part(x)) is x for part in (composed.parts[0], inner, stacked, tanh, tanh.with_cache())]

    compare(program)
