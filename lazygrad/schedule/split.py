"""Splits a long reduction or contraction in two where it has too little parallel work: partial results, then a sum."""

from __future__ import annotations

from dataclasses import replace

from lazygrad.graph import index
from lazygrad.graph.build import identity
from lazygrad.graph.index import Index, hint
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Loop, Store, count, extents, runs_along_rows
from lazygrad.schedule.lower import Program
from lazygrad.schedule.terms import Buffer, Conditions, Term


def split_reductions(program: Program, target: Target) -> Program:
    loops = []
    for loop in program.loops:
        while loop.kind in ("reduce", "contract") and (parts := _parts(loop, target)) > 1:
            partial, loop = _split(loop, parts)
            loops.append(partial)
        loops.append(loop)
    return replace(program, loops=tuple(loops))


def _parts(loop: Loop, target: Target) -> int:
    rows, width = hint(count(loop.outer)), hint(count(loop.inner))
    if loop.kind == "contract":
        tiles = -(-rows // (64 * 64 if target.is_gpu else 256 * 256))
        return min(width // 512, 4 * target.cores // tiles) if width > 4096 and tiles <= target.cores else 1
    if runs_along_rows(loop):
        if target.is_gpu:
            return min(width // 4096, 8 * target.cores // rows) if width > 16384 and rows < target.cores else 1
        # A very long row is split whatever the parallelism, since one accumulator would lose digits.
        return width // 32768 if width > 1 << 20 or (width > 1 << 17 and rows < 4 * target.cores) else 1
    if width <= 512:
        return 1
    return min(width // 128, max(512 * target.cores // rows, width // 4096)) if target.is_gpu else width // 256


def _cut(extent: Index, parts: int) -> tuple[int, Index]:
    """How many chunks, and their length. Chunks that fit exactly need no mask."""
    if isinstance(extent, int):
        parts = min(parts, extent)
        exact = [n for n in range(max(parts // 2, 2), parts + 1) if extent % n == 0]
        if exact:
            best = max(exact, key=lambda n: (extent // n % 64 == 0, n))
            return best, extent // best
    return parts, index.ceildiv(extent, parts)


def _split(loop: Loop, parts: int) -> tuple[Loop, Loop]:
    moved, inner = [], list(loop.inner)
    while len(inner) > 1 and hint(inner[0].extent) <= parts:
        parts //= hint(inner[0].extent)
        moved.append(inner.pop(0))
    taken = [index.loop(f"p{position}", x.extent) for position, x in enumerate(moved)]
    values: dict[index.Expr, Index] = dict(zip(moved, taken, strict=True))
    guard: Conditions = ()
    if parts > 1:
        whole, (parts, length) = inner[0], _cut(inner[0].extent, parts)
        taken.append(index.loop(f"p{len(moved)}", parts))
        inner[0] = index.loop("chunk", length)
        values[whole] = taken[-1] * length + inner[0]
        guard = terms.undecided([whole.extent - 1 - values[whole]])

    ((buffer, offset, value),) = loop.stores
    combine = value.attr or Op.ADD
    rewriter = terms.Rewriter(values, lambda buffer, offset, mask: terms.load(buffer, offset, mask + guard))
    operands = [
        terms.select(terms.inside(guard), rewriter.term(x), terms.constant(identity(combine, x.dtype), x.dtype))
        for x in value.args
    ]
    partials = Buffer(f"{buffer.name}p", buffer.dtype, buffer.numel * count(taken))
    place = index.flatten(taken, extents(taken)) * buffer.numel + offset
    first = replace(
        loop,
        outer=(*taken, *loop.outer),
        inner=tuple(inner),
        stores=(Store(partials, place, Term.of(value.op, operands, value.attr, value.dtype)),),
        roles=loop.roles._replace(batch=(*taken, *loop.roles.batch)),
    )
    part = index.loop("r", count(taken))
    total = Term.of(Op.REDUCE, [terms.load(partials, part * buffer.numel + offset)], combine, value.dtype)
    return first, Loop("reduce", loop.outer, (part,), (Store(buffer, offset, total),), loop.names)
