"""Elimination in registers, written out for a tiny matrix. A lane of a vector, or a thread, takes a whole matrix."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from lazygrad.codegen.cpu.loops import choose_lanes
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.ir import Reg
from lazygrad.codegen.items import Items
from lazygrad.codegen.matrices.crew import minus_product, points
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes
from lazygrad.graph.ops import Op
from lazygrad.schedule.loop import Loop

Rows = list[list[Reg]]


def _matrices(b: Writer, loop: Loop) -> Iterator[tuple[Items, ElementEmitter, list[Rows]]]:
    items, lanes = Items(loop), 1 if b.target.is_gpu else choose_lanes(b, loop.outer, 1)
    shapes = items.operand_shapes
    for item in points(b, loop.outer, lanes, 4 * shapes[0][0] ** 3):
        operands = [
            [[items.read(item, n, [i, j]) for j in range(width)] for i in range(height)]
            for n, (height, width) in enumerate(shapes)
        ]
        yield items, item, operands


def _give(items: Items, item: ElementEmitter, rows: Rows) -> None:
    for i, row in enumerate(rows):
        for j, x in enumerate(row):
            items.write(item, [i, j], {0: x})


def _transposed(rows: Rows) -> Rows:
    return [list(column) for column in zip(*rows, strict=True)]


def substituted(triangle: Sequence[Sequence[Reg]], rows: Rows, unit: bool) -> Rows:
    """The solution of a lower triangular system."""
    solved: Rows = []
    for i, row in enumerate(rows):
        for factor, earlier in zip(triangle[i], solved, strict=False):
            row = [minus_product(x, factor, y) for x, y in zip(row, earlier, strict=True)]
        solved.append(row if unit else [x / triangle[i][i] for x in row])
    return solved


def _substituted_back(triangle: Sequence[Sequence[Reg]], rows: Rows, unit: bool) -> Rows:
    return substituted([row[::-1] for row in triangle[::-1]], rows[::-1], unit)[::-1]


def _eliminate(b: Writer, rows: Rows, steps: int, pivoting: bool) -> list[Reg]:
    """Turn the rows into L and U, and return the pivots' rows."""
    pivots = []
    for k in range(steps):
        place, largest = b.const(k, dtypes.int32), b.op(Op.ABS, rows[k][k])
        candidates, own = range(k + 1, len(rows)) if pivoting else (), rows[k]
        for i in candidates:
            size = b.op(Op.ABS, rows[i][k])
            place, largest = b.select(size > largest, i, place), b.select(size > largest, size, largest)
        for i in candidates:
            is_chosen = b.op(Op.EQ, place, i)
            rows[k] = [b.select(is_chosen, x, y) for x, y in zip(rows[i], rows[k], strict=True)]
            rows[i] = [b.select(is_chosen, x, y) for x, y in zip(own, rows[i], strict=True)]
        pivot = rows[k][k]
        divisor = b.select(b.op(Op.EQ, pivot, 0), 1, pivot)
        for row in rows[k + 1 :]:
            head, row[k] = row[k], row[k] / divisor
            for j in range(k + 1, len(row)):
                less = minus_product(row[j], row[k], rows[k][j])
                # A column that repeats the pivot's must become exactly zero, or rounding would hide it.
                row[j] = b.select(b.op(Op.EQ, rows[k][j], divisor), row[j] - head, less) if j < steps else less
        pivots.append(place)
    return pivots


def write_substitution(b: Writer, loop: Loop) -> None:
    for items, item, (triangle, rows) in _matrices(b, loop):
        routine: Any = items.routine
        _give(items, item, (_substituted_back if routine.upper else substituted)(triangle, rows, routine.unit))


def write_cholesky(b: Writer, loop: Loop) -> None:
    for items, item, (columns,) in _matrices(b, loop):
        for j, column in enumerate(columns):
            for earlier in columns[:j]:
                column[j:] = [minus_product(x, y, earlier[j]) for x, y in zip(column[j:], earlier[j:], strict=True)]
            root = b.op(Op.SQRT, column[j])
            column[:] = [*[b.const(0, root.dtype)] * j, root, *(x / root for x in column[j + 1 :])]
        _give(items, item, columns)


def write_lu(b: Writer, loop: Loop) -> None:
    for items, item, (columns,) in _matrices(b, loop):
        routine: Any = items.routine
        rows = _transposed(columns)
        for k, place in enumerate(_eliminate(b, rows, len(columns), routine.pivoting)):
            items.write(item, [k], {1: place})
        _give(items, item, _transposed(rows))


def write_system(b: Writer, loop: Loop) -> None:
    for items, item, (matrix, sides) in _matrices(b, loop):
        size, rows = len(matrix), [left + right for left, right in zip(matrix, sides, strict=True)]
        _eliminate(b, rows, size, pivoting=True)
        _give(items, item, _substituted_back([row[:size] for row in rows], [row[size:] for row in rows], unit=False))
        for k in range(size):
            items.write(item, [k], {1: rows[k][k]})
