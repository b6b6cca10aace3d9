"""The least that a kernel must move and compute, for its rates and its place on a roofline."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from lazygrad.graph.index import Expr, evaluate, variables
from lazygrad.graph.ops import Op
from lazygrad.schedule.fusion.collectives import is_collective
from lazygrad.schedule.loop import Loop, count
from lazygrad.schedule.terms import COLUMN_SUM, INDEX, INSIDE, LOAD, Buffer, Place, Term

_NO_ARITHMETIC = (LOAD, INDEX, INSIDE, Op.CONST, Op.PARAM)


class Cost(NamedTuple):
    nbytes: int
    flops: int


def cost(loop: Loop, sizes: Mapping[Expr, int]) -> Cost:
    if loop.members:
        return Cost(*map(sum, zip(*(cost(member, sizes) for member in loop.members), strict=True)))
    if is_collective(loop):
        return Cost(evaluate(loop.nbytes, sizes), 0)
    loads, stores = {x.place for x in loop.loads}, {x.place for x in loop.stores}
    return Cost(_bytes(loop, loads, sizes) + _bytes(loop, stores, sizes), _flops(loop, sizes))


def _flops(loop: Loop, sizes: Mapping[Expr, int]) -> int:
    """A term counts once for each point of the variables that it depends on, so what follows a sum is cheap."""
    if loop.traits.is_product:
        return evaluate(loop.flops, sizes)
    for result in (x.attr for x in loop.find(Op.ROUTINE) if x.attr.routine.is_heavy):
        return evaluate(2 * count(loop.outer + loop.inner) * result.shape[-1], sizes)  # each element, for each column
    total, depends = 0, dict[Term, set[Expr]]()
    for term in loop.terms:
        summed = loop.inner if term.op is Op.REDUCE else loop.outer if term.op == COLUMN_SUM else ()
        own = set(summed).union(*map(variables, term.indices), *(depends[x] for x in term.sources))
        if term.op not in _NO_ARITHMETIC:
            total += evaluate(count([x for x in loop.outer + loop.inner if x in own]), sizes)
        depends[term] = own.difference(summed)
    return total + evaluate(count(loop.outer + loop.inner), sizes) * (loop.combine is not None)


def _bytes(loop: Loop, places: set[Place], sizes: Mapping[Expr, int]) -> int:
    """Each element counts once, and only if it is touched: an embedding reads a few rows of its table."""
    touched: Counter[Buffer] = Counter()
    for buffer, offset in places:
        moving = [x for x in variables(offset) if x.kind != "size"]
        is_computed = any(x.kind != "loop" for x in moving)
        touched[buffer] += evaluate(count(loop.outer + loop.inner if is_computed else moving), sizes)
    return sum(min(points, evaluate(x.numel, sizes)) * x.dtype.itemsize for x, points in touched.items())
