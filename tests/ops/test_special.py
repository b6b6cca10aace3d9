"""Special functions over their whole range, beside PyTorch."""

import math

import pytest
from conftest import EVERYWHERE
from oracle import compare


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_special_functions_over_their_range(dtype, device):
    def program(T, device):
        points = [-41.5, -12.25, -2.5, -1e-3, 1e-20, 1e-3, 0.5, 1, 1.5, 2, 3.9, 4, 9.9, 10, 123.4, 1e12]
        x = T.tensor(points, dtype=getattr(T, dtype), requires_grad=True)
        poles = T.tensor([-2, -0.0, 0, math.inf, math.nan], dtype=x.dtype)
        (slope,) = T.autograd.grad(T.special.log_ndtr(x).sum(), x)
        return x.lgamma(), x.digamma(), T.special.log_ndtr(x), slope, poles.lgamma(), poles.digamma()

    compare(program, device, rtol=2e-4 if dtype == "float32" else None)


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
def test_nextafter_is_exact(device):
    def program(T, device):
        x = T.tensor([0.0, -0.0, 1, -1, math.inf, 2])
        return [x.nextafter(T.full_like(x, toward)).view(T.int32) for toward in (-5, 2)]

    compare(program, device)


def test_the_curvature_of_log_ndtr_where_erfc_nearly_underflows():
    def program(T, device):
        x = T.tensor([-100, -30, -29, -25, -9, 0, 3], dtype=T.float64, requires_grad=True)
        (slope,) = T.autograd.grad(T.special.log_ndtr(x).sum(), x, create_graph=True)
        return slope, T.autograd.grad(slope.sum(), x)

    compare(program, rtol=1e-7)
