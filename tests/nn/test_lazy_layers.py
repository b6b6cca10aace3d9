"""Layers that learn their input's size from their first call."""

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise
from weights import filled

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


@slow
def test_lazy_layers():
    def program(T, device):
        def build(nn):
            convolutions = nn.LazyConv1d(4, 2, groups=2), nn.LazyConvTranspose1d(3, 2)
            return nn.Sequential(*convolutions, nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(2))

        model, loaded, x = build(T.nn), build(T.nn), noise(T, device, 3, 2, 5)
        held = list(model.parameters())
        model(x)
        is_initialized = bool(model[4].weight.any()) and model[2].running_var.min().item() > 0.5
        loaded.load_state_dict(filled(T, model).state_dict())
        same = [a is b for a, b in zip(held, model.parameters(), strict=True)]
        return loaded(x), is_initialized, same, [type(layer).__name__ for layer in loaded]

    compare(program)


def test_a_lazy_batch_norm_gets_its_class_at_its_first_call():
    def program(T, device):
        layer = T.nn.LazyBatchNorm2d()
        before = isinstance(layer, T.nn.BatchNorm2d), isinstance(layer, T.nn.modules.batchnorm._BatchNorm)
        return before, layer(noise(T, device, 2, 3, 2, 2)), type(layer) is T.nn.BatchNorm2d

    compare(program)
