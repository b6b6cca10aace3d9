"""Initial values have PyTorch's distributions."""

import numpy as np
import pytest
from oracle import compare

import lazygrad


def spread(x):
    return np.quantile(np.array(x.tolist()), [0.1, 0.3, 0.7, 0.9]) * 10


@pytest.mark.parametrize(
    "name, settings",
    [
        ("xavier_uniform_", {"gain": 2.0}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
        ("trunc_normal_", {"mean": 1.0, "std": 0.5, "a": 0.8, "b": 2.0}),
        ("trunc_normal_", {"std": 0.02}),
    ],
)
def test_distribution(name, settings):
    def program(T, device):
        T.manual_seed(0)
        return spread(getattr(T.nn.init, name)(T.nn.Parameter(T.empty(200, 50, 6)), **settings))

    compare(program, rtol=0.05)


def test_default_weights():
    def program(T, device):
        T.manual_seed(0)
        layers = (
            T.nn.Linear(300, 200),
            T.nn.ConvTranspose1d(200, 100, 3),
            T.nn.GRU(300, 70),
            T.nn.MultiheadAttention(150, 2),
        )
        return [spread(next(layer.parameters())) for layer in layers]

    compare(program, rtol=0.05)


def test_fixed_patterns():
    compare(lambda T, _: (T.nn.init.eye_(T.empty(2, 3)), T.nn.init.dirac_(T.empty(6, 2, 3, 2), 2)))


@pytest.mark.parametrize("shape, dtype", [((24, 24), "float32"), ((30, 2, 3), "float32"), ((6, 4), "complex64")])
def test_orthogonal(shape, dtype):
    lazygrad.manual_seed(0)
    empty = lazygrad.empty(shape, dtype=getattr(lazygrad, dtype), device="cpu")
    x = lazygrad.nn.init.orthogonal_(empty, gain=2).numpy().reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(x, compute_uv=False), 2, rtol=1e-5)
