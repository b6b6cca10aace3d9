"""What the templates of a scan share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.ir import Reg
from lazygrad.codegen.items import Items
from lazygrad.codegen.writer import Writer
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Index
from lazygrad.graph.ops import FLOAT_ONLY, Op
from lazygrad.graph.routines.monoids import Monoid, State, Sum
from lazygrad.schedule.terms import Conditions


class Combiner:
    """A monoid on registers."""

    def __init__(self, b: Writer, monoid: Monoid, dtypes: Sequence[DType], lanes: int = 1) -> None:
        self.b, self.monoid = b, monoid
        self.nothing = [b.const(x, dtype, lanes) for x, dtype in zip(monoid.identity(dtypes), dtypes, strict=True)]

    def __call__(self, earlier: State, later: State) -> State:
        return self.monoid.combine(self._apply, earlier, later)

    def only_where(self, condition: Reg | None, state: State) -> State:
        """The state where the condition holds, and otherwise the identity."""
        return [self.b.select(condition, x, nothing) for x, nothing in zip(state, self.nothing, strict=True)]

    def _apply(self, op: Op, *args: Any) -> Reg:
        return compute(self.b, op, args, args[0].dtype) if op in FLOAT_ONLY else self.b.op(op, *args)


class Carry:
    """The state of a row so far. In a sum of floats, what an addition rounds away joins the next, as in Kahan's."""

    def __init__(self, b: Writer, items: Items, lanes: int = 1) -> None:
        self.b, self.combine = b, Combiner(b, items.routine.monoid, [x.dtype for x in items.operands], lanes)
        self.state = [b.variable("carry", x) for x in self.combine.nothing]
        is_compensated = isinstance(self.combine.monoid, Sum) and self.state[0].dtype.is_floating_point
        self.lost = b.variable("lost", self.combine.nothing[0]) if is_compensated else None

    def joined(self, later: State) -> State:
        """Its combination with a later state, which it does not keep."""
        later = later if self.lost is None else [self.b.read(self.lost) + later[0]]
        return self.combine([self.b.read(x) for x in self.state], later)

    def advance(self, later: State) -> State:
        """As `joined`, but it keeps the result."""
        b, old = self.b, [self.b.read(x) for x in self.state]
        later = later if self.lost is None else [b.read(self.lost) + later[0]]
        new = self.combine(old, later)
        for variable, x in zip(self.state, new, strict=True):
            b.assign(variable, x)
        if self.lost is not None:  # once the total is not finite, the error is NaN and must not reach it
            error = later[0] - (new[0] - old[0])
            b.assign(self.lost, b.select(b.op(Op.ABS, error) < math.inf, error, 0))
        return new


def read_state(items: Items, row: ElementEmitter, at: Index, mask: Conditions = ()) -> State:
    return [items.read(row, operand, [at], mask) for operand in range(len(items.operands))]


def scan_in_order(items: Items, row: ElementEmitter, lanes: int = 1) -> None:
    """Go along a row one element at a time. On a CPU, each lane may have a row of its own."""
    b, (length,) = row.writer, items.operand_shapes[0]
    carry = Carry(b, items, lanes)
    with b.loop("j", length) as j:
        at = length - 1 - j if items.routine.reverse else j
        items.write(row, [at], dict(enumerate(carry.advance(read_state(items, row, at)))))
