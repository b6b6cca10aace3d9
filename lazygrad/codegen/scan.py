"""What the templates of a running sum share."""

from __future__ import annotations

import math

from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.ir import Reg
from lazygrad.codegen.items import Items
from lazygrad.codegen.writer import Writer
from lazygrad.graph.dtypes import DType
from lazygrad.graph.ops import Op


class RunningTotal:
    """The sum of a row so far. For floats, what an addition rounds away joins the next, as in Kahan's summation."""

    def __init__(self, b: Writer, dtype: DType, lanes: int = 1) -> None:
        self.b, self.total = b, b.variable("total", b.const(0, dtype, lanes))
        self.lost = b.variable("lost", b.const(0, dtype, lanes)) if dtype.is_floating_point else None

    def plus(self, x: Reg) -> Reg:
        """The total with `x` added, which it does not keep."""
        return self.b.read(self.total) + (x if self.lost is None else self.b.read(self.lost) + x)

    def add(self, x: Reg) -> None:
        b, old = self.b, self.b.read(self.total)
        x = x if self.lost is None else b.read(self.lost) + x
        b.assign(self.total, new := old + x)
        if self.lost is not None:  # once the total is not finite, the error is NaN and must not reach it
            error = x - (new - old)
            b.assign(self.lost, b.select(b.op(Op.ABS, error) < math.inf, error, 0))


def sum_in_order(items: Items, row: ElementEmitter, lanes: int = 1) -> None:
    """Go along a row one element at a time. On a CPU, each lane may have a row of its own."""
    b, ((length,),) = row.writer, items.operand_shapes
    total = RunningTotal(b, items.operands[0].dtype, lanes)
    with b.loop("j", length) as j:
        x = items.read(row, 0, [j])
        items.write(row, [j], {0: total.plus(x)})
        total.add(x)
