"""Tensors print as PyTorch's do."""

import numpy as np
import pytest
import torch
from oracle import compare

import lazygrad

NORMAL = np.random.default_rng(0).standard_normal(4000).astype(np.float32)
ARRAYS = {
    "scalar": np.float32(1.5),
    "whole": np.float32([1, -20, 0]),
    "zeros": np.zeros((2, 2), np.float32),
    "special": np.float32([np.nan, -np.inf, 2]),
    "special fractions": np.float32([np.nan, 0.25, 0]),
    "large": np.float32([1e9, 2]),
    "small": np.float32([1e-6, 0]),
    "wrapped": NORMAL[:30],
    "cube": NORMAL[:12].reshape(2, 2, 3),
    "long": NORMAL,
    "shortened": NORMAL.reshape(10, 20, 20),
    "integers": np.arange(-3, 60).reshape(3, 21),
    "bools": NORMAL[:20] > 0,
    "doubles": NORMAL[:8].astype(np.float64),
    "halves": NORMAL[:3].astype(np.float16),
    "empty": np.zeros(0, np.int64),
    "empty rows": np.zeros((0, 3), np.float32),
}


def text(x):
    return repr(x).replace("lazygrad.", "torch.")


@pytest.mark.parametrize("name", ARRAYS)
def test_layout(name):
    compare(lambda T, _: text(T.tensor(ARRAYS[name])))


@pytest.mark.parametrize("options", [{"precision": 2}, {"sci_mode": True}, {"linewidth": 40}, {"profile": "short"}])
def test_options(options):
    try:
        for T in torch, lazygrad:
            T.set_printoptions(**options)
        compare(lambda T, _: [text(T.tensor(ARRAYS[name])) for name in ("wrapped", "long")])
    finally:
        for T in torch, lazygrad:
            T.set_printoptions(profile="default")


def test_history_is_shown():
    compare(lambda T, _: text(T.nn.Parameter(T.ones(2))))
    assert repr(lazygrad.ones(1, requires_grad=True) * 2) == "tensor([2.], grad_fn=<mul_grad>)"
