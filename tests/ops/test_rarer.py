"""Operations that packages use now and then, in the cases that PyTorch's samples leave out."""

import math

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise, raised

import lazygrad

pytestmark = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


@pytest.mark.parametrize("length", [1, 16, 300])
def test_logcumsumexp(length):
    def program(T, device):
        x = noise(T, device, length, 3, dtype="float64", grad=True)
        masked = (x * 400).masked_fill((T.arange(length) // 20 == 1)[:, None], -math.inf)
        y = masked.logcumsumexp(0)
        edges = T.tensor([[-math.inf, -math.inf, 1, math.inf, 2], [0, 1, math.nan, 3, 4]]).logcumsumexp(1)
        return y, T.autograd.grad(y.sum(), x), edges

    compare(program)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_functions_over_their_range(dtype, device):
    def program(T, device):
        points = [-41.5, -12.25, -2.5, -1e-3, 1e-20, 1e-3, 0.5, 1, 1.5, 2, 3.9, 4, 9.9, 10, 123.4, 1e12]
        x = T.tensor(points, dtype=getattr(T, dtype), requires_grad=True)
        poles = T.tensor([-2, -0.0, 0, math.inf, math.nan], dtype=x.dtype)
        (slope,) = T.autograd.grad(T.special.log_ndtr(x).sum(), x)
        return x.lgamma(), x.digamma(), T.special.log_ndtr(x), slope, poles.lgamma(), poles.digamma()

    compare(program, device, rtol=2e-4 if dtype == "float32" else None)


def test_nextafter_is_exact(device):
    def program(T, device):
        x = T.tensor([0.0, -0.0, 1, -1, math.inf, 2])
        return [x.nextafter(T.full_like(x, toward)).view(T.int32) for toward in (-5, 2)]

    compare(program, device)


def test_strided_views_share_storage(device):
    def program(T, device):
        x = T.arange(12.0).view(3, 4).clone()
        x.as_strided((2, 2), (5, 2), 1).mul_(-1)
        windows = x.t().as_strided((3, 2, 2), (1, 0, 4))
        x += 100
        grown, other = T.ones(2).resize_(2, 2), T.zeros(1).set_(x)
        other[0] = 7
        return x, windows, grown[0], x.clone().resize_(5), raised(lambda: x.as_strided((4, 4), (4, 1)))

    compare(program, device)


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett"])
def test_windows(name):
    compare(lambda T, _: [getattr(T, f"{name}_window")(n, periodic) for n in (0, 1, 6) for periodic in (True, False)])


def test_combinations_and_coordinates():
    def program(T, device):
        chosen = [T.combinations(T.arange(3.0), r, repeats) for r in (0, 2, 4) for repeats in (False, True)]
        return chosen, T.unravel_index(T.tensor([[5, 23]]), (2, 3, 4))

    compare(program)


def test_assert_close():
    def program(T, device):
        x, check = T.ones(3), T.testing.assert_close
        others = [x + 1e-6, x + 1e-4, x.double(), x[:2], x * math.nan]
        return [raised(lambda y=y: check({"a": [x]}, {"a": [y]})) for y in others], raised(lambda: check(1, 2))

    compare(program)


@pytest.mark.parametrize("rate", [0, 0.3, 9.9, 10, 35, 1e5])
def test_poisson_draws(rate, device):
    stats = pytest.importorskip("scipy.stats")
    lazygrad.manual_seed(0)
    draws = lazygrad.poisson(lazygrad.full((20_000,), float(rate), device=device)).numpy()
    marks = stats.poisson.ppf([0.01, 0.2, 0.5, 0.8, 0.99], rate)
    assert [(draws <= mark).mean() for mark in marks] == pytest.approx(stats.poisson.cdf(marks, rate), abs=0.012)


def test_viewing_a_dtype_of_another_width(device):
    def program(T, device):
        x = T.arange(8, dtype=T.int16).view(2, 4)
        return x.view(T.uint8), x.view(T.int64), (x > 2).view(T.uint8), raised(lambda: x[:, :1].view(T.int32))

    compare(program, device)


def test_the_meta_device():
    def program(T, device):
        with T.device("meta"):
            model = T.nn.Sequential(T.nn.Embedding(9, 4), T.nn.BatchNorm1d(4), T.nn.Linear(4, 1 << 40))
        y = model(T.tensor([1, 2]).to("meta"))
        y.sum().backward()
        if T is lazygrad:
            T.cuda.synchronize()  # which computes all that the program holds
        shapes = y.shape, y.is_meta, model[2].weight.grad.shape, raised(model[0].weight.cpu)
        model[0].to_empty(device="cpu").load_state_dict({"weight": T.ones(9, 4)})
        return shapes, model[0](T.tensor([1]))

    compare(program)
