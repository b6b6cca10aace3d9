"""Running sums, on shapes that reach each schedule and each tail."""

import numpy as np
import pytest
from oracle import compare, noise

import lazygrad

SHAPES = [((17,), 0), ((5, 1031), 1), ((3, 2, 4100), 2), ((67, 2203), 0), ((4, 19, 7), 1), ((2, 20011), 1)]


def whole_numbers(T, device, *shape, dtype="float32"):
    """Their sums are exact in any order."""
    return T.tensor(np.random.default_rng(0).integers(-9, 10, shape), device=device).to(getattr(T, dtype))


@pytest.mark.parametrize("shape, dim", SHAPES, ids=str)
def test_sums_with_work_on_both_sides(device, gpu_schedules, shape, dim):
    def program(T, device):
        x = whole_numbers(T, device, *shape)
        return (x * 2 + 1).cumsum(dim) - x

    compare(program, device, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64", "bfloat16", "float64"])
def test_dtypes(device, dtype):
    def program(T, device):
        x = whole_numbers(T, device, 37, 41, dtype=dtype)
        return x.cumsum(0), x.cumsum(1, dtype=None if dtype == "bool" else x.dtype)

    compare(program, device, rtol=0, atol=0)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("fill", [0, 3])
def test_operands_that_read_no_memory(cpu, dim, fill):
    def program(T, device):
        column = whole_numbers(T, device, 35, 1)
        return T.full((35, 50), fill).cumsum(dim), column.expand(35, 50).cumsum(dim), T.arange(33).cumsum(0)

    compare(program, cpu)


def test_infinities_and_nan_reach_only_later_elements(device, gpu_schedules):
    x = np.ones((4, 2500), np.float32)
    x[0, 5], x[1, 1030], x[2, 7], x[2, 2100], x[3, 2499] = np.inf, -np.inf, np.inf, -np.inf, np.nan
    compare(lambda T, _: (T.tensor(x).cumsum(1), T.tensor(x.T.copy()).cumsum(0)), device)


@pytest.mark.parametrize("shape, dim", [((16, 100_000), 1), ((100_000, 16), 0), ((1_000_000,), 0)], ids=str)
def test_a_long_row_keeps_its_digits(cpu, shape, dim):
    tenths = np.full(shape, 0.1, np.float32)
    found = lazygrad.tensor(tenths, device=cpu).cumsum(dim).numpy()
    np.testing.assert_allclose(found, tenths.cumsum(dim, np.float64), rtol=5e-7)


@pytest.mark.parametrize("backend", ["llvm", "opencl", "cuda"])
@pytest.mark.parametrize("dim", [0, 1])
def test_it_is_one_kernel(backend, dim):
    x = noise(lazygrad, "cpu", 300, 1000).realize()
    (kernel,) = lazygrad.kernels(x.exp().cumsum(dim).log() + x, backend=backend)
    assert kernel.name.startswith("scan")


@pytest.mark.parametrize("lengths", [(20, 31, 1, 1500, 64), (9000, 20011, 17, 12288)], ids=str)
def test_one_plan_serves_all_lengths(device, gpu_schedules, lengths):
    for turn, length in enumerate(lengths):
        x = whole_numbers(lazygrad, device, 3, length).realize()
        before = lazygrad.stats().plans_built
        np.testing.assert_array_equal(x.cumsum(1).tolist(), np.cumsum(x.tolist(), 1))
        assert turn < 2 or lazygrad.stats().plans_built == before


def test_an_empty_batch_of_rows_that_vary():
    compare(lambda T, _: [T.ones(0, length).cumsum(1).sum(0).tolist() for length in (20, 300, 41)])


def test_transforms():
    def program(T, device):
        x, t = noise(T, device, 3, 40), noise(T, device, 3, 40, seed=1)
        gradient = T.func.grad(lambda x: x.cumsum(-1).sin().sum())
        return T.vmap(gradient)(x), T.func.jvp(gradient, (x,), (t,)), T.vmap(lambda x: x.cumsum(0), 0, 1)(x)

    compare(program, atol=1e-4)


def test_the_host_checks_an_index_that_it_can_sum():
    with pytest.raises(IndexError):
        lazygrad.ones(10, device="cpu")[lazygrad.tensor([1] * 20, device="cpu").cumsum(0)]
