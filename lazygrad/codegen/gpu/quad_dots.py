"""Dot products of half-precision vectors on tensor cores, for threads that each hold 8 neighbours of both.

Ordinary arithmetic takes two or three instructions for each product, which shows once the matrix has been loaded ahead
of its kernel's turn. `mma.sync` takes a row of its left operand, and a column of its right one, from the same *quad*
of four threads. So the diagonal of the result has each quad's own dot product, and the rest is not used.
"""

from __future__ import annotations

from lazygrad.codegen import ir
from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu import warps
from lazygrad.codegen.gpu.teams import Team
from lazygrad.codegen.gpu.tiles import zeros
from lazygrad.codegen.writer import Writer
from lazygrad.graph.dtypes import float32, int32
from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.graph.target import MMA_WARP
from lazygrad.schedule.fusion.chains import streamed_matrix
from lazygrad.schedule.loop import Loop
from lazygrad.schedule.terms import Term

LANES = 8


def quad_dots(b: Writer, loop: Loop, team: Team, sums: list[Term]) -> dict[Term, QuadDot]:
    """Those sums of a matrix times a vector that tensor cores take."""
    fits = team.lanes == LANES and team.size >= 4 and team.spacing == team.rows == 1
    if not (b.target.overlaps_kernels and fits and streamed_matrix(loop)):  # elsewhere memory hides the arithmetic
        return {}
    return {x: QuadDot(b, factors) for x in sums if (factors := _factors(x))}


def _factors(term: Term) -> list[Term] | None:
    product = term.args[0]
    if term.attr is not Op.ADD or product.op is not Op.MUL or any(x.op is not Op.CAST for x in product.args):
        return None
    first, second = (x.args[0] for x in product.args)
    return [first, second] if first.dtype.is_half and first.dtype is second.dtype else None


class QuadDot:
    """A running sum. The left operand's even words are a row of the upper half, and its odd words one of the lower."""

    def __init__(self, b: Writer, factors: list[Term]) -> None:
        self.b, self.factors = b, factors
        self.sums = zeros(b, float32, 8)  # a result for the right operand's even words, and one for its odd words

    def add(self, point: ElementEmitter) -> None:
        b = self.b
        right, left = ([b.select(b.holds(point.mask), x, 0) for x in _words(b, point.value(y))] for y in self.factors)
        for half in range(2):
            warps.multiply(b, self.factors[0].dtype, left, right[half::2], b.span(self.sums, half * 4, 4))

    def result(self, thread: Index) -> Val:
        """The quad's sum in one of its threads, and zero in the others."""
        b, quad = self.b, thread % MMA_WARP // 4
        even, odd = (b.load(self.sums, n) + b.load(self.sums, 6 + n) for n in range(2))
        own = b.select(b.holds((-(quad % 2),)), even, odd)
        return b.select(b.op(Op.EQ, b.index(thread % 4), b.index(quad // 2)), own, 0)


def _words(b: Writer, x: Val) -> list[ir.Reg]:
    """Eight half-precision numbers in pairs."""
    whole = b.let(Op.BITCAST, [b.vector(x if isinstance(x, Lanes) else [x] * LANES)], int32, LANES // 2)
    return [b.shuffle(whole, whole, [n]) for n in range(LANES // 2)]
