"""`assert_close` passes and fails where PyTorch's does."""

import math

import numpy as np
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
