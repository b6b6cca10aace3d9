"""Lets a product on Hopper also sum its first operand, as the gradients of a layer's weight and bias do.

The operand is in shared memory anyway, and warps that would be idle add it up.
"""

from __future__ import annotations

from dataclasses import replace

from lazygrad.graph import index
from lazygrad.graph.dtypes import float32
from lazygrad.graph.index import Expr
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target
from lazygrad.schedule import terms
from lazygrad.schedule.fusion.align import sums_columns
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, Store, count, extents, spread
from lazygrad.schedule.lowering.lower import LoopProgram
from lazygrad.schedule.terms import Term
from lazygrad.schedule.tuning.operands import product_operands
from lazygrad.schedule.tuning.tiling import WGMMA

NARROWEST_TILE = min(tiling.columns for tiling in WGMMA)


def sum_rows_in_products(program: LoopProgram, target: Target) -> LoopProgram:
    if not target.has_wgmma:
        return program
    loops: list[Loop] = []
    hosts: dict[object, int] = {}  # where the products are, by their first operand
    for loop in program.loops:
        if sums_columns(loop):
            position = hosts.pop(_matrix(loop.stores[0].value.args[0], loop.outer, loop.inner), None)
            if position is not None and _has_a_part_for_each_tile(loops[position], loop):
                loops[position] = _with_sums(loops[position], loop)
                continue
        elif _can_sum(loop):
            operand = product_operands(loop)[0]
            hosts[_matrix(terms.cast(operand.term, float32), operand.free, operand.summed)] = len(loops)
        loops.append(loop)
    return replace(program, loops=tuple(loops))


def _can_sum(loop: Loop) -> bool:
    if loop.kind is not Kind.CONTRACT or loop.roles.batch or not loop.find(Op.CONTRACT):
        return False
    a, b = product_operands(loop)
    return a.term.dtype.is_half and a.matrix is not None and b.matrix is not None and not a.matrix.along_sum


def _matrix(term: Term, rows: tuple[Expr, ...], summed: tuple[Expr, ...]) -> object:
    """The same for the same elements, however a loop names its variables."""
    row, k = index.loop("row", count(rows)), index.loop("k", count(summed))
    return terms.Rewriter(spread(rows, row) | spread(summed, k)).term(term), row, k


def _has_a_part_for_each_tile(product: Loop, sums: Loop) -> bool:
    columns = count(product.roles.columns)
    return isinstance(columns, int) and product.parts * index.ceildiv(columns, NARROWEST_TILE) <= sums.parts


def _with_sums(product: Loop, sums: Loop) -> Loop:
    assert sums.part
    ((buffer, offset, _),), rows = sums.stores, product.roles.rows
    renamed = spread(sums.outer, index.flatten(rows, extents(rows))) | {sums.part: index.loop("share", sums.parts)}
    total = Term.of(terms.ROW_SUM, [product_operands(product)[0].term], renamed[sums.part], float32)
    return replace(product, stores=(*product.stores, Store(buffer, index.substitute(offset, renamed), total)))
