"""The normalising layers, beside PyTorch's."""

import pytest
from layer_checks import check, check_refused, check_twice, functional
from oracle import compare, noise


def _with_statistics(name, **settings):
    def call(T, F, x, weight, bias):
        mean, variance = T.full((3,), 0.5, dtype=weight.dtype), T.full((3,), 2.0, dtype=weight.dtype)
        y = getattr(F, name)(x, mean, variance, weight, bias, momentum=0.3, **settings)
        return y, mean, variance, mean.requires_grad

    return call


def test_layer_norm(device):
    check(lambda T, F, x, w, b: F.layer_norm(x, (7,), w, b), (2, 3, 7), (7,), (7,), device=device, atol=1e-4)


def test_batch_norm(device):
    check(_with_statistics("batch_norm", training=True), (4, 3, 2, 5), (3,), (3,), device=device, atol=1e-4)


@pytest.mark.parametrize(
    "call",
    [
        lambda T, F, x, w, b: F.layer_norm(x, [3], w, b),
        lambda T, F, x, w, b: F.layer_norm(x, (3, 3)) * w + b,
        lambda T, F, x, w, b: F.rms_norm(x, (3,), w) + b,
        lambda T, F, x, w, b: F.group_norm(x, 3, w, b),
        lambda T, F, x, w, b: F.batch_norm(x, None, None, training=True) * w + b,
        lambda T, F, x, w, b: F.normalize(x + b, p=3, dim=(0, 2)) * w,
        lambda T, F, x, w, b: F.cosine_similarity(x, w + b, dim=2),
        _with_statistics("batch_norm", training=True),
        _with_statistics("batch_norm", training=False),
        _with_statistics("instance_norm"),
    ],
)
def test_second_gradients(call):
    check_twice(call, (4, 3, 3), (3,), (3,))


def test_a_large_mean_does_not_swamp_the_variance():
    compare(lambda T, _: functional(T).layer_norm(T.tensor([-1.0, 0.5, 1.0, -0.5]) + 8192, (4,)))


def test_half_precision_with_float32_parameters():
    call = _with_statistics("batch_norm", training=True)
    check(lambda T, F, x, w, b: call(T, F, x.bfloat16(), w, b), (8, 3), (3,), (3,), order=0)


def test_zero_vectors_have_no_direction():
    check(lambda T, F, x: F.normalize(x * T.tensor([[0.0], [1.0]])), (2, 3))


def test_updating_the_running_statistics_does_not_spoil_an_earlier_gradient():
    def program(T, device):
        F, x, mean, variance = functional(T), noise(T, device, 4, 3, grad=True), T.zeros(3), T.ones(3)
        first = F.batch_norm(x, mean, variance, training=True)
        second = F.batch_norm(x * x, mean, variance, training=True)
        return T.autograd.grad((first * second).sum(), x), mean, variance

    compare(program)


def test_an_empty_batch_leaves_the_running_statistics():
    check(_with_statistics("batch_norm", training=True), (0, 3, 2), (3,), (3,), order=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda T, F, x: F.layer_norm(x, (3,)),
        lambda T, F, x: F.layer_norm(x, (4,), T.ones(3)),
        lambda T, F, x: F.layer_norm(x, (4,), T.ones(4).double()),
        lambda T, F, x: F.group_norm(x, 3),
        lambda T, F, x: F.batch_norm(x, None, None),
        lambda T, F, x: F.batch_norm(x[:1], None, None, training=True),
        lambda T, F, x: F.batch_norm(x, T.zeros(3), T.ones(3)),
        lambda T, F, x: F.batch_norm(x, T.zeros(4), None, training=True),
        lambda T, F, x: F.instance_norm(x[:, :, None]),
    ],
)
def test_bad_arguments(call):
    check_refused(call, (2, 4))
