"""Running reductions along the last axis: a formula for any of them, and a routine for sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lazygrad.graph import build, dtypes
from lazygrad.graph.index import high, hint, product
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.base import ItemType, Routine, RoutineCall
from lazygrad.graph.target import Target
from lazygrad.graph.value import Value, elementwise, where

BLOCK = 16  # elements that the formula scans at once
CHUNK = 4096  # elements of each piece of a long row


def scan(rows: Value, combine: Op) -> Value:
    """The running reduction along the last axis.

    A short row takes one masked reduction for each element. A long one is scanned in blocks, and each block is
    combined with the scan of the totals before it, so that depth and rounding error grow with the logarithm.
    """
    last, length, nothing = rows.ndim - 1, rows.shape[-1], build.identity(combine, rows.dtype)
    if high(length) <= BLOCK:
        earlier = build.iota(length) <= build.unsqueeze(build.iota(length), 1)
        return build.reduce(where(earlier, build.unsqueeze(rows, last), nothing), combine, [last + 1])
    blocks = build.in_blocks(rows, BLOCK, nothing)
    before = _before_each_block(scan(build.reduce(blocks, combine, [last + 1]), combine), nothing)
    return build.joined_blocks(elementwise(combine, before, scan(blocks, combine)), length)


def _before_each_block(totals: Value, nothing: dtypes.Number) -> Value:
    """The running totals of the blocks, moved on by one, in a shape that broadcasts along each block."""
    moved = build.narrow(build.pad(totals, [(1, 0)], nothing), totals.ndim - 1, 0, totals.shape[-1])
    return build.unsqueeze(moved, totals.ndim)


def running_sum(rows: Value) -> Value:
    """Along the last axis, in the rows' dtype, which is not half precision."""
    return scan(rows, Op.ADD) if rows.dtype is dtypes.bool else RunningSum()(rows, batch_axes=rows.ndim - 1)[0]


@dataclass(frozen=True)
class RunningSum(Routine):
    """The sum of each element of a row and all before it."""

    name = "scan"

    def results(self, call: RoutineCall) -> list[ItemType]:
        return [ItemType(call.item_shape(0), call.operands[0].dtype)]

    def formula(self, call: RoutineCall) -> list[Value]:
        return [scan(call.operands[0], Op.ADD)]

    def has_template(self, call: RoutineCall, target: Target) -> bool:
        """The formula of a very short row fuses better. A few long rows would leave cores idle."""
        (length,), fills_cores = call.item_shape(0), hint(product(call.batch)) >= 4 * target.cores
        return high(length) > BLOCK and (fills_cores or hint(length) <= 2 * CHUNK)

    def fallback(self, call: RoutineCall, target: Target) -> list[Value]:
        """The pieces of a long row are summed side by side, and then each gets the total of those before it."""
        (rows,), (length,) = call.operands, call.item_shape(0)
        if high(length) <= BLOCK:
            return self.formula(call)
        pieces = running_sum(build.in_blocks(rows, CHUNK, 0))
        totals = build.reshape(build.narrow(pieces, rows.ndim, CHUNK - 1, 1), pieces.shape[:-1])
        return [build.joined_blocks(_before_each_block(running_sum(totals), 0) + pieces, length)]

    def gradient(self, call: RoutineCall, results: Sequence[Value], position: int, g: Value) -> list[Value]:
        last = [g.ndim - 1]
        return [build.flip(running_sum(build.flip(g, last)), last)]
