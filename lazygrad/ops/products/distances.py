"""Distances between all pairs of rows. Where a distance is zero, so is its gradient."""

from __future__ import annotations

import math

from lazygrad.core.autocast import widened
from lazygrad.core.base import Tensor
from lazygrad.core.composite import allowing_writes, composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, broadcast_shapes, where
from lazygrad.ops.products.contraction import Term, check_dtypes, contract

__all__ = ["cdist"]

# For each compute_mode, the number of rows above which a Euclidean distance is a matrix product.
_PRODUCT_ABOVE = {
    "use_mm_for_euclid_dist_if_necessary": 25,
    "use_mm_for_euclid_dist": 0,
    "donot_use_mm_for_euclid_dist": math.inf,
}


def _total(x: Value) -> Value:
    return build.reduce(x, Op.ADD, [x.ndim - 1])


def _power(x: Value, p: float) -> Value:
    """`x ** p`. An `x` that is zero, or has been rounded below it, gives 0 and a gradient of 0."""
    safe = where(x <= 0, 1, x)
    return where(x <= 0, 0, m.sqrt(safe) if p == 0.5 else m.power(safe, p))


def _squares_by_product(a: Value, b: Value) -> Value:
    first, second = Term(a, [*range(2 - a.ndim, 0), "a", "d"]), Term(b, [*range(2 - b.ndim, 0), "b", "d"])
    products = contract(first, second, [*range(2 - max(a.ndim, b.ndim), 0), "a", "b"])
    return build.unsqueeze(_total(a * a), a.ndim - 1) + build.unsqueeze(_total(b * b), b.ndim - 2) - 2 * products


def _largest(x: Value) -> Value:
    """The maximum along the last axis. As in PyTorch, each of several tied elements gets the whole gradient."""
    last = x.ndim - 1
    result = m.maximum(build.reduce(x, Op.MAX, [last]), 0)
    return build.with_gradient(
        result, lambda g, y, x: [where(x.eq(build.unsqueeze(y, last)), build.unsqueeze(g, last), 0)], x
    )


def _norm(gaps: Value, p: float) -> Value:
    if p == 0:
        return _total(m.ceil(m.minimum(abs(gaps), 1)))
    if p == 1:
        return _total(abs(gaps) * where(m.isnan(gaps), math.nan, 1).to(gaps.dtype))  # so its gradient is NaN too
    if p == math.inf:
        return _largest(abs(gaps))
    return _power(_total(gaps * gaps if p == 2 else _power(abs(gaps), p)), 1 / p)


@allowing_writes
@composite
def _cdist(a: Value, b: Value, *, p: float, mode: str) -> Value:
    check_dtypes(a, b)
    if mode not in _PRODUCT_ABOVE:
        raise ValueError(f"compute_mode must be one of {list(_PRODUCT_ABOVE)}, not {mode!r}")
    if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-1]:
        raise RuntimeError(f"shapes {a.shape} and {b.shape} must be matrices with one number of columns")
    if not a.dtype.is_floating_point or p < 0:
        raise RuntimeError(f"expected floats and a p of 0 or more, but got {a.dtype.name} and {p}")
    broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if p == 2 and max(a.shape[-2], b.shape[-2]) > _PRODUCT_ABOVE[mode]:
        return _power(_squares_by_product(a.wide(), b.wide()), 0.5).to(a.dtype)
    return _norm(build.unsqueeze(a.wide(), a.ndim - 1) - build.unsqueeze(b.wide(), b.ndim - 2), p).to(a.dtype)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    return _cdist(*widened(x1, x2), p=float(p), mode=compute_mode)


def _pairs(count: int) -> tuple[Value, Value]:
    """Each `i < j` below the count, in order. Counted from the end, the pairs of one `i` follow a triangular number."""
    total = count * (count - 1) // 2
    back = total - 1 - build.iota(total)
    rank = ((m.sqrt(8 * back.to(dtypes.float32) + 1) - 1) * 0.5).to(dtypes.int64)  # which may be off by one
    rank = where(rank * (rank + 1) > 2 * back, rank - 1, where((rank + 1) * (rank + 2) <= 2 * back, rank + 1, rank))
    return count - 2 - rank, count - 1 - back + (rank * (rank + 1) >> 1)


@allowing_writes
@composite
def pair_distances(x: Value, *, p: float) -> Value:
    """The p-norm of the difference of each pair of rows, with the gradients of `cdist`."""
    if not x.dtype.is_floating_point:
        raise RuntimeError(f"expected floats, but got {x.dtype.name}")
    # One table of both rows is made with vectors. Apart, they would be fused into the sums, and found one at a time.
    table = build.stored(build.concat([build.unsqueeze(rows, 1) for rows in _pairs(x.shape[0])], 1), (1, 0))
    first, second = (build.gather(x.wide(), [build.narrow(table, 1, n, 1), build.iota(x.shape[1])]) for n in (0, 1))
    return _norm(first - second, p).to(x.dtype)
