"""Keeps the digits of a long sum of floats, by moving its running total into a second one every so often."""

from __future__ import annotations

import math
from collections.abc import Mapping

from lazygrad.codegen.builder import Builder, Val
from lazygrad.codegen.ir import Reg
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.schedule.terms import Term

MAX_CHAIN = 128  # additions in a row. Each costs a float32 sum of like terms about 1e-8 of itself.


class CompensatedSum:
    """A second accumulator for each variable of `totals`, which is added to `steps` times. Short sums get none."""

    def __init__(self, b: Builder, totals: Mapping[Term, Val], steps: Index) -> None:
        self.b, self.totals = b, totals
        long = [x for x in totals if x.attr is Op.ADD and x.dtype.is_floating_point and index.high(steps) > MAX_CHAIN]
        self.carried = {
            x: b.each(lambda x: b.variable("carried", b.const(0, x.dtype, x.lanes)), totals[x]) for x in long
        }
        self.chain = b.variable("chain", b.const(0, dtypes.int32)) if long else None

    def count(self, additions: int = 1) -> None:
        """Note so many additions to each total, and move the totals over once they have had `MAX_CHAIN`."""
        if self.chain is None:
            return
        b = self.b
        b.assign(self.chain, b.read(self.chain) + additions)
        with b.when(b.op(Op.LE, MAX_CHAIN, b.read(self.chain))):
            b.assign(self.chain, b.const(0, dtypes.int32))
            for term, carried in self.carried.items():
                b.each(self._move, self.totals[term], carried)

    def _move(self, total: Reg, carried: Reg) -> Reg:
        """Add `total` to `carried`. What that rounds away stays in `total`, as in Kahan's summation."""
        b = self.b
        near, far = b.read(total), b.read(carried)
        whole = far + near
        b.assign(carried, whole)
        b.assign(total, b.select(b.op(Op.LT, b.op(Op.ABS, whole), math.inf), near - (whole - far), 0))
        return whole

    def result(self, term: Term) -> Val:
        b = self.b
        total = b.each(b.read, self.totals[term])
        return b.op(Op.ADD, b.each(b.read, self.carried[term]), total) if term in self.carried else total
