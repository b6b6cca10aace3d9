"""Parametrizations have PyTorch's state, results and gradients."""

import copy

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise, raised
from weights import filled

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


def trained(T, module, *inputs):
    y = module(*inputs)
    y.square().sum().backward()
    return y, {name: p.grad for name, p in module.named_parameters()}, module.state_dict()


@pytest.mark.parametrize("name", ["weight_norm", pytest.param("spectral_norm", marks=slow)])
def test_normalized_weights(name):
    def program(T, device):
        layer = filled(T, getattr(T.nn.utils.parametrizations, name)(T.nn.Linear(3, 2)))
        results, twin = copy.deepcopy(trained(T, layer, noise(T, device, 4, 3))[1:]), copy.deepcopy(layer.eval())
        copied = twin.weight
        T.nn.utils.parametrize.remove_parametrizations(layer, "weight")
        return results, type(layer).__name__, type(twin).__name__, layer.state_dict(), copied

    compare(program)


def test_parametrizations():
    def program(T, device):
        class Double(T.nn.Module):
            def forward(self, x):
                return 2 * x

            def right_inverse(self, x):
                return x / 2

        layer, P = filled(T, T.nn.Linear(2, 2)), T.nn.utils.parametrize
        own = layer.weight
        P.register_parametrization(P.register_parametrization(layer, "weight", Double()), "weight", Double())
        layer.weight = T.ones(2, 2)
        with P.cached():
            once = layer.weight is layer.weight
        refused = raised(lambda: P.register_parametrization(layer, "bias", T.nn.Unflatten(0, (1, 2))))
        P.remove_parametrizations(layer, "weight", leave_parametrized=False)
        return once, refused, layer.weight is own, own, P.is_parametrized(layer)

    compare(program)
