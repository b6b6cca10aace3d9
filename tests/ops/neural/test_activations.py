"""Activation functions, beside PyTorch's."""

import math

import pytest
from layer_checks import check, check_refused, check_twice, functional
from oracle import compare, noise, raised, with_gradient

import lazygrad

IN_PLACE = ["relu", "relu6", "hardtanh", "leaky_relu", "elu", "celu", "selu", "silu", "mish", "hardswish"]
NAMES = [*IN_PLACE, "hardsigmoid", "gelu", "logsigmoid", "softplus", "softsign"]


def test_values_and_gradients_at_corners_and_far_out(device):
    def program(T, device):
        x = T.tensor([-300.0, -30, -3, -1, -0.25, 0, 0.5, 1, 3, 6, 30, 300], requires_grad=True)
        results = T.stack([getattr(functional(T), name)(x) for name in NAMES])
        return results, T.autograd.grad(results, x, noise(T, device, *results.shape))

    compare(program, device)


@pytest.mark.parametrize("name", ["elu", "celu", "silu", "mish", "hardswish", "gelu", "logsigmoid", "softplus", "glu"])
def test_second_gradients(name):
    check_twice(lambda T, F, x: getattr(F, name)(x * 3), (3, 4))


def test_nan_passes_through():
    compare(lambda T, _: T.stack([getattr(functional(T), name)(T.tensor([math.nan, 1.0])) for name in NAMES]))


def test_settings():
    def call(T, F, x, slopes):
        gentle = F.gelu(x, approximate="tanh") + F.softplus(x, 2.5, 1.0) + F.celu(x, 0.3) + F.elu(x, 2.0)
        return gentle + F.leaky_relu(x, -0.4) + F.hardtanh(x, -0.2, 0.7) + F.prelu(x, slopes)

    check(call, (2, 3, 4), (3,))


@pytest.mark.parametrize("name", IN_PLACE)
def test_in_place(name):
    def call(T, F, x):
        y = x * 2
        assert getattr(F, name)(y, inplace=True) is y
        return y

    check(call, (9,))


def test_relu_needs_its_result_and_not_its_input():
    def program(T, device):
        x = noise(T, device, 5, grad=True)
        inner = x * 1
        first, second = inner.relu(), inner.relu()
        inner.zero_()
        second.mul_(2)
        return T.autograd.grad(first.sum(), x), raised(lambda: second.sum().backward())

    compare(program)


@pytest.mark.parametrize(
    "call",
    [
        lambda T, F, x: F.gelu(x, approximate="fast"),
        lambda T, F, x: F.gelu(x.long()),
        lambda T, F, x: F.glu(x),
        lambda T, F, x: F.glu(x, 2),
        lambda T, F, x: F.prelu(x, T.ones(2)),
        lambda T, F, x: F.hardtanh(x, 1.0, 0.0),
        lambda T, F, x: F.hardtanh(x.to(T.int8), 0, 300),
        lambda T, F, x: F.celu(x, 0.0),
    ],
)
def test_bad_arguments(call):
    check_refused(call, (2, 3))


@pytest.mark.parametrize("name", ["elu", "celu", "selu", "hardswish", "hardsigmoid"])
def test_gradients_at_nan_and_infinity(device, name):
    """Too few elements for PyTorch's vector code, which at NaN disagrees with its scalar code and its GPUs."""

    def program(T, device):
        x = T.tensor([float("nan"), float("inf"), -float("inf")], device=device, requires_grad=True)
        y = getattr(T.nn.functional, name)(x)
        return y.detach(), *T.autograd.grad(y.sum(), x)

    compare(program, device)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_threshold_does_not_round_its_bound_to_half_precision(dtype):
    def program(T, device):
        x = T.tensor([0.1, 0.3, 0.7], dtype=getattr(T, dtype))
        return with_gradient(T, lambda x: T.nn.functional.threshold(x, 0.3, 9.0), x)

    compare(program)


def test_relu6_and_pairwise_distance_have_pytorchs_attributes():
    def program(T, device):
        clip, distance, x = T.nn.ReLU6(), T.nn.PairwiseDistance(3), T.tensor([-1.0, 2, 7])
        seen = [isinstance(clip, T.nn.Hardtanh), clip.max_val == 6, clip(x), distance.norm]
        clip.max_val, distance.norm = 1, 1
        return seen, clip(x), distance(x, -x)

    compare(program)


@pytest.mark.parametrize("name, options", [("silu", {}), ("gelu", {"approximate": "tanh"})])
def test_gated_activations_in_half_precision_have_the_derivatives_of_float64(device, name, options):
    """PyTorch's own second derivatives in bfloat16 round after every step."""
    sizes = [0.0, 2.0**-10, 0.5, 1.0, 3.0, 6.0, 10.0, 20.0, 88.0, 100.0, 2.0**14, 2.0**40]

    def program(T, device):
        dtype = T.bfloat16 if T is lazygrad else T.float64
        x = T.tensor(sizes + [-size for size in sizes], dtype=dtype, device=device, requires_grad=True)
        y = getattr(T.nn.functional, name)(x, **options)
        (slope,) = T.autograd.grad(y.sum(), x, create_graph=True)
        return [found.detach().float() for found in (y, slope, *T.autograd.grad(slope.sum(), x))]

    compare(program, device, rtol=2.0**-8, atol=1e-6)
