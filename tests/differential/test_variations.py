"""Steps that are nearly alike, in one engine, give what PyTorch does."""

import pytest

from differential.variations import check_variations


@pytest.mark.parametrize("seed", range(12))
def test_nearly_equal_steps(seed):
    check_variations(seed)
