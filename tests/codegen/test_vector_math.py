"""The CPU's float32 functions against float64 ones. LAZYGRAD_TEST_STRIDE=1 tries every float32."""

import math
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import compare, noise

import lazygrad
from lazygrad.core.composite import composite
from lazygrad.graph.math import fast_exp2

STRIDE = int(os.environ.get("LAZYGRAD_TEST_STRIDE", "20011"))
CHUNK = 1 << 18
EDGES = [0, 1e-45, 2**-126, 2**-25, 0.5, 1, 2, 3, 4, 10, 87.4, 88.72, 88.73, 103.9, 104.1, 126, 127, 128, 176]
EDGES += [2**23 + 1, 2**24, 2**26, 3.4e38, np.inf, np.nan]

# The bounds are those that the docs promise, from rows such as "| `sin`, `cos` | 0.7 | ...".
_DOCS = (Path(__file__).parents[2] / "docs/backends.md").read_text()
_ROWS = re.findall(r"^\| (`[\w`, ]+`) \| ([\d.]+) \|", _DOCS, re.MULTILINE)
BOUNDS = {name: float(bound) for names, bound in _ROWS for name in re.findall(r"\w+", names)}


def with_neighbours(numbers):
    bits = np.float32(numbers).view(np.uint32)
    x = np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)
    x[np.isnan(x)] = np.nan  # C libraries differ on signalling ones
    return np.concatenate([x, -x])


def floats():
    """Evenly spaced bit patterns, and the places where a method changes or cancels."""
    yield with_neighbours([*EDGES, *np.arange(1, 5000) * (math.pi / 2), *np.arange(1, 300) * (math.log(2) / 2)])
    for start in range(0, 1 << 32, CHUNK * STRIDE):
        yield np.arange(start, min(start + CHUNK * STRIDE, 1 << 32), STRIDE).astype(np.uint32).view(np.float32)


def tensors(*arrays):
    return [lazygrad.tensor(x, device="cpu") for x in arrays]


def exactly(name, *arrays):
    return getattr(torch, name)(*(torch.from_numpy(x).double() for x in arrays)).numpy()


def ulps(found, exact):
    """The largest error. Infinities, NaNs and signs must be right."""
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        ordinary = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~ordinary], rounded[~ordinary])
        found, exact = found[ordinary], exact[ordinary]
        assert np.array_equal(np.signbit(found), np.signbit(exact))
        unit = np.ldexp(1.0, np.frexp(np.maximum(np.abs(exact), 2.0**-126))[1] - 24)
        return np.max(np.abs(found - exact) / unit, initial=0)


def check(name, errors):
    worst = np.max(list(errors))
    print(f"{name}: {worst:.3f} ULP")
    assert worst <= BOUNDS[name]


@pytest.mark.parametrize("name", ["exp", "expm1", "tanh", "erf", "log", "log1p", "log2", "log10", "sin", "cos"])
def test_the_error_is_within_its_bound(cpu, name):
    check(name, (ulps(getattr(lazygrad, name)(*tensors(x)).numpy(), exactly(name, x)) for x in floats()))


def test_the_fast_exponential_flushes_only_subnormal_results(cpu):
    @composite
    def exp2(x):
        return fast_exp2(x)

    def error(x):
        exact = exactly("exp2", x)
        return ulps(exp2(*tensors(x)).numpy(), np.where(exact < 2.0**-126, 0, exact))

    check("fast_exp2", map(error, floats()))


def test_powers_of_every_size_are_within_their_bound(cpu):
    def pairs():
        yield [x.ravel() for x in np.meshgrid(with_neighbours(EDGES), with_neighbours(EDGES))]
        random = np.random.default_rng(0)
        for x in floats():
            with np.errstate(all="ignore"):
                y = np.float32(random.uniform(-152, 130, x.size) / np.log2(np.abs(x)))
                yield x, np.where(random.random(x.size) < 0.5, y, np.rint(y))

    check("pow", (ulps(lazygrad.pow(*tensors(x, y)).numpy(), exactly("pow", x, y)) for x, y in pairs()))


def test_whole_results_are_exact(cpu):
    base, count = (np.float32(x.ravel()) for x in np.meshgrid(range(-10, 11), range(8)))
    assert lazygrad.pow(*tensors(base, count)).tolist() == (np.float64(base) ** count).tolist()
    assert lazygrad.log10(*tensors(np.float32(10.0 ** np.arange(11)))).tolist() == list(range(11))
    assert lazygrad.log2(*tensors(np.float32(2.0 ** np.arange(-149, 128)))).tolist() == list(range(-149, 128))


@pytest.mark.parametrize(("name", "near"), [("sin", math.pi / 2), ("cos", 0), ("tanh", 9), ("erf", 3.9)])
def test_bounded_functions_reach_one_and_stay_there(cpu, name, near):
    x = np.float32(near + np.concatenate([np.linspace(-1, 2, 1 << 16), np.linspace(-1e-3, 1e-3, 1 << 14)]))
    assert getattr(lazygrad, name)(*tensors(x)).max().item() == 1


@pytest.mark.parametrize("columns", [1, 3, 8, 37, 256])
def test_huge_angles_beside_small_ones_in_any_loop(columns):
    def program(T, device):
        x, y = noise(T, device, 5, columns), noise(T, device, 5, 1)
        x, y = T.where(x > 1, x * 2.0**70, x), y * 2.0**40
        return x.sin(), (x.cos() * y.sin()).sum(1), x.sin().sum(0), (x.cos() @ y.cos().expand(5, columns).T).sin()

    compare(program, "cpu", atol=1e-4)
