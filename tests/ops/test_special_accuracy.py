"""The special functions over their whole ranges, beside SciPy's in float64, and at PyTorch's edge cases."""

import math

import numpy as np
import pytest
from oracle import compare
from scipy import special

import lazygrad

POSITIVE = np.geomspace(1e-3, 80, 200)
BOTH = np.concatenate([-POSITIVE, POSITIVE])
GRID = np.meshgrid(np.geomspace(0.05, 3000, 25), np.geomspace(0.5, 1.6, 16))
# The oracle, the arguments, and the size below which an error counts as absolute, as it must at a wave's zeros.
CASES = {
    "airy_ai": (lambda x: special.airy(x)[0], [BOTH / 8], 1),
    "bessel_j1": (special.j1, [BOTH], 0.1),
    "bessel_y0": (special.y0, [POSITIVE], 0.1),
    "bessel_y1": (special.y1, [POSITIVE], 0.1),
    "erfcx": (special.erfcx, [np.concatenate([-POSITIVE / 16, POSITIVE])], 0),
    "gammainc": (special.gammainc, [GRID[0], GRID[0] * GRID[1]], 1e-2),
    "i0": (special.i0, [BOTH], 0),
    "i1e": (special.i1e, [BOTH], 0),
    "modified_bessel_k0": (special.k0, [POSITIVE], 0),
    "ndtri": (special.ndtri, [np.geomspace(1e-30, 0.999, 300)], 0.1),
    "scaled_modified_bessel_k1": (special.k1e, [POSITIVE], 0),
    "zeta": (special.zeta, [1.1 + POSITIVE / 8, POSITIVE[::-1] + 0.1], 0),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-11)])
@pytest.mark.parametrize("name", CASES)
def test_accuracy(name, dtype, tolerance):
    oracle, arguments, floor = CASES[name]
    arguments = [x.astype(dtype) for x in arguments]
    got = getattr(lazygrad.special, name)(*(lazygrad.tensor(x, device="cpu") for x in arguments)).numpy()
    np.testing.assert_allclose(got, oracle(*(x.astype(float) for x in arguments)), tolerance, tolerance * floor)


def test_edge_cases():
    def program(T, device):
        x, S = T.tensor([0.0, 1.0, -1.0, math.inf, math.nan, -2.5, 1e-42, 40.0], requires_grad=True), T.special
        singles = S.bessel_y1(x[:6]), S.modified_bessel_k0(x[:6]), S.ndtri(x[:6]), S.erfcx(x), S.polygamma(2, x[:6])
        pairs = S.gammaincc(x[:5, None], x[:5]), S.legendre_polynomial_p(x[1:3, None], T.tensor([-1, 0, 1, 20]))
        whole = T.tensor([0, -12, 7540113804746346429, 2**62]), T.tensor([0, 18, 4660046610375530309, 6**20])
        return singles, pairs, [y.requires_grad for y in (*singles, *pairs)], x.frexp(), T.gcd(*whole)

    compare(program)


def test_on_each_device(device):
    def program(T, device):
        x = T.tensor([0.5, 3.0, 9.0])
        return T.special.bessel_j0(x) + x.igamma(x + 1) + x.frexp().mantissa

    compare(program, device)


def test_cauchy_and_geometric_draws():
    lazygrad.manual_seed(0)
    quartiles = lazygrad.empty(20000).cauchy_(1, 2).quantile(lazygrad.tensor([0.25, 0.5, 0.75]))
    assert quartiles.tolist() == pytest.approx([-1, 1, 3], abs=0.15)
    trials = lazygrad.empty(20000, dtype=lazygrad.int64).geometric_(0.25)
    assert trials.min().item() == 1 and trials.float().mean().item() == pytest.approx(4, abs=0.12)
