"""Elementwise loops, reductions and scatters for blocks of threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from lazygrad.codegen import ir
from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.builder import Lanes
from lazygrad.codegen.point import Point, Sweep, sweeps
from lazygrad.codegen.product import typical
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.build import identity
from lazygrad.graph.index import Expr, Index, ceildiv
from lazygrad.graph.ops import Op
from lazygrad.schedule.loop import Loop, count, runs_along_rows
from lazygrad.schedule.terms import Term
from lazygrad.settings import settings

MAX_HELD = 32  # elements of a row that one thread keeps in registers between passes


def _block_size(b: Writer, wanted: int = 256) -> int:
    return min(wanted, 1 << b.target.max_threads.bit_length() - 1)


def _lanes(loop: Loop, variables: Sequence[Expr]) -> int:
    """Enough neighbours for a 16-byte access, if the innermost variable divides into them."""
    most = min(16 // min(buffer.dtype.itemsize for buffer, _ in loop.places[:2]), 8)
    return next(
        n for n in (8, 4, 2, 1) if n == 1 or (n <= most and variables and index.divides(n, variables[-1].extent))
    )


def _threads(b: Writer, variables: Sequence[Expr], lanes: int) -> Iterator[Point]:
    """A thread for each `lanes` points."""
    items, threads = count(variables) // lanes, _block_size(b)
    block, thread = b.launch(ceildiv(items, threads), threads)
    item = block * threads + thread
    with b.when(b.holds((items - 1 - item,))):
        yield Point(b).at(variables, b.name(b.index(item), items) * lanes + b.lane(lanes))


def write_map(b: Writer, loop: Loop) -> None:
    busy = typical(count(loop.outer)) >= 128 * b.target.cores  # a small loop is better spread over more threads
    for point in _threads(b, loop.outer, _lanes(loop, loop.outer) if busy else 1):
        point.store(loop.stores)


def write_scatter(b: Writer, loop: Loop) -> None:
    """Colliding additions are atomic. Where they cannot be, or their order must be fixed, one thread makes them."""
    (store,) = loop.stores
    itemsize = store.buffer.dtype.itemsize
    atomic = loop.combine is Op.ADD and (itemsize == 4 or (itemsize == 8 and b.target.atomics64))
    if loop.inner and (settings.numerics.deterministic or not (atomic or loop.combine is None)):
        for point in _threads(b, loop.outer, 1):
            with b.loop("j", count(loop.inner)) as j:
                point.at(loop.inner, j).scatter(loop)
        return
    variables = sorted(loop.inner + loop.outer, key=lambda x: index.stride(store.offset, x) == 1)
    for point in _threads(b, variables, 1 if loop.inner else _lanes(loop, variables)):
        if loop.inner and atomic:
            point.write(store, point.value(store.value), atomic_add=True)
        else:
            point.scatter(loop)


@dataclass
class _Team:
    """The threads that share one row. They lie `spacing` apart in the block."""

    size: int
    spacing: int
    lanes: int
    member: Index = 0
    thread: Index = 0


def _choose_team(b: Writer, loop: Loop) -> tuple[_Team, int]:
    """The team, and the size of the block. Neighbouring threads read neighbouring memory."""
    rows, width = typical(count(loop.outer)), typical(count(loop.inner))
    if b.target.emulates_threads:
        return _Team(1, 1, _lanes(loop, loop.inner) if runs_along_rows(loop) else 1), 16 if rows >= 64 else 1
    if not runs_along_rows(loop) and loop.outer:
        threads = _block_size(b)
        size = min(threads // min(32, 1 << (rows - 1).bit_length()), 1 << (width - 1).bit_length())
        size = 1 if rows >= 1024 * b.target.cores else size
        return _Team(size, threads // size, 1), threads
    lanes = _lanes(loop, loop.inner)
    each = 16 if rows >= 8 * b.target.cores else 4
    size = min(1 << (-(-width // max(each, lanes)) - 1).bit_length(), _block_size(b, 512))
    size = max(size, min(32, 1 << (-(-width // lanes) - 1).bit_length()))
    return _Team(size, 1, lanes), max(size, _block_size(b, 128))


def write_reduce(b: Writer, loop: Loop) -> None:
    passes, per_row = sweeps(loop)
    team, threads = _choose_team(b, loop)
    rows, teams = count(loop.outer), threads // team.size
    block, team.thread = b.launch(ceildiv(rows, teams), threads)
    team.member = team.thread // team.spacing % team.size
    place = block * teams + (team.thread // team.size if team.spacing == 1 else team.thread % team.spacing)
    # Threads past the last row repeat it, because every thread must reach the barriers.
    row = Point(b).at(loop.outer, b.name(b.index(index.minimum(place, rows - 1)), rows))
    for sweep in passes:
        _sweep(row, loop, sweep, team, rows - 1 - place)
    with b.when(b.holds((rows - 1 - place, -team.member)) if per_row else None):
        row.store(per_row)


def _steps(b: Writer, steps: Index, lanes: int) -> Iterator[Index]:
    """A short row is written out, so that later passes find its elements in registers."""
    if isinstance(steps, int) and steps * lanes <= MAX_HELD and steps <= 4:
        yield from range(steps)
    else:
        with b.loop("j", steps) as step:
            yield step


def _sweep(row: Point, loop: Loop, sweep: Sweep, team: _Team, is_real: Index) -> None:
    b, width = row.writer, count(loop.inner)
    totals = {x: b.variable("total", b.const(identity(x.attr, x.dtype), x.dtype)) for x in sweep.reductions}
    for step in _steps(b, ceildiv(width // team.lanes, team.size), team.lanes):
        column = (step * team.size + team.member) * team.lanes + b.lane(team.lanes)
        point = row.at(loop.inner, column, (width - 1 - column,))
        for term, total in totals.items():
            value = point.value(term.args[0])
            parts = value if isinstance(value, Lanes) else [value] * team.lanes
            part = reduce(lambda x, y: compute(b, term.attr, (x, y), term.dtype), parts)  # noqa: B023
            part = b.select(b.holds(point.mask), part, identity(term.attr, term.dtype))
            b.assign(total, compute(b, term.attr, (b.read(total), part), term.dtype))
        values = [point.value(store.value) for store in sweep.stores]
        point.mask += (is_real,)
        for store, value in zip(sweep.stores, values, strict=True):
            point.write(store, value)
    for term, total in totals.items():
        row.given[term] = _across_team(b, term, b.read(total), team)


def _across_team(b: Writer, term: Term, value: ir.Reg, team: _Team) -> ir.Reg:
    """Every member gets the result: by shuffles within a warp, and by shared memory beyond it."""

    def combined(x: ir.Reg, y: ir.Reg) -> ir.Reg:
        return compute(b, term.attr, (x, y), term.dtype)

    together = min(team.size, b.target.warp) if team.spacing == 1 and b.target.warp else 1
    for distance in (1 << bit for bit in range(together.bit_length() - 1)):
        value = combined(value, b.here(ir.EXCHANGE, value, distance))
    groups, threads = team.size // together, b.launch_size[1]
    if groups == 1:
        return value
    name = f"partial_{term.dtype.name}"
    known = (x for x in b.arrays if x.name == name)
    shared = next(known, None) or b.array(name, term.dtype, "shared", threads // together)
    slot, first = team.thread // together, (team.thread - team.member * team.spacing) // together
    b.store(shared, slot, value, (-(team.thread % together),))
    b.barrier()
    if groups > 16:
        with b.when(b.holds((15 - team.member,))):
            parts = [b.load(shared, slot + n * team.spacing) for n in range(0, groups, 16)]
            b.store(shared, slot, reduce(combined, parts))
        b.barrier()
    value = reduce(combined, [b.load(shared, first + n * team.spacing) for n in range(min(groups, 16))])
    b.barrier()  # the next reduction writes to the same memory
    return value
