"""The loop of a grouped product, restated as the contraction that one of its tiles works on."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Expr, Index, ceildiv, hint, typical
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.grouped import GroupedRows
from lazygrad.graph.target import Target
from lazygrad.graph.value import Shape
from lazygrad.schedule import terms
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, Roles, Store, count
from lazygrad.schedule.routines import item_coordinates
from lazygrad.schedule.terms import Term


class ProductSizes(NamedTuple):
    """The sizes that a batch of products is tuned for."""

    batches: int
    m: int
    n: int
    k: int


def typical_sizes(loop: Loop) -> ProductSizes:
    return ProductSizes(*(typical(count(axis)) for axis in (*loop.roles, loop.inner)))


class Groups(NamedTuple):
    """A grouped product. A kernel gives `group` and `start` their values for each tile."""

    contraction: Loop  # over the whole of the grouped axis, with `group` as its last batch variable
    cuts_rows: bool  # the groups are of rows, and not of the summed axis
    group: Expr
    start: Expr  # of the group's part of the sum. The contraction's summed variable counts from there.
    end: Index  # of the group, which is read from memory and clamped

    def sizes(self, spread: int = 1) -> ProductSizes:
        """The sizes of a group that is `spread` times as large as the average."""
        whole, groups = typical_sizes(self.contraction), hint(self.group.extent)
        items, length = hint(count(self.contraction.roles.batch[:-1])), whole.m if self.cuts_rows else whole.k
        share = min(ceildiv(spread * length, groups), length)
        if self.cuts_rows:
            return whole._replace(batches=items * min(groups, length), m=share)
        return whole._replace(batches=items * groups, k=share)


def _rewriter(shape: Shape, *at: Index) -> terms.Rewriter:
    places = zip(item_coordinates(shape), at, strict=True)
    return terms.Rewriter({x: place for x, place in places if isinstance(x, Expr)})


def groups_of(loop: Loop, target: Target) -> Groups:
    (result,) = loop.find(Op.ROUTINE)
    routine, shapes = result.attr.routine, result.attr.operand_shapes
    cuts_rows, (*_, m, n) = isinstance(routine, GroupedRows), result.attr.shape
    k = shapes[0][1 if cuts_rows else 0]
    row, column, summed = index.loop("row", m), index.loop("column", n), index.loop("summed", k)
    group, start = index.loop("group", shapes[2][0]), index.loop("start", k + 1)
    places: list[tuple[Index, ...]] = [(start + summed, row), (start + summed, column), (group,)]
    if cuts_rows:
        places[:2] = (row, summed), (group, column, summed) if routine.transposed else (group, summed, column)
    a, b, end = (_rewriter(shape, *at).term(x) for x, shape, at in zip(result.args, shapes, places, strict=True))

    epilogue = _rewriter(result.attr.shape, *((row, column) if cuts_rows else (group, row, column)))
    tf32 = "tf32" if target.numerics.tf32_matmul and target.has_mma else None
    epilogue.copies[result] = Term.of(Op.CONTRACT, (a, b), tf32, result.dtype)
    stores = tuple(Store(x.buffer, epilogue.index(x.offset), epilogue.term(x.value)) for x in loop.stores)
    roles = Roles((*loop.outer, group), (row,), (column,))
    outer = (*roles.batch, row, column)
    contraction = replace(loop, kind=Kind.CONTRACT, outer=outer, inner=(summed,), stores=stores, roles=roles)
    last = terms.position(terms.cast(end, dtypes.int64), (m if cuts_rows else k) + 1)
    return Groups(contraction, cuts_rows, group, start, last)
