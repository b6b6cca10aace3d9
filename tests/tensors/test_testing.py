"""`assert_close` passes and fails where PyTorch's does."""

import math

import numpy as np
import pytest
from conftest import EVERYWHERE
from oracle import compare, raised


def test_assert_close():
    def program(T, device):
        large, nan = T.tensor([2**60]), T.tensor([math.nan])
        cases = [
            (large, large + 1, {"equal_nan": True}),
            (nan, nan, {"equal_nan": True, "rtol": 0, "atol": 0}),
            (nan, nan, {}),
            (np.float32(1), np.float32(1.000001), {}),
            (np.float32(1), 1.0, {}),
            ({"a": [large]}, {"a": [large]}, {}),
        ]
        return [raised(lambda case=case: T.testing.assert_close(*case[:2], **case[2])) for case in cases]

    compare(program)


@pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")
def test_assert_close_inside_containers():
    def program(T, device):
        x, check = T.ones(3), T.testing.assert_close
        others = [x + 1e-6, x + 1e-4, x.double(), x[:2], x * math.nan]
        return [raised(lambda y=y: check({"a": [x]}, {"a": [y]})) for y in others], raised(lambda: check(1, 2))

    compare(program)
