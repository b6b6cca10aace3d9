"""Formulas hold on a device whose library is as inaccurate as OpenCL allows, and on one without float64."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from oracle import compare

import lazygrad
from lazygrad.cache import BoundedCache
from lazygrad.codegen import generate
from lazygrad.codegen.render import c
from lazygrad.graph import dtypes
from lazygrad.graph.ops import Op
from lazygrad.runtime.backends import open_device

ULPS = {Op.DIV: 2, Op.SQRT: 3, Op.EXP: 3, Op.EXPM1: 3, Op.LOG: 3, Op.LOG1P: 2, Op.TANH: 5, Op.ERF: 16, Op.ERFC: 16}
ULPS |= {Op.SIN: 4, Op.COS: 4, Op.POW: 16}
SIZES = [0.0, 1e-3, 0.5, 1.0, 3.5, 4.0, 6.0, 9.0, 10.0, 20.0, 90.0, 400.0, 1e6]
ACTIVATIONS = "gelu silu mish elu selu softplus logsigmoid softsign tanhshrink tanh sigmoid".split()  # noqa: SIM905


@pytest.fixture(params=[-1, 1], ids=["low", "high"])
def sloppy(request, device, monkeypatch):
    """Each function errs in one direction, except at 0, where OpenCL prescribes its result."""
    opened, let = open_device(device), c._Printer.let
    if not opened.target.is_gpu:
        pytest.skip("the CPU's functions are lazygrad's own")

    def erring(self, statement):
        text, dtype = let(self, statement), statement.result.dtype
        if statement.op not in ULPS or dtype is not dtypes.float32:
            return text
        factor = self.literal(1 + request.param * ULPS[statement.op] * 2.0**-24, dtype)
        return c._Text(f"(({text.text}) * (({self.of(statement.args[0]).text}) == 0 ? 1 : {factor}))")

    monkeypatch.setattr(c._Printer, "let", erring)
    monkeypatch.setattr(generate, "_written", BoundedCache(generate.MAX_REMEMBERED))
    monkeypatch.setattr(opened, "target", dataclasses.replace(opened.target, rounds_division=False))


def test_activations_and_their_gradients_saturate(device, sloppy):
    def program(T, device):
        F, x = T.nn.functional, T.tensor(SIZES + [-size for size in SIZES], device=device, requires_grad=True)
        results = [getattr(F, name)(x) for name in ACTIVATIONS] + [F.gelu(x, approximate="tanh")]
        results += [0.5 * x * (1 + T.tanh(0.8 * (x + 0.04 * x**3))), x * (1 + x.erf()), x * (2 - x.erfc())]
        results += [x * T.special.ndtr(x), x * (x.clamp(max=1).expm1() + 1)]
        return [(y.detach(), *T.autograd.grad(y.sum(), x)) for y in results]

    compare(program, device, rtol=1e-4, atol=2e-5)


def test_bounded_functions_stay_within_their_bounds(device, sloppy):
    x = lazygrad.linspace(-20, 20, 4001, device=device)
    results = (
        x.tanh().abs(),
        x.erf().abs(),
        x.erfc() / 2,
        -x.expm1(),
        x.sigmoid(),
        (x * math.pi).cos().abs().clamp(min=1),
    )
    assert [y.max().item() for y in lazygrad.realize(*results)] == [1] * 6


def test_exact_quotients_and_roots_are_exact(device, sloppy):
    def program(T, device):
        x = T.arange(1.0, 2000.0, device=device)
        edges = T.tensor([0.0, -0.0, 1.0, -3.0, math.inf, math.nan], device=device)
        return (
            7 * x / x,
            (x * x).sqrt(),
            (x * 3) // 3,
            x * 5 % x,
            edges[:, None] / edges.clamp(min=-1),
            1 / (edges * 0).sqrt(),
        )

    compare(program, device, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_powers_of_two_are_exact(device, sloppy, dtype):
    def program(T, device):
        n = T.arange(-126, 127, device=device)
        x = T.full(n.shape, 1.1, dtype=getattr(T, dtype), device=device)
        return T.ldexp(x, n), n.to(x.dtype).exp2()

    compare(program, device, rtol=0, atol=0)


@pytest.fixture
def without_float64(device, monkeypatch):
    opened = open_device(device)
    monkeypatch.setattr(opened, "target", dataclasses.replace(opened.target, float64=False))


def test_numbers_that_change_need_no_float64(device, without_float64):
    def program(T, device):
        F, x, results = T.nn.functional, T.arange(16.0, device=device).view(4, 4) / 8, []
        for number in 0.25, 0.5, 0.0, 0.75:
            mean, variance = T.zeros(4, device=device), T.ones(4, device=device)
            F.batch_norm(x, mean, variance, training=True, momentum=number)
            found = mean, T.addmm(x, x, x, beta=number), F.huber_loss(x, x.T, delta=number + 1), x.isclose(x.T, number)
            results.append([y.tolist() for y in found])
            assert x.clone().uniform_(number, 1.0).min() >= number
        return [[T.tensor(y) for y in row] for row in results]

    compare(program, device)
    with pytest.raises(RuntimeError, match="has no float64"):
        (lazygrad.ones(2, device=device).realize().double() / 3).tolist()


def test_poisson_needs_no_float64(device, without_float64):
    """The Kolmogorov-Smirnov distance of 40,000 fair draws exceeds 0.012 once in 50,000 times."""
    lazygrad.manual_seed(0)
    rates = [0.3, 9.5, 10.0, 17.3, 99.9, 5000.5, 4e6]
    draws = lazygrad.poisson(lazygrad.tensor(rates, device=device)[:, None].expand(-1, 40_000)).tolist()
    for rate, row in zip(rates, np.sort(draws), strict=True):
        counts = np.unique(row)
        expected = torch.special.gammaincc(torch.tensor(counts + 1), torch.tensor(rate, dtype=torch.float64))
        assert np.abs(np.searchsorted(row, counts, "right") / len(row) - expected.numpy()).max() < 0.012
