"""How the result of a product reaches memory: where it is rounded, and which way its stores run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lazygrad.graph import dtypes
from lazygrad.graph.index import Expr
from lazygrad.graph.ops import Op
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Loop, bulk, pace
from lazygrad.schedule.terms import Term
from lazygrad.schedule.tuning.operands import COPY_BYTES, run_length

MAX_COLUMN_TERMS = 2


class Runs(NamedTuple):
    """The neighbouring elements of a result that one thread stores."""

    down: bool  # they lie in one column, and not in one row
    length: int


class Rounding(NamedTuple):
    """A product's rounding to half precision, if the rest of the epilogue reads the product only through that."""

    term: Term
    column_terms: tuple[Term, ...]  # all else that goes into it, such as a bias. Each is the same for all rows.


def result_runs(loop: Loop, rows: Sequence[Expr], columns: Sequence[Expr]) -> Runs:
    """The runs of its widest store, for a tile with those axes."""
    stores = (store for store in loop.stores if store.value.op != terms.ROW_SUM)
    offset = max(stores, key=lambda store: store.buffer.dtype.itemsize).offset
    down = pace(offset, rows[-1]) < pace(offset, columns[-1])
    widest = max((buffer.dtype.itemsize for buffer, _ in bulk(loop)), default=4)
    most = min(max(COPY_BYTES // widest, 4), 8)
    return Runs(down, run_length(offset, rows if down else columns, most))


def rounding(loop: Loop) -> Rounding | None:
    """Follow the product's readers, as long as each has only one, to a cast."""
    (term,) = loop.find(Op.CONTRACT)
    stored, others = {store.value for store in loop.stores}, list[Term]()
    while term.dtype is dtypes.float32:
        readers = [x for x in loop.terms if term in x.sources]
        if term in stored or len(readers) != 1:
            return None
        others += [x for x in readers[0].args if x is not term and x.op not in (Op.CONST, Op.PARAM)]
        term = readers[0]
    if term.op is not Op.CAST or not term.dtype.is_half or len(others) > MAX_COLUMN_TERMS:
        return None
    if any(x.dtype is not dtypes.float32 for x in others) or not terms.variables(others).isdisjoint(loop.roles.rows):
        return None
    return Rounding(term, tuple(dict.fromkeys(others)))
