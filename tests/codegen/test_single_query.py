"""On a GPU, attention for a single query is one kernel, which also writes the newest row of its cache."""

import math

import pytest
import torch as pytorch
from codegen.templates import cached_step
from oracle import noise

import lazygrad as torch

CASES = {  # the shape for `cached_step`, and positions
    "grouped heads": ((1, 6, 2, 300, 20), (0, 63, 270, 299)),
    "a batch of few keys": ((2, 3, 3, 7, 64), (0, 6)),
    "a long cache": ((1, 8, 1, 2500, 16), (5, 1024, 2499)),
}


def names(*results):
    return [x.name for x in torch.kernels(*results, backend="cuda")]


def assert_close(found, expected):
    for x, y in zip(found, expected, strict=True):
        pytorch.testing.assert_close(pytorch.tensor(x.tolist()), y, rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("case", CASES)
def test_a_step_with_a_cache(device, gpu_schedules, case):
    shape, positions = CASES[case]
    for position in positions:
        found = torch.realize(*cached_step(torch, device, shape, position))
        assert_close(found, cached_step(pytorch, "cpu", shape, position))


@pytest.mark.parametrize("case", CASES)
def test_a_step_with_a_cache_is_one_kernel(case):
    assert len(names(*cached_step(torch, "cpu", CASES[case][0], 3, torch.bfloat16))) == 1


def test_a_cache_whose_size_changes(device, gpu_schedules):
    for keys in 40, 56, 1100, 1:
        arguments = (3, 16, 2, keys, 8), keys * 3 // 4
        assert_close(torch.realize(*cached_step(torch, device, *arguments)), cached_step(pytorch, "cpu", *arguments))


@pytest.mark.parametrize("where", ["two rows", "a column", "one head", "a later row"])
def test_other_writes_into_the_cache_are_seen(device, gpu_schedules, where):
    places = {"two rows": (..., slice(3, 5), slice(None)), "a column": (..., 2), "one head": (0, 1, 4)}
    place = places.get(where, (..., 10, slice(None)))

    def step(T, device):
        q, k = noise(T, device, 1, 2, 1, 8), noise(T, device, 1, 2, 12, 8, seed=1)
        new = noise(T, device, *k[place].shape, seed=2)
        q, k, new = T.realize(q, k, new) if T is torch else (q, k, new)
        k[place] = new * 2
        return T.nn.functional.scaled_dot_product_attention(q, k[:, :, :9], k[:, :, :9]), k

    assert_close(torch.realize(*step(torch, device)), step(pytorch, "cpu"))


def test_two_rows_of_one_cache_are_written_before_they_are_read(device, gpu_schedules):
    def step(T, device):
        shapes = (2, 1, 8), (2, 8), (2, 8), (2, 12, 8)
        tensors = [noise(T, device, *x, seed=n) for n, x in enumerate(shapes)]
        q, first, second, cache = T.realize(*tensors) if T is torch else tensors
        cache[:, 5], cache[:, 6] = first, second
        return T.nn.functional.scaled_dot_product_attention(q, cache, cache), cache

    assert_close(torch.realize(*step(torch, device)), step(pytorch, "cpu"))
    assert len(names(*step(torch, "cpu"))) == 2  # in one kernel, the write of the first would race with its load


VIEWS = {  # the keys and the values, of a cache with 20 rows of 8
    "windows": lambda x: (x[:, 2:15], x.flip(1)[:, 1:14]),
    "every other row": lambda x: (x[:, ::2], x[:, 1::2]),
    "rows that overlap": lambda x: (x.flatten(1).unfold(1, 8, 4),) * 2,
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_new_row_is_seen_through_any_view_of_the_cache(device, gpu_schedules, view):
    def step(T, device):
        tensors = [noise(T, device, 2, rows, 8, seed=n) for n, rows in enumerate((1, 1, 20))]
        tensors.append(T.tensor([7], device=device))
        q, new, cache, slot = T.realize(*tensors) if T is torch else tensors
        cache.index_copy_(1, slot, new * 2)
        return T.nn.functional.scaled_dot_product_attention(q, *VIEWS[view](cache)), cache

    assert_close(torch.realize(*step(torch, device)), step(pytorch, "cpu"))


def test_a_bound_beyond_32_bits_hides_no_key(device, gpu_schedules):
    def result(T, device):
        q, k, bound = noise(T, device, 8, 1, 64), noise(T, device, 8, 300, 64, seed=1), T.tensor([2**32], device=device)
        q, k, bound = T.realize(q, k, bound) if T is torch else (q, k, bound)
        return [T.nn.functional.scaled_dot_product_attention(q, k, k, T.arange(300, device=device)[None] <= bound)]

    assert_close(result(torch, device), result(pytorch, "cpu"))


def test_a_bias_a_blind_head_and_gradients(device, gpu_schedules):
    def results(T, device):
        shapes = (3, 1, 12), (3, 70, 12), (3, 70, 5)
        operands = [noise(T, device, *x, seed=n).requires_grad_() for n, x in enumerate(shapes)]
        bias = noise(T, device, 3, 1, 70, seed=3) + T.tensor([0, -math.inf, 0], device=device)[:, None, None]
        output = T.nn.functional.scaled_dot_product_attention(*operands, bias)
        return output.detach(), *T.autograd.grad(output.square().sum(), operands)

    assert_close(torch.realize(*results(torch, device)), results(pytorch, "cpu"))
