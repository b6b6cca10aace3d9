"""Matrix products over groups whose sizes are known only on the device, as in a mixture of experts.

The operands are two factors and `ends`, the position at which each group ends along one axis. The first group starts
at 0, and each other where the last ended. Ends do not decrease, and one beyond the axis counts as its length.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lazygrad.graph import build, dtypes, heavy
from lazygrad.graph import math as m
from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.base import ItemType, Routine, RoutineCall
from lazygrad.graph.value import Value, where


def grouped_rows(a: Value, b: Value, ends: Value, transposed: bool) -> Value:
    return GroupedRows(transposed)(a, b, ends, batch_axes=a.ndim - 2)[0]


def grouped_sums(a: Value, b: Value, ends: Value) -> Value:
    return GroupedSums()(a, b, ends, batch_axes=a.ndim - 2)[0]


def _membership(ends: Value, length: Index) -> Value:
    """Whether each group has each position, with the shape (..., groups, length, 1)."""
    last = ends.ndim - 1
    ends = m.maximum(ends.to(dtypes.int64), 0)
    starts = build.narrow(build.pad(ends, [(1, 0)]), last, 0, ends.shape[-1])
    starts, ends = (build.reshape(x, (*x.shape, 1, 1)) for x in (starts, ends))
    positions = build.unsqueeze(build.iota(length), 1)
    return (starts <= positions) & (positions < ends)


@dataclass(frozen=True)
class GroupedRows(Routine):
    """Each group of the rows of `a` times its own matrix: (m, k) and (groups, k, n) give (m, n).

    Rows after the last group are zero.
    """

    transposed: bool  # `b` is (groups, n, k). Its gradient is then computed in that layout too.

    name = "grouped_gemm"
    is_heavy = True
    rereads = (0, 1, 2)

    def results(self, call: RoutineCall) -> list[ItemType]:
        shape = call.item_shape(0)[0], call.item_shape(1)[1 if self.transposed else 2]
        return [ItemType(shape, dtypes.widened(call.operands[0].dtype))]

    def formula(self, call: RoutineCall) -> list[Value]:
        (a, b, ends), axis = call.operands, len(call.batch)
        repeated = build.unsqueeze(a, axis).broadcast_to((*ends.shape, *call.item_shape(0)))
        products = heavy.matmul(repeated, b, "mk,nk->mn" if self.transposed else "mk,kn->mn")
        return [build.reduce(where(_membership(ends, a.shape[-2]), products, 0), Op.ADD, [axis])]

    def gradient(self, call: RoutineCall, results: Sequence[Value], position: int, g: Value) -> list[Value]:
        a, b, ends = call.operands
        g = g.to(a.dtype)
        by_b = grouped_sums(g, a, ends) if self.transposed else grouped_sums(a, g, ends)
        return [grouped_rows(g, b, ends, not self.transposed), by_b]


@dataclass(frozen=True)
class GroupedSums(Routine):
    """`a.T @ b` over each group of the rows of both: (k, m) and (k, n) give (groups, m, n)."""

    name = "grouped_gemm"
    is_heavy = True
    rereads = (0, 1, 2)

    def results(self, call: RoutineCall) -> list[ItemType]:
        shape = *call.item_shape(2), call.item_shape(0)[1], call.item_shape(1)[1]
        return [ItemType(shape, dtypes.widened(call.operands[0].dtype))]

    def formula(self, call: RoutineCall) -> list[Value]:
        *factors, ends = call.operands
        members = _membership(ends, factors[0].shape[-2])
        a, b = (where(members, build.unsqueeze(x, len(call.batch)), 0) for x in factors)
        return [heavy.matmul(a, b, "km,kn->mn")]

    def gradient(self, call: RoutineCall, results: Sequence[Value], position: int, g: Value) -> list[Value]:
        a, b, ends = call.operands
        g = g.to(a.dtype)
        return [grouped_rows(b, g, ends, True), grouped_rows(a, g, ends, False)]
