"""Compares tensors in tests."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lazygrad.graph import dtypes
from lazygrad.ops.creation import as_tensor
from lazygrad.tensors.tensor import Tensor

__all__ = ["assert_close"]

_TOLERANCES = {
    dtypes.float16: (1e-3, 1e-5),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
}


def _pairs(actual: Any, expected: Any) -> list[tuple[Tensor, Tensor]]:
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if actual.keys() != expected.keys():
            raise AssertionError(f"The keys do not match: {list(actual)} and {list(expected)}")
        return _pairs(list(actual.values()), [expected[key] for key in actual])
    if all(isinstance(x, Sequence) and not isinstance(x, str) for x in (actual, expected)):
        if len(actual) != len(expected):
            raise AssertionError(f"The lengths do not match: {len(actual)} and {len(expected)}")
        return [pair for parts in zip(actual, expected, strict=True) for pair in _pairs(*parts)]
    if actual is None and expected is None:
        return []
    return [(_as_tensor(actual), _as_tensor(expected))]


def _as_tensor(x: Any) -> Tensor:
    x = x.item() if isinstance(x, np.generic) else x
    return as_tensor(x, dtypes.of_number(x) if isinstance(x, float | complex) else None).detach()


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """It takes tensors, arrays and numbers, and sequences and mappings of them."""
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close: give both rtol and atol, or neither")
    attributes = ["shape", *["device"] * check_device, *["dtype"] * check_dtype]
    try:
        for a, b in _pairs(actual, expected):
            for name in attributes:
                if getattr(a, name) != getattr(b, name):
                    raise AssertionError(f"The {name} does not match: {getattr(a, name)} != {getattr(b, name)}")
            usual = max(_TOLERANCES.get(x.dtype.to_real(), (0, 0)) for x in (a, b))
            _compare(a.cpu(), b.cpu(), usual if rtol is None or atol is None else (rtol, atol), equal_nan)
    except AssertionError as error:
        raise AssertionError(msg(str(error)) if callable(msg) else msg or str(error)) from None


def _compare(a: Tensor, b: Tensor, tolerances: tuple[float, float], equal_nan: bool) -> None:
    dtype = dtypes.promote_types(a.dtype, b.dtype)
    is_exact = not (any(tolerances) or dtype.is_inexact)  # `isclose` would round large integers
    far = a != b if is_exact else ~a.to(dtype).isclose(b.to(dtype), *tolerances, equal_nan)
    if count := far.sum().item():
        wide = dtypes.promote_types(dtype, dtypes.float64)
        largest = (a.to(wide) - b.to(wide)).abs()[far].max().item()
        raise AssertionError(f"Tensors are not close: {count} of {a.numel()} elements differ, by up to {largest:g}")
