"""The generated arithmetic: its special values, and its bits on CPUs with fewer instructions."""

import numpy as np
import pytest
from oracle import compare, noise

import lazygrad
from lazygrad.graph import dtypes


def floats_of_every_size():
    bits = np.arange(0, 1 << 32, 20011, dtype=np.uint64).astype(np.uint32).view(np.float32)
    return np.concatenate([bits, np.float32([0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45])])


def check_half_precision(device, name):
    dtype, x = getattr(dtypes, name), floats_of_every_size()
    every = np.arange(1 << 16).astype(np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        ties = (every[:-1].astype(np.float64) + every[1:].astype(np.float64)) / 2
        x = np.concatenate([x, every.astype(np.float32), ties.astype(np.float32)])
        expected = x.astype(dtype.numpy).astype(np.float32)
    found = lazygrad.tensor(x, device=device).to(dtype).realize().float().cpu().numpy()
    np.testing.assert_array_equal(found, expected)
    assert np.array_equal(np.signbit(found[x == x]), np.signbit(x[x == x]))


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_precision_rounds_to_even(device, name):
    check_half_precision(device, name)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_half_precision_without_instructions_for_it(name, cpu):
    check_half_precision(cpu, name)


@pytest.mark.parametrize("name", ["uint8", "int8", "int16", "int32", "int64"])
def test_integers_wrap_and_divide_at_their_limits(device, name):
    def program(T, device):
        limits = T.iinfo(getattr(T, name))
        x = T.tensor([limits.max, limits.min, limits.max - 3, 7, 0], dtype=getattr(T, name), device=device)
        results = x + 1 > x, x * x, -x, x.abs(), x // 3, x % 5, ~x, x << 2, x >> 1, x.float()
        return T.realize(*results) if T is lazygrad else results

    compare(program, device)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_functions_of_a_special_value_that_the_compiler_can_see(device, dtype, number):
    names = "exp expm1 log log10 log1p sqrt sin tan asin atan sinh cosh tanh asinh erf erfc floor ceil trunc round"

    def program(T, device):
        x = T.full((3,), number, dtype=getattr(T, dtype), device=device)
        return T.stack([getattr(T, name)(x) for name in names.split()])

    compare(program, device)


def test_the_lowest_integer_over_minus_one_does_not_trap(device):
    x, y = lazygrad.tensor([-(2**63), 6], device=device), lazygrad.tensor([-1, -1], device=device)
    assert lazygrad.div(x, y, rounding_mode="trunc").tolist() == [-(2**63), -6]


def test_products_on_narrow_vectors(cpu):
    compare(lambda T, device: (noise(T, device, 50, 70) @ noise(T, device, 31, 70).T).softmax(-1), cpu, atol=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_cuda_rounds_a_stored_run_in_pairs(dtype):
    x = lazygrad.ones(1 << 20, dtype=getattr(lazygrad, dtype), device="cpu").realize()
    (kernel,) = lazygrad.kernels(x * 3, backend="cuda")
    assert f"pair_of_{dtype}" in kernel.source and f"to_{dtype}" not in kernel.source
