"""Copies an operand of a large product into aligned rows, where Hopper's copy engine could not read it as it lies.

So it does where neither axis of an operand is contiguous, as when a layer reads a flattened channels-last image.
Fusion usually folds the copy into the kernel that makes the operand.
"""

from __future__ import annotations

from dataclasses import replace

from lazygrad.graph import index
from lazygrad.graph.index import Expr, hint
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target
from lazygrad.graph.value import Origin
from lazygrad.schedule import terms
from lazygrad.schedule.fusion.forwarding import has_single_query
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, Store, count, extents, spread
from lazygrad.schedule.lowering.lower import LoopProgram
from lazygrad.schedule.terms import Buffer, Term
from lazygrad.schedule.tuning.grouped import typical_sizes
from lazygrad.schedule.tuning.operands import (
    COPY_BYTES,
    Operand,
    attention_operands,
    product_operands,
    score_operands,
    value_operand,
)
from lazygrad.schedule.tuning.tiling import suits_wgmma, uses_tf32

MIN_FLOPS = 1 << 29  # below this, the copy's launch costs more than the faster product saves
MIN_REREAD_FLOPS = 1 << 25  # but a smaller product gains too, if it fetches an operand often and slowly
MIN_REREADING = 64  # rows or columns of the other operand
MIN_LONG_SUM = 256
SECTOR_BYTES = 32  # the least that a load fetches


def stage_operands(program: LoopProgram, target: Target) -> LoopProgram:
    if not target.has_wgmma:
        return program
    staging = _Staging()
    for loop in program.loops:
        is_large = loop.traits.is_product and not has_single_query(loop) and hint(loop.flops) >= MIN_FLOPS
        if loop.kind is Kind.CONTRACT:
            unsuited = _unsuited(loop) if is_large or _has_long_sum(loop) else []
            loop = staging.with_copies(loop, unsuited + _scattered(loop))
        elif is_large:
            loop = staging.attention(loop)
        staging.loops.append(loop)
    return replace(program, loops=tuple(staging.loops))


def _unsuited(loop: Loop) -> list[Operand]:
    """The operands of a product that keep it from wgmma, if copies would mend that."""
    operands = product_operands(loop)
    unsuited = [x for x in operands if not suits_wgmma(x)]
    on_tensor_cores = operands[0].term.dtype.is_half or uses_tf32(loop)
    return unsuited if on_tensor_cores and all(map(_is_worth_copying, unsuited)) else []


def _has_long_sum(loop: Loop) -> bool:
    """Whether a product in half precision would spend many steps on loading single elements."""
    _, m, n, k = typical_sizes(loop)
    is_large = hint(loop.flops) >= MIN_REREAD_FLOPS and min(m, n) >= MIN_REREADING and k >= MIN_LONG_SUM
    return is_large and product_operands(loop)[0].term.dtype.is_half


def _scattered(loop: Loop) -> list[Operand]:
    """The operands of which several tiles would each fetch a sector for every element."""
    if hint(loop.flops) < MIN_REREAD_FLOPS:
        return []
    a, b = product_operands(loop)
    reread = (x for x, other in ((a, b), (b, a)) if hint(count(other.free)) >= MIN_REREADING)
    return [x for x in reread if min(x.paces()) * x.term.dtype.itemsize >= SECTOR_BYTES and _is_worth_copying(x)]


def _is_worth_copying(operand: Operand) -> bool:
    """Whether a copy is no larger than its sources. One of an image's windows would hold each element many times."""
    elements = hint(count(operand.free + operand.summed))
    return elements <= sum(hint(x.buffer.numel) for x in terms.accesses([operand.term]))


def _rewritten(loop: Loop, rewriter: terms.Rewriter) -> Loop:
    return replace(loop, stores=tuple(x._replace(value=rewriter.term(x.value)) for x in loop.stores))


def _with_args(term: Term, args: list[Term]) -> Term:
    return Term.of(term.op, args, term.attr, term.dtype)


class _Staging:
    """A copy replaces a term only as that one operand. A broadcast term may also be the other operand, or a bias."""

    def __init__(self) -> None:
        self.loops: list[Loop] = []
        self.copies: dict[tuple[Term, tuple[Expr, ...]], Buffer] = {}

    def with_copies(self, loop: Loop, operands: list[Operand]) -> Loop:
        copies = {}
        for x in dict.fromkeys(operands):
            along_sum = x.along_sum or (uses_tf32(loop) and hint(loop.flops) >= MIN_FLOPS)  # as wgmma needs then
            lines, line = (x.free, x.summed) if along_sum else (x.summed, x.free)
            copies[x] = self.copy(loop, x.term, lines, line)
        if not copies:
            return loop
        (product,), rewriter = loop.find(Op.CONTRACT), terms.Rewriter({})
        rewriter.copies[product] = _with_args(product, [copies.get(x, x.term) for x in product_operands(loop)])
        return _rewritten(loop, rewriter)

    def attention(self, loop: Loop) -> Loop:
        unsuited = (x for x in attention_operands(loop) if not (x.matrix and x.matrix.along_sum))
        copies = {x: self.copy(loop, x.term, x.free, x.summed) for x in unsuited if x.term.dtype.is_half}
        rewriter = terms.Rewriter({})
        for scores in loop.find(Op.SCORES):
            own, other = score_operands(loop, scores)
            operands = (own, other) if own.term is scores.args[0] else (other, own)
            rewriter.copies[scores] = _with_args(scores, [copies.get(x, x.term) for x in operands])
        for mix in loop.find(Op.CONTRACT, Op.ATTENTION):
            args, values = list(map(rewriter.term, mix.args)), value_operand(loop, mix)
            if values in copies:
                args[1] = terms.Rewriter({values.summed[0]: loop.roles.columns[0]}).term(copies[values])
            rewriter.copies[mix] = _with_args(mix, args)
        return _rewritten(loop, rewriter)

    def copy(self, loop: Loop, term: Term, lines: tuple[Expr, ...], line: tuple[Expr, ...]) -> Term:
        """A load from an aligned copy of the term. `lines` count its rows, and `line` runs along each."""
        lines = (*(x for x in loop.roles.batch if x in terms.variables([term])), *lines)
        unit = COPY_BYTES // term.dtype.itemsize
        pitch = index.ceildiv(count(line), unit) * unit
        outer = index.loop("i0", count(lines)), index.loop("i1", count(line))
        flat = terms.Rewriter(spread(lines, outer[0]) | spread(line, outer[1])).term(term)
        if (flat, outer) not in self.copies:
            self.copies[flat, outer] = buffer = Buffer(f"aligned{len(self.copies)}", term.dtype, count(lines) * pitch)
            store, origin = Store(buffer, outer[0] * pitch + outer[1], flat), Origin("align", loop.origins[0].step)
            self.loops.append(Loop(Kind.MAP, outer, (), (store,), (origin,)))
        place = index.flatten(lines, extents(lines)) * pitch + index.flatten(line, extents(line))
        return terms.load(self.copies[flat, outer], place)
