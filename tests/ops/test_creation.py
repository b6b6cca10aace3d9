"""Tensors from data, from fill values and from positions, against PyTorch."""

import numpy as np
import pytest
from conftest import EVERYWHERE
from oracle import compare, raised

import lazygrad

PROGRAMS = {
    "inference": lambda T: [T.tensor(x) for x in (1, 2.5, True, [], [[]], [True, 2], [1, 0.5], range(3), [2**62 + 1])],
    "numpy": lambda T: [T.tensor(x) for x in (np.ones(2), np.int8(3), [np.float64(1), 2], [np.ones(2, np.int32)])],
    "strided array": lambda T: T.from_numpy(np.arange(12.0).reshape(3, 4).T[::2]),
    "list of tensors": lambda T: (T.tensor([T.tensor(1), T.tensor(2)]), T.tensor([[T.ones(1), 2]])),
    "conversion": lambda T: (T.tensor([1.9, -1.9], dtype=T.int8), T.tensor([0.3], dtype=T.bfloat16), T.tensor(1e300)),
    "python types": lambda T: (T.zeros(1, dtype=int), T.ones(1, dtype=bool), T.tensor([1], dtype=float)),
    "as_tensor": lambda T: (T.as_tensor(x := T.ones(2)) is x, T.as_tensor(x, dtype=T.int32), T.as_tensor([1, 2])),
    "sizes": lambda T: (T.zeros(2, 3), T.ones((2,)), T.zeros(()), T.ones(size=[0, 2]), T.empty(np.int64(2)).shape),
    "full": lambda T: [T.full((2,), x) for x in (1, 1.5, True, float("-inf"), T.tensor(3), np.float32(2))],
    "like": lambda T: (T.full_like(x := T.arange(2), 2.7), T.ones_like(x, dtype=T.half), x.new_tensor([1.5])),
    "new": lambda T: ((x := T.ones(1).double()).new_zeros(2, 1), x.new_ones(()), x.new_full((1,), 3)),
    "arange": lambda T: (T.arange(4), T.arange(5, -3, -3), T.arange(2.5), T.arange(end=2), T.arange(3, 3)),
    "arange of floats": lambda T: (T.arange(-1, 1, 0.1), T.arange(0, 6, 2, dtype=T.half), T.arange(1, 0, -0.25)),
    "whole steps": lambda T: [T.arange(0, 4.5, 1.5, dtype=dtype) for dtype in (T.int32, T.int64)],
    "linspace": lambda T: [T.linspace(-1, 2, n) for n in (0, 1, 2, 7)] + [T.linspace(0, 9, 5, dtype=T.int64)],
    "logspace": lambda T: (T.logspace(-2, 2, 5), T.logspace(0, 3, 4, base=2)),
    "eye": lambda T: (T.eye(2), T.eye(2, 3, dtype=T.bool), T.eye(0)),
    "out": lambda T: (T.arange(3, out=(x := T.zeros(3))) is x, x, T.ones(2, out=T.empty(0, dtype=T.int8))),
    "leaves": lambda T: [(x.requires_grad, x.is_leaf) for x in (T.eye(2, requires_grad=True), T.ones(1))],
}

ERRORS = {
    "ragged": lambda T: T.tensor([[1], [1, 2]]),
    "text": lambda T: T.tensor("one"),
    "none": lambda T: T.tensor([None]),
    "objects": lambda T: T.tensor(np.array([None])),
    "rows as tensors": lambda T: T.tensor([T.ones(2), T.ones(2)]),
    "too large for the dtype": lambda T: T.tensor([300], dtype=T.uint8),
    "fill too large": lambda T: T.full((1,), 300, dtype=T.int8),
    "negative size": lambda T: T.zeros(2, -1),
    "fractional size": lambda T: T.zeros(2.5),
    "unknown keyword": lambda T: T.zeros(2, colour=1),
    "no step": lambda T: T.arange(0, 1, 0),
    "wrong way": lambda T: T.arange(3, 0),
    "endless": lambda T: T.arange(float("inf")),
    "integer gradient": lambda T: T.tensor([1], requires_grad=True),
    "like an array": lambda T: T.zeros_like(np.ones(2)),
    "from a list": lambda T: T.from_numpy([1]),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    compare(lambda T, _: PROGRAMS[name](T))


@pytest.mark.parametrize("name", ERRORS)
def test_error(name):
    compare(lambda T, _: raised(lambda: ERRORS[name](T)) or pytest.fail("no error"))


def test_ranges_keep_their_digits_near_zero(device):
    compare(lambda T, _: T.arange(-1000, 1000, 0.3)[3330:3340], device, rtol=1e-4, atol=0)
    x = lazygrad.linspace(0.1, 1e6, 1001, device=device).numpy()
    assert (x[0], x[-1]) == (np.float32(0.1), 1e6)


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett"])
def test_windows(name):
    compare(lambda T, _: [getattr(T, f"{name}_window")(n, periodic) for n in (0, 1, 6) for periodic in (True, False)])


def test_large_integers_among_floats_keep_their_low_bits():
    data = [[2**60 + 1, 1.0], [-2.5, 2**63 - 1]]
    compare(lambda T, _: str(T.tensor(data, dtype=T.int64).tolist()))
    with pytest.raises(RuntimeError, match="overflow"):
        lazygrad.tensor([2**63, 1.0], dtype=lazygrad.int64)
