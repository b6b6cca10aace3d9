"""A contraction seen as a batch of matrix products, for the GEMM templates."""

from __future__ import annotations

import copy
from typing import NamedTuple

from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.builder import Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Index, ceildiv
from lazygrad.graph.ops import Op
from lazygrad.schedule.loop import Loop, count
from lazygrad.schedule.terms import ROW_SUM, Conditions
from lazygrad.schedule.tuning.grouped import ProductSizes, typical_sizes
from lazygrad.schedule.tuning.operands import Operand, product_operands


def fetch(operand: Operand, batch: ElementEmitter, free: Index, summed: Index, dtype: DType) -> Val:
    """An element of an operand. Past the end of the summed axis it is 0, and past the end of the free one anything."""
    b, inside = batch.writer, (batch.index(operand.length) - 1 - summed,)
    point = batch.at(operand.free, free, (count(operand.free) - 1 - free,)).at(operand.summed, summed, inside)
    return b.select(b.holds(inside), compute(b, Op.CAST, [point.value(operand.term)], dtype), 0)


class Tile(NamedTuple):
    """The part of the result that a block computes."""

    batch: ElementEmitter
    top: Index
    left: Index


class Product:
    """A batch of products: `a` is `m` by `k`, and `b` is `n` by `k`. The parts of a split sum count as batches.

    A tile's rows end at `bottom`, and its sums have `length` terms. Those are `m` and `k`, unless the product is
    grouped (`grouped.py`). Then they are at most that, and the tile's `batch` gives their values.
    """

    is_grouped = False

    def __init__(self, loop: Loop) -> None:
        (self.term,) = loop.find(Op.CONTRACT)
        self.loop, self.dtype = loop, self.term.dtype
        self.batch = (loop.part, *loop.roles.batch) if loop.part else loop.roles.batch
        self.row_sums = [store for store in loop.stores if store.value.op == ROW_SUM]
        self.stores = [store for store in loop.stores if store not in self.row_sums]
        self.a, self.b = product_operands(loop)
        self.batches, self.m, self.n, self.k = map(count, (self.batch, *loop.roles[1:], loop.inner))
        self.bottom, self.length, self.sizes = self.m, self.k, typical_sizes(loop)

    @property
    def is_in_runs(self) -> bool:
        """Whether threads can copy the tiles of both operands 16 bytes at a time."""
        return self.a.is_in_runs and self.b.is_in_runs

    def grid(self, rows: int, columns: int) -> tuple[Index, Index, Index]:
        """How many tiles of that size there are: in the batch, down and across."""
        return self.batches, ceildiv(self.m, rows), ceildiv(self.n, columns)

    def tile(self, b: Writer, number: Index, rows: int, columns: int) -> Tile:
        which, down, across = index.unflatten(number, self.grid(rows, columns))
        return Tile(ElementEmitter(b).at(self.batch, which), down * rows, across * columns)

    def launch(self, b: Writer, rows: int, columns: int, threads: int = 1) -> tuple[Tile, Index]:
        """Launch a block for each tile, and give the tile and the number of the thread."""
        block, thread = b.launch(index.product(self.grid(rows, columns)), threads)
        return self.tile(b, block, rows, columns), thread

    def swapped(self) -> Product:
        """The same product, seen as its transpose."""
        other = copy.copy(self)
        other.a, other.b, other.m, other.n = self.b, self.a, self.n, self.m
        other.bottom, other.sizes = self.n, self.sizes._replace(m=self.sizes.n, n=self.sizes.m)
        return other

    def tuned_for(self, sizes: ProductSizes) -> Product:
        other = copy.copy(self)
        other.sizes = sizes
        return other

    def steps(self, depth: int) -> Index:
        """How many tiles of that depth each part sums. The last may run past the end of the sum."""
        return ceildiv(self.k, depth * self.loop.parts)

    def steps_taken(self, batch: ElementEmitter, depth: int) -> Index:
        """How many of those steps one tile needs."""
        return ceildiv(batch.index(self.length), depth * self.loop.parts)

    def first_step(self, batch: ElementEmitter, depth: int) -> Index:
        return batch.index(self.loop.part or 0) * self.steps(depth)

    def place(self, batch: ElementEmitter, row: Index, column: Index, mask: Conditions | None = None) -> ElementEmitter:
        """The emitter for an element of the result. By default its mask is the matrix's edges."""
        mask = (batch.index(self.bottom) - 1 - row, self.n - 1 - column) if mask is None else mask
        return batch.at(self.a.free, row, mask).at(self.b.free, column)

    def finish(self, point: ElementEmitter, result: Val) -> None:
        """Do the fused work on these elements, and store."""
        point.give(self.term, result)
        point.store(self.stores)
