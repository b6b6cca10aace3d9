"""Transforms, and the distributions that are made with them."""

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


@slow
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


@slow
@pytest.mark.parametrize("name", ["Gumbel", "RelaxedBernoulli", "RelaxedOneHotCategorical"])
def test_those_that_are_transformed_distributions(device, name):
    def program(T, device):
        x, D = T.tensor([0.2, 0.3, 0.5]), T.distributions
        made = getattr(D, name)(x if name == "Gumbel" else T.tensor(0.7), x)
        rebuilt = D.TransformedDistribution(made.base_dist, made.transforms)
        wider = made.expand((2, *made.batch_shape))
        return isinstance(made, D.TransformedDistribution), rebuilt.log_prob(x), wider.log_prob(x), wider.sample().shape

    compare(program, device)
