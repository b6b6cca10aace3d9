"""Distributions and transforms have PyTorch's formulas, and draw what their moments say."""

import pytest
from oracle import compare, noise

import lazygrad

pytestmark = pytest.mark.filterwarnings("ignore")


def spread(T):
    return T.tensor([[2.0, 0.5], [0.5, 1.0]])


MAKERS = {
    "Binomial": lambda T, D: D.Binomial(70, T.tensor([0.2, 0.7])),
    "Chi2": lambda T, D: D.Chi2(T.tensor([1.5, 4.0])),
    "ContinuousBernoulli": lambda T, D: D.ContinuousBernoulli(T.tensor([0.1, 0.5, 0.8])),
    "GeneralizedPareto": lambda T, D: D.GeneralizedPareto(1.0, 2.0, T.tensor([-0.5, 0.0, 0.05])),
    "VonMises": lambda T, D: D.VonMises(3.0, T.tensor([0.01, 2.0, 50.0])),
    "FisherSnedecor": lambda T, D: D.FisherSnedecor(T.tensor([3.0, 8.0]), 30.0),
    "Geometric": lambda T, D: D.Geometric(logits=T.tensor([-1.0, 1.0])),
    "HalfCauchy": lambda T, D: D.HalfCauchy(T.tensor([0.5, 2.0])),
    "HalfNormal": lambda T, D: D.HalfNormal(T.tensor([0.5, 2.0])),
    "InverseGamma": lambda T, D: D.InverseGamma(T.tensor([9.0, 12.0]), 2.0),
    "Kumaraswamy": lambda T, D: D.Kumaraswamy(T.tensor([1.5, 3.0]), 2.0),
    "LKJCholesky": lambda T, D: D.LKJCholesky(3, T.tensor([1.0, 2.5])),
    "LogisticNormal": lambda T, D: D.LogisticNormal(T.tensor([0.0, 1.0]), 0.5),
    "LowRank": lambda T, D: D.LowRankMultivariateNormal(T.ones(3), noise(T, None, 3, 2), T.tensor([1.0, 2.0, 0.5])),
    "Multinomial": lambda T, D: D.Multinomial(5, T.tensor([1.0, 2.0, 4.0])),
    "Pareto": lambda T, D: D.Pareto(T.tensor([0.5, 2.0]), 9.0),
    "Weibull": lambda T, D: D.Weibull(T.tensor([0.5, 2.0]), 1.5),
    "Wishart": lambda T, D: D.Wishart(T.tensor(5.0), spread(T)),
}


@pytest.mark.parametrize("name", MAKERS)
def test_formulas_and_draws(name):
    lazygrad.manual_seed(0)
    with lazygrad.device("cpu"):
        ours = MAKERS[name](lazygrad, lazygrad.distributions)
        draws = ours.sample([4000])
    values = draws[:3].tolist()

    def program(T, device):
        d, x, results = MAKERS[name](T, T.distributions), T.tensor(values), [0]
        for get in (lambda: d.mean, lambda: d.variance, d.entropy, lambda: d.log_prob(x)):
            try:
                results.append(get())
            except NotImplementedError:
                results.append(None)
        return results, tuple(d.batch_shape), tuple(d.event_shape)

    compare(program)
    if name == "LKJCholesky":  # each correlation has the variance 1 / (2 concentration + dim - 1)
        assert (draws @ draws.mT)[..., 2, 1].var(0).tolist() == pytest.approx([1 / 4, 1 / 7], rel=0.08)
    elif name == "VonMises":
        assert (1 - (draws - 3).cos().mean(0)).tolist() == pytest.approx(ours.variance.tolist(), rel=0.08)
    elif name not in ("HalfCauchy", "LogisticNormal"):
        assert ((draws.mean(0) - ours.mean).abs() < 0.07 * ours.stddev).all()
        assert ((draws.var(0) / ours.variance - 1).abs() < 0.25).all()


def test_transforms_and_registries():
    def program(T, device):
        D, x, results = T.distributions, noise(T, device, 2, 3), []
        c, parts = D.constraints, [D.ExpTransform(), D.SigmoidTransform()]
        sets = c.simplex, c.corr_cholesky, c.less_than(2.0), c.independent(c.interval(-1.0, 3.0), 1)
        others = D.CatTransform(parts, -1, [1, 2]), D.StackTransform(parts), D.ReshapeTransform((3,), (3, 1))
        for f in (*map(D.biject_to, sets), *others, D.CumulativeDistributionTransform(D.Normal(0.0, 2.0))):
            y = f(x)
            results += y, f.inv(y), f.log_abs_det_jacobian(x, y), f.codomain.event_dim
        definite = D.transform_to(c.positive_definite)
        return results, definite(x[:, :2]), definite.inv(spread(T)), D.transform_to(c.simplex)(x)

    compare(program)
