"""Lets a GPU's kernel for attention's gradients store that of the scores, which a learned bias needs.

Otherwise its reader would compute it anew, from two products that are stored whole and in float32.
"""

from __future__ import annotations

from dataclasses import replace

from lazygrad.graph import index
from lazygrad.graph.index import Expr, Index
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target
from lazygrad.schedule import terms
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, Store, count, extents, in_memory_order, spread
from lazygrad.schedule.lowering.lower import LoopProgram
from lazygrad.schedule.terms import Buffer, Term


def store_score_gradients(program: LoopProgram, target: Target) -> LoopProgram:
    """It runs before fusion, when each loop has one store. Fusion then drops the products that nothing reads."""
    hosts: dict[frozenset[Buffer], Loop] = {}  # by what their scores read. The keys' gradient is preferred.
    for loop in program.loops if target.runs_threads else ():
        if loop.kind is Kind.ATTENTION and loop.find(Op.CONTRACT) and len(scores := loop.find(Op.SCORES)) == 2:
            operands = frozenset(x.buffer for x in terms.accesses(scores))
            if operands not in hosts or _axes(loop, scores[0])[0] in loop.inner:
                hosts[operands] = loop
    if not hosts:
        return program
    products = {x.writes[0]: x for x in program.loops if x.kind is Kind.CONTRACT and len(x.inner) == 1}
    loops = list(program.loops)
    for reader in (x for x in program.loops if x.traits.is_plain_nest):
        loads = {x: products[x.attr.buffer] for x in reader.find(terms.LOAD) if x.attr.buffer in products}
        operands = frozenset(buffer for product in loads.values() for buffer in product.reads)
        if operands in hosts and _share(loops, hosts[operands], reader, loads, _is_rounded(reader, program)):
            del hosts[operands]
    return replace(program, loops=tuple(loops))


def _is_rounded(loop: Loop, program: LoopProgram, reach: int = 3) -> bool:
    """Whether all that follows from the loop's result passes through half precision, within a few loops."""
    result = loop.writes[0]
    if result.dtype.is_half or result in program.outputs or not reach:
        return result.dtype.is_half

    def rounds(reader: Loop) -> bool:
        casts = {x for x in reader.terms if x.op is Op.CAST and x.dtype.is_half}
        unrounded = terms.walk([x.value for x in reader.stores], casts)
        is_used = result in reader.updated or any(x.op == terms.LOAD and x.attr.buffer is result for x in unrounded)
        return not is_used or _is_rounded(reader, program, reach - 1)

    return all(rounds(x) for x in program.loops if result in x.reads)


def _axes(host: Loop, scores: Term) -> tuple[Expr, Expr]:
    """The variables of the scores' first and second operand."""
    (row,), (key,) = host.roles.rows, host.inner
    return (key, row) if key in terms.variables(scores.args[:1]) else (row, key)


def _position(host: Loop, scores: Term, load: Term, product: Loop) -> dict[Expr, Index] | None:
    """Where in the host's variables the load reads, if the product has the same elements as the scores."""
    axes, (stored,) = (*host.roles.batch, *_axes(host, scores)), product.find(Op.CONTRACT)
    if load.attr.mask or extents((*product.outer, *product.inner)) != extents((*axes, scores.attr)):
        return None
    rename = terms.Rewriter(dict(zip((*product.outer, *product.inner), (*axes, scores.attr), strict=True)))
    if tuple(map(rename.term, stored.args)) != scores.args:
        return None
    offset = load.attr.offset
    own = in_memory_order([x for x in index.variables(offset) if x.kind == "loop"], [offset])
    if extents(own) == extents(axes) and index.flatten(own, extents(own)) == offset:
        return dict(zip(axes, own, strict=True))  # a division by a size that changes might not be simplified
    return spread(axes, offset)


def _share(loops: list[Loop], host: Loop, reader: Loop, loads: dict[Term, Loop], may_round: bool) -> bool:
    """Let the host store what the reader computes from the loads of both products, if it has that at hand.

    If it may, it rounds that as it does the weights for its own sums, which halves the traffic.
    """
    scores = host.find(Op.SCORES)
    twins = {
        x: (load, at) for x in scores for load, product in loads.items() if (at := _position(host, x, load, product))
    }
    if len(twins) < 2 or twins[scores[0]][1] != twins[scores[1]][1]:
        return False
    first, last = loops.index(reader), loops.index(host)
    if any(not set(x.writes).isdisjoint(host.reads) for x in loops[first:last]):
        return False  # the host would have to run before what it reads is written
    in_reader = terms.Rewriter(twins[scores[0]][1])
    in_reader.copies.update({x: load for x, (load, _) in twins.items()})
    weights, values = host.find(Op.CONTRACT)[0].args
    of_both = (x for x in reversed(terms.walk([weights], scores)) if set(scores) <= set(terms.walk([x], scores)))
    points = (*host.roles.batch, *host.roles.rows, *host.inner)
    place = index.flatten(points, extents(points))
    for value in (y for x in of_both for y in (terms.cast(x, values.dtype), x) if in_reader.term(y) in reader.terms):
        stored = terms.cast(value, values.dtype) if may_round else value
        buffer, rewriter = Buffer(f"{host.writes[0]}_scores", stored.dtype, count(points)), terms.Rewriter({})
        rewriter.copies[in_reader.term(value)] = terms.cast(terms.load(buffer, in_reader.index(place)), value.dtype)
        relieved = replace(reader, stores=tuple(x._replace(value=rewriter.term(x.value)) for x in reader.stores))
        if loads.keys().isdisjoint(relieved.terms):
            loops[first] = relieved
            loops.remove(host)
            loops.insert(min(first, last), replace(host, stores=(*host.stores, Store(buffer, place, stored))))
            return True
    return False
