"""Laziness cannot be seen: each program of `semantics` gives PyTorch's eager result on every device."""

import pytest
import semantics
from oracle import compare

CASES = [name.removeprefix("case_") for name in vars(semantics) if name.startswith("case_")]


@pytest.mark.parametrize("name", CASES)
def test_case(name, device):
    compare(lambda T, _: getattr(semantics, f"case_{name}")(T), device)
