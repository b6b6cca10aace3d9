"""A contraction seen as a batch of matrix products, for the GEMM templates."""

from __future__ import annotations

from dataclasses import dataclass

from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.builder import Val
from lazygrad.codegen.point import Point
from lazygrad.graph import index
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Expr, Index
from lazygrad.graph.ops import Op
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Loop, count, footprint, pace, spread
from lazygrad.schedule.terms import Conditions, Term


def typical(extent: Index) -> int:
    """A size to tune for. One that changes is taken not to stay tiny."""
    return extent if isinstance(extent, int) else max(index.hint(extent), 64)


@dataclass
class Operand:
    """One side of the product: a matrix of `free` by `summed` positions, whose elements are any term."""

    term: Term
    free: tuple[Expr, ...]
    summed: tuple[Expr, ...]

    @property
    def access(self) -> terms.Access | None:
        """The load, if the operand is nothing but an unconditional one."""
        plain = self.term.op == terms.LOAD and not self.term.attr.mask and not self.term.sources
        return self.term.attr if plain else None

    def paces(self) -> tuple[float, float]:
        """How far apart in memory neighbours lie: along the free axis, and along the summed one."""
        loads = terms.accesses([self.term])
        offset = max(loads, key=lambda x: footprint(x.buffer, x.offset)).offset if loads else 0
        return pace(offset, self.free[-1]), pace(offset, self.summed[-1])

    def stride(self, variables: tuple[Expr, ...]) -> Index | None:
        """The stride of the variables taken as one axis, if they are evenly spaced."""
        flat = index.loop("flat", count(variables))
        return self.access and index.stride(index.substitute(self.access.offset, spread(variables, flat)), flat)

    def fetch(self, batch: Point, free: Index, summed: Index, dtype: DType) -> Val:
        """The load hook. Past the end of the summed axis it gives 0; past the end of the free one, anything."""
        b, inside = batch.writer, (count(self.summed) - 1 - summed,)
        point = batch.at(self.free, free, (count(self.free) - 1 - free,)).at(self.summed, summed, inside)
        return b.select(b.holds(inside), compute(b, Op.CAST, [point.value(self.term)], dtype), 0)


class Product:
    """`a` is `m` by `k`, and `b` is `n` by `k`."""

    def __init__(self, loop: Loop) -> None:
        (self.term,) = (term for term in loop.terms if term.op is Op.CONTRACT)
        self.loop, self.dtype, self.batch = loop, self.term.dtype, loop.roles.batch
        self.a = Operand(self.term.args[0], loop.roles.rows, loop.inner)
        self.b = Operand(self.term.args[1], loop.roles.columns, loop.inner)
        self.batches, self.m, self.n, self.k = map(count, (*loop.roles, loop.inner))

    def finish(self, batch: Point, row: Index, column: Index, result: Val, mask: Conditions | None = None) -> None:
        """The epilogue hook: do the fused work on these elements, and store. The mask defaults to the edges."""
        mask = (self.m - 1 - row, self.n - 1 - column) if mask is None else mask
        point = batch.at(self.a.free, row, mask).at(self.b.free, column)
        point.given[self.term] = result
        point.store(self.loop.stores)
