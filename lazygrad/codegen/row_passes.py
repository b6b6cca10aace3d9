"""A reducing loop taken apart for its templates: a pass along the row for each level of dependence."""

from __future__ import annotations

from typing import NamedTuple

from lazygrad.graph import index
from lazygrad.graph.ops import Op
from lazygrad.schedule.loop import Loop, Store
from lazygrad.schedule.terms import Term


class RowPass(NamedTuple):
    """One pass along a row: the reductions that it accumulates, and the elements that it can store."""

    reductions: list[Term]
    stores: list[Store]


def row_passes(loop: Loop) -> tuple[list[RowPass], list[Store]]:
    """The passes of a reducing loop, and the stores that it makes once for each row."""
    after: dict[Term, int] = {}  # how many passes must be complete
    for term in loop.terms:
        after[term] = max((after[x] for x in term.sources), default=0) + (term.op is Op.REDUCE)
    per_row = [store for store in loop.stores if index.variables(store.offset).isdisjoint(loop.inner)]
    passes = [
        RowPass(
            [term for term in loop.find(Op.REDUCE) if after[term] == done + 1],
            [store for store in loop.stores if store not in per_row and after[store.value] == done],
        )
        for done in range(max(after.values()) + 1)
    ]
    return [row_pass for row_pass in passes if row_pass.reductions or row_pass.stores], per_row
