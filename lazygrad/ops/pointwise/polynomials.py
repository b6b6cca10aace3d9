"""The classical orthogonal polynomials, by their three-term recurrences. As in PyTorch they have no gradients."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.composite import ChangingInt, composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import DType
from lazygrad.graph.value import Value, broadcast_shapes, float_type, where
from lazygrad.ops.pointwise.define import Function, binary

_STEPS = 8  # of the recurrence in one call
_HERMITE_LIMIT = {dtypes.float32: 128, dtypes.float64: 512}  # the degree beyond which PyTorch gives NaN


class _Family(NamedTuple):
    linear: Callable[[Value], Value]  # the member of degree 1
    following: Callable[[Value, Value, Value, Value], Value]  # from x, k, and the members of degrees k - 1 and k


def _chebyshev(slope: int, offset: int, shifted: bool) -> _Family:
    def moved(x: Value) -> Value:
        return x + x - 1 if shifted else x

    return _Family(lambda x: slope * moved(x) + offset, lambda x, k, p, q: 2 * moved(x) * q - p)


FAMILIES = {
    f"{'shifted_' * shifted}chebyshev_polynomial_{kind}": _chebyshev(*line, shifted)
    for kind, line in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items()
    for shifted in (False, True)
} | {
    "hermite_polynomial_h": _Family(lambda x: x + x, lambda x, k, p, q: 2 * x * q - 2 * k * p),
    "hermite_polynomial_he": _Family(lambda x: x, lambda x, k, p, q: x * q - k * p),
    "laguerre_polynomial_l": _Family(lambda x: 1 - x, lambda x, k, p, q: ((2 * k + (1 - x)) * q - k * p) / (k + 1)),
    "legendre_polynomial_p": _Family(lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * q - k * p) / (k + 1)),
}


def _promoted(x: Value, n: Value) -> tuple[Value, Value, DType]:
    dtype = dtypes.widened(float_type(x, n))
    return x.to(dtype).broadcast_to(broadcast_shapes(x.shape, n.shape)), m.trunc(n.to(dtype)), float_type(x, n)


@composite
def _first_members(x: Value, n: Value, *, family: str) -> tuple[Value, Value]:
    x, n, _ = _promoted(x, n)
    return build.full(x.shape, 1, x.dtype), FAMILIES[family].linear(x)


@composite
def _next_members(x: Value, n: Value, p: Value, q: Value, degree: Value, *, family: str) -> tuple[Value, Value]:
    x, n, _ = _promoted(x, n)
    for step in range(_STEPS):
        k = (degree + step).to(x.dtype)
        p, q = q, where(k < n, FAMILIES[family].following(x, k, p, q), q)
    return p, q


@composite
def _polynomial(x: Value, n: Value, q: Value, *, family: str) -> Value:
    x, n, dtype = _promoted(x, n)
    q = where(n > _HERMITE_LIMIT[x.dtype], math.nan, q) if family.startswith("hermite") else q
    return where(n >= 1, q, n.eq(0)).to(dtype)


def polynomial(family: str) -> Function:
    """The function of that name. If the degree is a tensor, it reads the highest one."""

    def evaluate(x: Any, n: Any) -> Tensor:
        x, n = (y.detach() if isinstance(y, TensorBase) else y for y in (x, n))  # type: ignore[attr-defined]
        highest = (n.nan_to_num(0, 0, 0).max().item() if n.numel() else 0) if hasattr(n, "_spec") else n
        p, q = _first_members(x, n, family=family)
        for degree in range(1, int(highest), _STEPS):
            p, q = _next_members(x, n, p, q, ChangingInt(degree), family=family)
        return _polynomial(x, n, q, family=family)

    return binary(evaluate, family)
