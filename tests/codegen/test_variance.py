"""Variances whose sums a GPU splits into parts, against float64."""

import numpy as np
import pytest
import torch
from oracle import compare, noise

import lazygrad
from lazygrad.cache import BoundedCache
from lazygrad.codegen import generate
from lazygrad.codegen.gpu import reduce
from lazygrad.engine import recorder
from lazygrad.engine.flush.executor import Executor

LAYOUTS = {
    "planes": ((37, 8, 1003), (0, 2)),
    "planes of whole vectors": ((40, 8, 1024), (0, 2)),
    "channels last": ((20011, 64), (0,)),
    "a few channels last": ((40001, 9), (0,)),
}


def awkward_channels(shape):
    x = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    x[:, 1] += 1000
    x[:, 2] = 3.25
    x[0, 3], x[5, 4], x[7, 5] = 1e6, np.inf, np.nan
    x[: len(x) // 3, 6] += 50
    return x


@pytest.mark.parametrize("name", LAYOUTS)
def test_offsets_outliers_constants_and_infinities(device, gpu_schedules, name):
    shape, over = LAYOUTS[name]
    x = awkward_channels(shape)
    got = lazygrad.realize(*lazygrad.var_mean(lazygrad.tensor(x, device=device), over))
    variance, mean = (y.cpu().numpy() for y in got)
    np.testing.assert_allclose(variance, torch.tensor(x).double().var(over), rtol=1e-5, atol=1e-12)
    np.testing.assert_allclose(mean, torch.tensor(x).double().mean(over), rtol=1e-6, atol=1e-6)


def test_lengths_that_change_and_leave_parts_empty(device, gpu_schedules):
    for length in 30000, 30011, 29000, 3:
        x = np.random.default_rng(0).standard_normal((length, 6)).astype(np.float32) + 30
        got = lazygrad.tensor(x, device=device).var(0)
        np.testing.assert_allclose(got.tolist(), x.astype(np.float64).var(0, ddof=1), rtol=2e-5)


def test_an_infinity_is_infinitely_far_from_another_centre(device, gpu_schedules):
    x, y = (lazygrad.tensor(np.ones((20000, 3), np.float32), device=device) for _ in range(2))
    x[7, 1] = np.inf
    distance = x - y.mean(0)
    assert (distance * distance).sum(0).tolist() == [0, np.inf, 0]


def test_each_row_may_take_the_mean_of_another_column(device, gpu_schedules):
    def squares(T, device):
        x = noise(T, device, 20000, 3) + T.arange(3, device=device)
        x = x.realize() if T is lazygrad else x
        distance = x - x.mean(0)[(T.arange(20000, device=device)[:, None] + T.arange(3, device=device)).fmod(3)]
        return (distance * distance).sum(0)

    compare(squares, device)


@pytest.mark.parametrize("shape, order", [((256, 64, 56, 56), (0, 1, 2, 3)), ((128, 56, 56, 64), (0, 3, 1, 2))])
def test_batch_norm_reads_its_input_once_for_its_statistics(shape, order):
    (x,) = lazygrad.realize(lazygrad.empty(*shape))
    y = lazygrad.nn.functional.batch_norm(x.permute(order), None, None, training=True)
    assert len(lazygrad.kernels(y, backend="cuda")) == 3


@pytest.mark.parametrize("name", ["planes", "channels last"])
def test_parts_that_go_last_first(device, gpu_schedules, name, monkeypatch):
    monkeypatch.setattr(reduce, "MIN_REVERSED", 1)
    monkeypatch.setattr(generate, "_written", BoundedCache(generate.MAX_REMEMBERED))
    monkeypatch.setattr(recorder, "executor", Executor(on_disk=None))
    test_offsets_outliers_constants_and_infinities(device, gpu_schedules, name)
    test_lengths_that_change_and_leave_parts_empty(device, gpu_schedules)
