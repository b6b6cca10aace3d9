"""Maps whose memory runs in two directions. They work on squares, which they turn in registers."""

from __future__ import annotations

from collections.abc import Callable

from lazygrad.codegen.builder import Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.graph import index
from lazygrad.graph.index import Expr, typical
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Loop, bulk
from lazygrad.schedule.terms import Place


def directions(loop: Loop) -> dict[Expr, list[Place]]:
    """The variables along which some of the bulk of its memory is contiguous, and those places."""
    found: dict[Expr, list[Place]] = {}
    for buffer, offset in bulk(loop):
        for x in loop.outer:
            if index.stride(offset, x) == 1 and typical(x.extent) >= 8:
                found.setdefault(x, []).append((buffer, offset))
    return found


def write_square(
    loop: Loop,
    down: Expr,
    rows: list[ElementEmitter],
    columns: list[ElementEmitter],
    transposed: Callable[[list[Val], int], list[Val]],
) -> None:
    """Compute along the rows, but load and store along the columns whatever is contiguous along `down`."""
    for load in loop.find(terms.LOAD):
        if index.stride(load.attr.offset, down) == 1 and not load.sources:
            for row, value in zip(rows, transposed([x.value(load) for x in columns], len(rows)), strict=True):
                row.give(load, value)
    for store, values in [(store, [row.value(store.value) for row in rows]) for store in loop.stores]:
        is_turned = index.stride(store.offset, down) == 1
        points, lines = (columns, transposed(values, len(columns))) if is_turned else (rows, values)
        for point, value in zip(points, lines, strict=True):
            point.write(store, value)
