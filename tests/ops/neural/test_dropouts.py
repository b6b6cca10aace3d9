"""Dropout. Its draws are not PyTorch's, so these tests look at their structure."""

import numpy as np
import pytest
from layer_checks import check_refused, functional

import lazygrad

F = functional(lazygrad)


def test_the_gradient_draws_the_same_mask(device):
    x = lazygrad.ones(4000, device=device, requires_grad=True)
    y = F.dropout(x, 0.75)
    values = y.tolist()
    y.sum().backward()
    assert set(values) == {0, 4}
    assert 850 < values.count(4) < 1150
    assert x.grad.tolist() == values


def test_masks_differ_between_calls_and_follow_the_seed():
    x = lazygrad.ones(200, device="cpu")
    lazygrad.manual_seed(3)
    first, second = F.dropout(x).tolist(), F.dropout(x).tolist()
    lazygrad.manual_seed(3)
    assert F.dropout(x.clone(), inplace=True).tolist() == first != second


def test_all_or_nothing():
    x = lazygrad.ones(5, device="cpu")
    assert F.dropout(x, 0.0) is x and F.dropout(x, training=False) is x
    assert F.dropout(x, 1.0).tolist() == [0] * 5


@pytest.mark.parametrize(
    "name, channels, space",
    [("dropout1d", (64,), (3,)), ("dropout2d", (1, 64), (2, 3)), ("dropout3d", (64,), (2, 2, 2))],
)
def test_whole_channels_are_dropped(name, channels, space):
    rows = getattr(F, name)(lazygrad.ones(channels + space, device="cpu")).reshape(64, -1).tolist()
    assert {frozenset(row) for row in rows} == {frozenset([0]), frozenset([2])}


@pytest.mark.parametrize("call", [lambda T, F, x: F.dropout(x, 1.5), lambda T, F, x: F.dropout1d(x)])
def test_bad_arguments(call):
    check_refused(call, (4,))


@pytest.mark.parametrize("p", [0.1, 0.5, 0.999])
def test_a_mask_has_no_pattern(p):
    """Each figure is a standard normal one if the draws are independent."""
    lazygrad.manual_seed(0)
    masks = [lazygrad.nn.functional.dropout(lazygrad.ones(1 << 20, device="cpu"), p).numpy() != 0 for _ in range(2)]
    first, second = ((mask - (1 - p)) / np.sqrt(p * (1 - p)) for mask in masks)
    lags = [1, 2, 3, 768, 1025, *(1 << n for n in range(2, 19))]
    figures = [first.sum(), first @ second, *(first[lag:] @ first[:-lag] for lag in lags)]
    assert np.abs(figures).max() / 1024 < 5
