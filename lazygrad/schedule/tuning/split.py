"""Splits a long reduction or contraction in two where it has too little parallel work: partial results, then a sum."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from lazygrad.graph import index
from lazygrad.graph.build import identity
from lazygrad.graph.index import Index, hint
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target
from lazygrad.schedule import terms
from lazygrad.schedule.fusion.reshape import reshape_loop
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, Store, count, extents, runs_along_rows
from lazygrad.schedule.lowering.lower import LoopProgram
from lazygrad.schedule.terms import Buffer, Conditions, Term
from lazygrad.schedule.tuning.candidates import Contest, Judge, is_worth_measuring
from lazygrad.schedule.tuning.operands import COPY_BYTES, run_length
from lazygrad.schedule.tuning.tiling import choose_parts, rank_parts, split_key

MIN_ROWS_OF_PART = 12  # of a sum down columns on a GPU
MAX_BYTES_IN_STRIPS = 88 << 20  # beyond this, reading whole rows gains more than a second kernel costs
MAX_ADDED_IN_LINE = 16  # partial results that a map adds up, where more take a reduction


def split_reductions(program: LoopProgram, target: Target, judge: Judge | None = None) -> LoopProgram:
    def choose(loop: Loop) -> int:
        if not target.runs_threads:
            return _parts_for_cores(loop, target)
        if judge is not None and is_worth_measuring(loop):
            return _measured_parts(loop, target, judge)
        return _parts_for_threads(loop, target)

    loops = []
    for loop in program.loops:
        while loop.traits.can_split_sum and (parts := choose(loop)) > 1:
            is_shared = target.runs_threads or (not target.is_gpu and _goes_down_columns(loop))
            partial, loop = (_share if is_shared else _split)(loop, parts)
            loops.append(partial)
        loops.append(loop)
    return replace(program, loops=tuple(loops))


def _measured_parts(loop: Loop, target: Target, judge: Judge) -> int:
    counts = rank_parts(loop, target)
    if len(counts) == 1:
        return counts[0]
    candidates = [list(map(reshape_loop, _share(loop, parts) if parts > 1 else [loop])) for parts in counts]
    return counts[judge(Contest(f"parts {counts}", f"{split_key(loop)} {counts}", candidates, {}))]


def _parts_for_threads(loop: Loop, target: Target) -> int:
    rows, width = hint(count(loop.outer)), hint(count(loop.inner))
    if loop.kind is Kind.CONTRACT:
        return choose_parts(loop, target)
    for_length = width >> 20 if runs_along_rows(loop) else width >> 14  # so that no block runs for long
    if runs_along_rows(loop):
        for_cores = min(width // 4096, 8 * target.cores // rows) if width > 16384 and rows < target.cores else 1
        return max(for_cores, for_length)
    if width <= 512 or (width <= 8 * target.cores and rows * width < 1 << 20) or column_strip(loop, target):
        return 1
    # Each multiprocessor gets the same number, since a block of a kernel that reduces rows may take on a part.
    each = 8 if rows <= 64 else 4 if rows <= 256 else 2
    wanted = each * target.cores if rows <= 8192 else 8192 * target.cores // rows
    return max(min(width // MIN_ROWS_OF_PART, wanted), for_length)


def column_strip(loop: Loop, target: Target) -> int:
    """For a vector times a wide matrix: how many runs of 16 bytes of each row a block takes. Otherwise 0.

    Such strips are enough to fill the GPU, so the sum needs no parts and no second kernel.
    """
    rows, columns = hint(count(loop.inner)), hint(count(loop.outer))
    if loop.roles.batch or not any(loop.roles[1:]) or rows <= 512 or columns > 16384 or runs_along_rows(loop):
        return 0
    matrix, offset = loop.places[0]
    lanes = COPY_BYTES // matrix.dtype.itemsize
    is_in_runs = lanes in (4, 8) and run_length(offset, loop.outer, lanes) == lanes
    if not is_in_runs or rows * columns * matrix.dtype.itemsize > MAX_BYTES_IN_STRIPS:
        return 0
    return next((n for n in (8, 4) if columns // (n * lanes) >= 0.7 * target.cores), 0)


def _parts_for_cores(loop: Loop, target: Target) -> int:
    rows, width = hint(count(loop.outer)), hint(count(loop.inner))
    if loop.kind is Kind.CONTRACT:
        tiles = index.ceildiv(rows, 64 * 64 if target.is_gpu else 256 * 256)
        return min(width // 512, 4 * target.cores // tiles) if width > 4096 and tiles <= target.cores else 1
    if runs_along_rows(loop):
        # A very long row is split whatever the parallelism, so that its tasks stay short.
        chunk = 2048 if target.is_gpu else 1024 * target.vector_bytes
        return width // chunk if width > 32 * chunk or (width > 4 * chunk and rows < 4 * target.cores) else 1
    if target.is_gpu or not _goes_down_columns(loop):
        return width // 256 if width > 512 else 1
    return min(width // 16, max(4 * target.cores, width // 512))


def _goes_down_columns(loop: Loop) -> bool:
    """Whether a CPU should go through it row by row: its columns fill vectors, and are too long to walk down."""
    if loop.kind is not Kind.REDUCE or runs_along_rows(loop):
        return False
    return 16 <= hint(count(loop.outer)) <= 16384 and hint(count(loop.inner)) >= 128


def _share(loop: Loop, parts: int) -> tuple[Loop, Loop]:
    """A loop of partial sums whose template shares out the terms, and their total. It fuses as it would have."""
    ((buffer, offset, value),), part = loop.stores, index.loop("part", parts)
    partials = Buffer(f"{buffer.name}p", buffer.dtype, buffer.numel * parts)
    first = replace(loop, stores=(Store(partials, part * buffer.numel + offset, value),), part=part)
    return first, _total(loop, partials, parts)


def _total(loop: Loop, partials: Buffer, parts: Index) -> Loop:
    ((buffer, offset, value),) = loop.stores
    combine = value.attr if value.op is Op.REDUCE else Op.ADD
    if isinstance(parts, int) and parts <= MAX_ADDED_IN_LINE:
        loads = (terms.load(partials, part * buffer.numel + offset) for part in range(parts))
        total = reduce(lambda a, b: terms.operate(combine, (a, b), value.dtype), loads)
        return Loop(Kind.MAP, loop.outer, (), (Store(buffer, offset, total),), loop.origins)
    part = index.loop("r", parts)
    total = Term.of(Op.REDUCE, [terms.load(partials, part * buffer.numel + offset)], combine, value.dtype)
    return Loop(Kind.REDUCE, loop.outer, (part,), (Store(buffer, offset, total),), loop.origins)


def _cut(extent: Index, parts: int) -> tuple[int, Index]:
    """How many chunks, and their length. Chunks that fit exactly need no mask."""
    if isinstance(extent, int):
        parts = min(parts, extent)
        exact = [n for n in range(max(parts // 2, parts - (1 << 16), 2), parts + 1) if extent % n == 0]
        if exact:
            best = max(exact, key=lambda n: (extent // n % 64 == 0, n))
            return best, extent // best
    return parts, index.ceildiv(extent, parts)


def _split(loop: Loop, parts: int) -> tuple[Loop, Loop]:
    """A loop of partial sums whose parts are new outer variables, and the loop for their total."""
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
    combine = value.attr if value.op is Op.REDUCE else Op.ADD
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
    return first, _total(loop, partials, count(taken))
