"""What the printers share."""

from __future__ import annotations

import numpy as np

from lazygrad.graph.dtypes import DType


def half_bits(number: float, dtype: DType) -> int:
    return int(np.asarray(number, dtype.numpy).view(np.uint16))
