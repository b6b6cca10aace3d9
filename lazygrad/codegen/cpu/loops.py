"""Elementwise loops, reductions and scatters on a CPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.ir import Reg
from lazygrad.codegen.point import Point, Sweep, sweeps
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.build import identity
from lazygrad.graph.index import Expr, Index, ceildiv, typical
from lazygrad.schedule.loop import Loop, count, runs_along_rows
from lazygrad.schedule.terms import Conditions

TASK_WORK = 1 << 17  # points times terms: some tens of microseconds, which hides the cost of handing a task out


def vectors(
    b: Writer, name: str, extent: Index, lanes: int, stop: Index | None = None
) -> Iterator[tuple[Index, Conditions]]:
    """Writes a vector loop over `range(stop)`, and a masked tail. The caller writes each body when it is yielded."""
    stop = extent if stop is None else stop
    if index.high(stop) >= lanes:
        with b.loop(
            name, extent // lanes if index.low(extent) >= lanes else ceildiv(extent, lanes), stop // lanes
        ) as i:
            yield i * lanes + b.lane(lanes), ()
    if not index.divides(lanes, stop):
        with b.when(b.holds((stop % lanes - 1,))):
            yield stop // lanes * lanes + b.lane(lanes), (stop % lanes - 1 - b.lane(lanes),)


def _nest(point: Point, variables: Sequence[Expr], lanes: int) -> Iterator[Point]:
    """Loops over the variables, with vectors along the last."""
    b = point.writer
    if not variables:
        yield point
    elif len(variables) == 1:
        for i, mask in vectors(b, "j", variables[0].extent, lanes):
            yield point.at(variables, i, mask)
    else:
        with b.loop("i", variables[0].extent) as i:
            yield from _nest(point.at(variables[:1], i), variables[1:], lanes)


def _tasks(b: Writer, variables: Sequence[Expr], lanes: int, points: int) -> Iterator[Point]:
    """As `_nest`, shared out among tasks of about that many points."""
    whole = next(n for n in range(len(variables) + 1) if typical(count(variables[n:])) <= max(points, 1))
    if whole == 0 and isinstance(count(variables), int):
        yield from _nest(Point(b), variables, lanes)
        return
    *above, cut = variables[: max(whole, 1)]
    below = variables[len(above) + 1 :]
    unit = 1 if below else lanes
    chunk = max(points // typical(count(below)) // unit, 1)
    units = ceildiv(cut.extent, unit)
    if isinstance(units, int):
        chunk = -(-units // -(-units // chunk))  # equal shares
    chunks = ceildiv(units, chunk)
    block, _ = b.launch(count(above) * chunks)
    point, first = Point(b).at(above, block // chunks), block % chunks * chunk
    if below:
        with b.loop("i", chunk, index.minimum(cut.extent - first, chunk)) as i:
            yield from _nest(point.at([cut], b.name(b.index(first + i), cut.extent)), below, lanes)
        return
    with b.loop("j", chunk, index.minimum(cut.extent // lanes - first, chunk)) as j:
        yield point.at([cut], (first + j) * lanes + b.lane(lanes))
    if not index.divides(lanes, cut.extent):
        with b.when(b.holds((block % chunks + 1 - chunks, cut.extent % lanes - 1))):
            tail = cut.extent // lanes * lanes + b.lane(lanes)
            yield point.at([cut], tail, (cut.extent - 1 - tail,))


def _lanes(b: Writer, variables: Sequence[Expr], registers: int) -> int:
    """As many as fill that many registers with float32, but no more than the innermost variable can use."""
    lanes, extent = b.target.vector_bytes // 4, index.high(variables[-1].extent) if variables else 1
    while registers > 1 and (
        index.divides(2 * lanes, variables[-1].extent) or typical(variables[-1].extent) > 32 * lanes
    ):
        lanes, registers = 2 * lanes, registers // 2
    return min(lanes, 1 << (extent - 1).bit_length())


def _points(loop: Loop) -> int:
    return TASK_WORK // (len(loop.terms) * typical(count(loop.inner)))


def write_map(b: Writer, loop: Loop) -> None:
    for point in _tasks(b, loop.outer, _lanes(b, loop.outer, 1), _points(loop)):
        point.store(loop.stores)


def write_reduce(b: Writer, loop: Loop) -> None:
    """Vectors run along the rows if those are contiguous, and otherwise each lane takes a row of its own."""
    passes, per_row = sweeps(loop)
    registers = 4 if len(loop.terms) < 16 else 2  # independent sums hide the latency of an addition
    along = runs_along_rows(loop) or not loop.outer
    inner, outer = (_lanes(b, loop.inner, registers), 1) if along else (1, _lanes(b, loop.outer, registers))
    for row in _tasks(b, loop.outer, outer, _points(loop)):
        for sweep in passes:
            _sweep(row, loop, sweep, inner, max(inner, outer))
        row.store(per_row)


def _sweep(row: Point, loop: Loop, sweep: Sweep, inner_lanes: int, lanes: int) -> None:
    b = row.writer
    totals = {x: b.variable("total", b.const(identity(x.attr, x.dtype), x.dtype, lanes)) for x in sweep.reductions}
    for point in _nest(row, loop.inner, inner_lanes):
        for term, total in totals.items():
            value = b.select(
                b.holds(point.mask[len(row.mask) :]), point.value(term.args[0]), identity(term.attr, term.dtype)
            )
            b.assign(total, compute(b, term.attr, (b.read(total), value), term.dtype))
        point.store(sweep.stores)
    for term, total in totals.items():
        row.given[term] = _across_lanes(b, term.attr, b.read(total)) if inner_lanes > 1 else b.read(total)


def _across_lanes(b: Writer, combine: str, x: Reg) -> Reg:
    while x.lanes > 1:
        halves = [b.shuffle(x, x, range(start, start + x.lanes // 2)) for start in (0, x.lanes // 2)]
        x = compute(b, combine, halves, x.dtype)
    return x


def write_scatter(b: Writer, loop: Loop) -> None:
    """Writes that may collide are made by one thread, in order."""
    along = [x for x in loop.outer if index.stride(loop.stores[0].offset, x) == 1][:1]
    if not loop.inner:
        points = _tasks(b, [x for x in loop.outer if x not in along] + along, _lanes(b, along, 1), _points(loop))
    else:
        tasks = _tasks(b, [x for x in loop.outer if x not in along], 1, _points(loop) // typical(count(along)))
        points = (point for task in tasks for point in _nest(task, [*loop.inner, *along], _lanes(b, along, 1)))
    for point in points:
        point.scatter(loop)
