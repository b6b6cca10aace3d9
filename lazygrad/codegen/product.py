"""A contraction seen as a batch of matrix products, for the GEMM templates."""

from __future__ import annotations

import copy

from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.builder import Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Index, ceildiv
from lazygrad.graph.ops import Op
from lazygrad.schedule.loop import Loop, count
from lazygrad.schedule.terms import ROW_SUM, Conditions
from lazygrad.schedule.tuning.operands import Operand, product_operands


def fetch(operand: Operand, batch: ElementEmitter, free: Index, summed: Index, dtype: DType) -> Val:
    """An element of an operand. Past the end of the summed axis it is 0, and past the end of the free one anything."""
    b, inside = batch.writer, (count(operand.summed) - 1 - summed,)
    point = batch.at(operand.free, free, (count(operand.free) - 1 - free,)).at(operand.summed, summed, inside)
    return b.select(b.holds(inside), compute(b, Op.CAST, [point.value(operand.term)], dtype), 0)


class Product:
    """A batch of products: `a` is `m` by `k`, and `b` is `n` by `k`. The parts of a split sum count as batches."""

    def __init__(self, loop: Loop) -> None:
        (self.term,) = loop.find(Op.CONTRACT)
        self.loop, self.dtype = loop, self.term.dtype
        self.batch = (loop.part, *loop.roles.batch) if loop.part else loop.roles.batch
        self.row_sums = [store for store in loop.stores if store.value.op == ROW_SUM]
        self.stores = [store for store in loop.stores if store not in self.row_sums]
        self.a, self.b = product_operands(loop)
        self.batches, self.m, self.n, self.k = map(count, (self.batch, *loop.roles[1:], loop.inner))

    def swapped(self) -> Product:
        """The same product, seen as its transpose."""
        other = copy.copy(self)
        other.a, other.b, other.m, other.n = self.b, self.a, self.n, self.m
        return other

    def steps(self, depth: int) -> Index:
        """How many tiles of that depth each part sums. The last may run past the end of the sum."""
        return ceildiv(self.k, depth * self.loop.parts)

    def first_step(self, batch: ElementEmitter, depth: int) -> Index:
        return batch.index(self.loop.part or 0) * self.steps(depth)

    def place(self, batch: ElementEmitter, row: Index, column: Index, mask: Conditions | None = None) -> ElementEmitter:
        """The emitter for an element of the result. By default its mask is the matrix's edges."""
        mask = (self.m - 1 - row, self.n - 1 - column) if mask is None else mask
        return batch.at(self.a.free, row, mask).at(self.b.free, column)

    def finish(self, point: ElementEmitter, result: Val) -> None:
        """Do the fused work on these elements, and store."""
        point.give(self.term, result)
        point.store(self.stores)
