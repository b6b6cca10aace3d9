"""Pooling, beside PyTorch's."""

import math

import pytest
from layer_checks import check, check_refused, check_twice, functional
from oracle import compare, noise

import lazygrad


def test_max_pool(device):
    check(lambda T, F, x: F.max_pool2d(x, 2), (2, 3, 7, 6), device=device)


def test_max_pool_with_overlap_padding_and_dilation(device):
    check(lambda T, F, x: F.max_pool2d(x, 3, 2, 1, (1, 2), True, True), (2, 3, 8, 9), device=device)


def test_avg_pool(device):
    check(lambda T, F, x: F.avg_pool2d(x, 3, 2, 1, True, False), (2, 3, 8, 7), device=device)


@pytest.mark.parametrize("fill", [2.0, -math.inf])
def test_the_first_of_equal_elements_wins_and_never_the_padding(fill):
    def program(T, device):
        x = T.full((1, 5, 6), fill, requires_grad=True)
        y, indices = functional(T).max_pool2d(x, 3, 2, 1, return_indices=True)
        return y, indices, T.autograd.grad(y, x, noise(T, device, *y.shape))

    compare(program)


@pytest.mark.parametrize(
    "shape, options",
    [
        ((2, 3, 11, 19), (5, 1, 2)),
        ((3, 14, 13), ((4, 3), (2, 3), (2, 1), (2, 1), True)),
        ((1, 2, 9, 30), ((2, 13), (1, 4), (0, 6))),
        ((1, 2, 5, 6, 7), (3, (1, 2, 2), 1)),
    ],
)
def test_large_windows_that_overlap_pick_among_ties_and_nans_as_in_pytorch(shape, options):
    def program(T, device):
        x, pool = noise(T, device, *shape).round(), getattr(functional(T), f"max_pool{max(len(shape) - 2, 2)}d")
        x = x.masked_fill(x > 1, math.nan).masked_fill(x < 1, -math.inf).requires_grad_()
        y, indices = pool(x, *options, return_indices=True)
        return y, indices, T.autograd.grad(y, x, noise(T, device, *y.shape, seed=1))

    compare(program)


def test_nan_wins():
    def program(T, device):
        x, F = T.tensor([[1.0, math.nan, 5.0, 2.0, 7.0, 3.0]]), functional(T)
        return F.max_pool1d(x, 3, return_indices=True), F.adaptive_max_pool1d(x, 2, return_indices=True)

    compare(program)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_last_of_several_nans_gets_the_index_and_the_gradient(device, rank):
    def program(T, device):
        F, x = functional(T), noise(T, device, 2, 3, *[7] * rank)
        x = x.masked_fill(x > 0.3, math.nan).requires_grad_()
        fixed = getattr(F, f"max_pool{rank}d")(x, 3, 2, 1, return_indices=True)
        adaptive = getattr(F, f"adaptive_max_pool{rank}d")(x, 3, return_indices=True)
        return [(y, places, T.autograd.grad(y.sum(), x)) for y, places in (fixed, adaptive)]

    compare(program, device)


def test_a_window_with_more_taps_than_a_byte_counts():
    check(lambda T, F, x: F.max_pool1d(x + T.arange(600.0), 300, return_indices=True), (1, 600))


def test_the_result_of_max_pool_may_be_changed_in_place():
    x = lazygrad.arange(4.0).reshape(1, 4).requires_grad_()
    functional(lazygrad).max_pool1d(x, 2).mul_(3).sum().backward()
    assert x.grad.tolist() == [[0, 3, 0, 3]]


@pytest.mark.parametrize(
    "call",
    [
        lambda T, F, x: F.max_pool3d(x, 2, 1),
        lambda T, F, x: F.max_pool2d(x, 4, 1, 2),
        lambda T, F, x: F.avg_pool2d(x, (4, 5), (1, 2), 2, True, False),
        lambda T, F, x: F.avg_pool3d(x, (2, 3, 2), 2, 1, ceil_mode=True),
        lambda T, F, x: F.avg_pool2d(x, [2], divisor_override=3),
        lambda T, F, x: F.adaptive_avg_pool2d(x, 1),
        lambda T, F, x: F.adaptive_avg_pool2d(x, (3, 9)),
        lambda T, F, x: F.adaptive_max_pool2d(x, (None, 4), return_indices=True),
    ],
)
def test_second_gradients(call):
    check_twice(call, (2, 3, 5, 6))


@pytest.mark.parametrize(
    "call",
    [
        lambda T, F, x: F.max_pool2d(x, 5),
        lambda T, F, x: F.max_pool2d(x, 2, padding=2),
        lambda T, F, x: F.max_pool2d(x, (2, 2, 2)),
        lambda T, F, x: F.max_pool2d(x[0], 2),
        lambda T, F, x: F.avg_pool2d(x, 2, divisor_override=0),
        lambda T, F, x: F.adaptive_avg_pool2d(x, (-1, 2)),
    ],
)
def test_bad_arguments(call):
    check_refused(call, (2, 4, 4))
