"""Reductions, scans and sorts where PyTorch's samples do not go: long rows, ties, NaNs and higher derivatives."""

import math

import numpy as np
import pytest
from conftest import EVERYWHERE
from oracle import compare, noise, raised, with_gradient

import lazygrad

NAN, INF = math.nan, math.inf
AWKWARD = [[1.0, NAN, 3.0, NAN, -INF], [2.0, 2.0, -0.0, 0.0, 2.0], [-INF] * 5, [INF, 1.0, INF, -1.0, -1.0]]


def with_ties(T, *shape):
    values = np.random.default_rng(0).choice([*range(-9, 9), -0.0, INF, -INF, NAN], shape)
    return T.tensor(values, dtype=T.float32)


def test_extrema_with_nans_and_ties(device):
    def program(T, device):
        x = T.tensor(AWKWARD)
        return x.max(1), x.argmin(0), x.argmax(), x.cummax(1), x.cummin(1), x.median(1).values, x.logsumexp(1)

    compare(program, device)


def test_gradients_of_ties(device):
    def program(T, device):
        x = T.tensor([[3.0, 3.0, 1.0], [0.0, 3.0, 0.0]], requires_grad=True)
        results = [x.max(), x.max(1).values, x.amin(1), x.median(), x.cummax(1).values, x.norm(INF)]
        return [T.autograd.grad(y.sum(), x) for y in results]

    compare(program, device)


def test_gradients_at_zero():
    def program(T, device):
        x = T.tensor([[0.0, 0.0, 0.0], [2.0, 0.0, 3.0], [1.0, 2.0, 0.0]], requires_grad=True)
        results = [x.std(1), x.prod(1), x.cumprod(1), *(x.norm(p, 1) for p in (0.5, 1, 1.5, 2, 3))]
        return [T.autograd.grad(y.sum(), x) for y in results]

    compare(program)


@pytest.mark.parametrize("name", "softmax log_softmax logsumexp var std cumsum cumprod prod".split())  # noqa: SIM905
def test_second_derivatives(name):
    def program(T, device):
        x = noise(T, device, 2, 20, dtype="float64", grad=True)
        y = getattr(x, name)(1)
        (first,) = T.autograd.grad((y * y * noise(T, device, *y.shape, seed=1)).sum(), x, create_graph=True)
        return T.autograd.grad((first * first).sum(), x)

    compare(program)


@pytest.mark.parametrize("length", [0, 1, 16, 17, 256, 257, 5000])
def test_scans_across_blocks(length):
    def program(T, device):
        x = noise(T, device, length, 2, grad=True)
        total, integers = x.cumsum(0), (x * 100).long()
        gradient = T.autograd.grad(total, x, x.detach())
        return total, gradient, integers.cumsum(0), (integers | 1).cumprod(0), integers.cummax(0)

    compare(program, atol=1e-4)


def test_long_running_sum_stays_accurate(device):
    compare(lambda T, _: T.full((300_000,), 0.1).cumsum(0)[::1000], device, rtol=2e-6)


def test_running_product_stays_zero_where_later_factors_overflow(device):
    compare(lambda T, _: (T.arange(100.0) * 100).cumprod(0), device)


@pytest.mark.parametrize("length", [0, 1, 64, 65, 128, 1000])
@pytest.mark.parametrize("descending", [False, True])
def test_sort_is_stable_with_nan_greatest(length, descending):
    compare(lambda T, _: with_ties(T, length, 3).sort(dim=0, descending=descending, stable=True))


def test_sorting_and_searching(device):
    def program(T, device):
        x = noise(T, device, 2, 150)
        return x.topk(5), T.searchsorted(T.linspace(-2, 2, 37), x), with_ties(T, 3, 40).sort(stable=True)

    compare(program, device)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64"])
def test_sort_reaches_the_ends_of_each_type(dtype):
    def program(T, device):
        x = T.tensor([0, 2**63 - 1, -1, -(2**63), 255, 1] * 12).to(getattr(T, dtype))
        return x.argsort(stable=True), x.argsort(descending=True, stable=True)

    compare(program)


@pytest.mark.parametrize(("name", "per_doubling"), [("cumsum", 1), ("argsort", 6)])
def test_kernels_grow_with_the_logarithm_of_the_length(name, per_doubling):
    x = lazygrad.randn(1 << 14, device="cpu").realize()
    assert len(lazygrad.kernels(getattr(x, name)(0))) <= per_doubling * 14


def test_half_precision_accumulates_in_float32(device):
    def program(T, device):
        x = T.full((4096,), 48.0, dtype=T.float16)
        return x.mean(), x.norm(), (x / 48).cumsum(0)[-1], (x + T.arange(4096) % 2).var()

    compare(program, device)


def test_autocast_widens_on_gpus_only(device):
    x = lazygrad.ones(3, dtype=lazygrad.bfloat16, device=device)
    with lazygrad.autocast(device, dtype=lazygrad.bfloat16):
        found = {y.dtype for y in (x.sum(), x.softmax(0), x.exp(), x**2, x.norm(), x.cumsum(0))}
        assert x.mean().dtype is x.tanh().dtype is lazygrad.bfloat16
    assert found == {lazygrad.bfloat16 if device == "cpu" else lazygrad.float32}


def test_other_spellings():
    def program(T, device):
        x, out = noise(T, device, 2, 3), (T.zeros(2), T.zeros(2, dtype=T.int64))
        best = T.max(x, 1, out=out)
        named = best.indices, x.aminmax().max, x.sort().values
        return x.sum(axis=1, keepdims=True), x.var(False), x.std([0, 1]), x.min(other=-x), out, named

    compare(program)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda T: T.ones(2).sum(1),
        lambda T: T.ones(2, 2).sum((0, -2)),
        lambda T: T.ones(2).sum(0.0),
        lambda T: T.arange(2).mean(),
        lambda T: T.arange(2).var(),
        lambda T: T.arange(2).norm(),
        lambda T: T.ones(0).max(),
        lambda T: T.ones(0).argmax(),
        lambda T: T.ones(2, 0).amin(1),
        lambda T: T.ones(2, 0).median(1),
        lambda T: T.ones(2, 2).max((0, 1)),
        lambda T: T.ones(2, 2).median((0, 1)),
        lambda T: T.ones(2).softmax(1),
        lambda T: T.ones(2).cumsum(1),
        lambda T: T.ones(2).topk(3),
        lambda T: T.ones(2).kthvalue(0),
        lambda T: T.ones(2).trace(),
        lambda T: T.ones(2).diff(prepend=T.ones(1, 1)),
        lambda T: T.tensor([1, -1]).bincount(),
        lambda T: T.searchsorted(T.ones(2, 2), T.ones(3, 2)),
        lambda T: T.searchsorted(T.ones(2), T.ones(2), sorter=T.tensor([0, 2])).tolist(),
    ],
)
def test_mistakes_raise_as_in_pytorch(mistake):
    assert raised(lambda: mistake(lazygrad))
    compare(lambda T, _: raised(lambda: mistake(T)))


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
@pytest.mark.parametrize("length", [1, 16, 300])
def test_logcumsumexp(length):
    def program(T, device):
        x = noise(T, device, length, 3, dtype="float64", grad=True)
        masked = (x * 400).masked_fill((T.arange(length) // 20 == 1)[:, None], -math.inf)
        y = masked.logcumsumexp(0)
        edges = T.tensor([[-math.inf, -math.inf, 1, math.inf, 2], [0, 1, math.nan, 3, 4]]).logcumsumexp(1)
        return y, T.autograd.grad(y.sum(), x), edges

    compare(program)


@pytest.mark.parametrize("right", [False, True])
def test_a_search_goes_past_the_nans_that_it_meets(right, device):
    def program(T, device):
        rows = T.tensor([[1, 2, 3, 3, NAN], [1, 2, NAN, NAN, NAN], [3, 1, 2, -INF, INF]])
        x = T.tensor([0, 1.5, 2, 3, 4, INF, NAN])
        return T.searchsorted(rows, x.repeat(3, 1), right=right), T.bucketize(x, rows[0], right=right)

    compare(program, device)


def test_norm_takes_the_nuclear_norm():
    def program(T, device):
        x = T.tensor([[[1.0, 2], [3, -4]], [[0, 1], [5, 2]]])
        whole = with_gradient(T, lambda x: T.norm(x, "nuc"), x[0].clone())
        return whole, x.norm("nuc", (2, 0), True), raised(lambda: x.norm("nuc"))

    compare(program, atol=1e-4)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_histc_counts_integers_as_pytorch_does_on_a_gpu(dtype, device):
    def program(T, device):
        x = T.tensor([0, 1, 1, 3, 7, 7, 7, 8, 200], dtype=getattr(T, dtype), device=device)
        x = x if T is lazygrad else x.double()  # which PyTorch needs on the CPU
        counts = [x.histc(8, 0, 7), x.histc(3, -1, 300), x.histc(4), x[1:3].histc(3), x[:0].histc(2)]
        assert all(y.dtype == x.dtype for y in counts)
        return [y.long() for y in counts]

    compare(program, device)


def test_histc_tells_large_integers_apart():
    assert (lazygrad.tensor([0, 1, 1, 3]) + 2**60).histc(4).tolist() == [1, 2, 0, 1]


@pytest.mark.parametrize("name", ["sum", "nansum", "mean", "prod", "cumsum", "cumprod"])
def test_totals_are_computed_in_the_dtype_of_out(name):
    compare(lambda T, _: getattr(T, name)(T.tensor([[60000], [59008], [1]]).half(), 0, out=T.empty(0)))


def test_a_sum_to_no_dimensions_widens_even_one_integer():
    compare(lambda T, _: T.tensor(3, dtype=T.int32).sum_to_size(()))
