"""Elementwise loops and scatters on a CPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lazygrad.codegen.builder import Val
from lazygrad.codegen.cpu import registers
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.transposing import directions, write_square
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.index import Expr, Index, ceildiv, power_of_two, typical
from lazygrad.schedule.loop import Loop, count
from lazygrad.schedule.terms import Conditions

TASK_WORK = 1 << 17  # points times terms: some tens of microseconds, which hides the cost of handing a task out
BLOCK = 64  # lines of a transposing task
SCATTERED = 8  # elements of a scatter that are computed at once
MAX_TRANSPOSING_TERMS = 24  # they are written out for each line of a square


def vectors(
    b: Writer, name: str, extent: Index, lanes: int, stop: Index | None = None
) -> Iterator[tuple[Index, Conditions]]:
    """Writes a vector loop over `range(stop)`, and a masked tail. The caller writes each body when it is yielded."""
    stop = extent if stop is None else stop
    if index.high(stop) >= lanes:
        most = extent // lanes if index.low(extent) >= lanes else ceildiv(extent, lanes)
        with b.loop(name, most, stop // lanes) as i:
            yield i * lanes + b.lane(lanes), ()
    if not index.divides(lanes, stop):
        with b.when(b.holds((stop % lanes - 1,))):
            yield stop // lanes * lanes + b.lane(lanes), (stop % lanes - 1 - b.lane(lanes),)


def nest(point: ElementEmitter, variables: Sequence[Expr], lanes: int) -> Iterator[ElementEmitter]:
    """Loops over the variables, with vectors along the last."""
    b = point.writer
    if not variables:
        yield point
    elif len(variables) == 1:
        for i, mask in vectors(b, "j", variables[0].extent, lanes):
            yield point.at(variables, i, mask)
    else:
        with b.loop("i", variables[0].extent) as i:
            yield from nest(point.at(variables[:1], i), variables[1:], lanes)


def tasks(b: Writer, variables: Sequence[Expr], lanes: int, points: int) -> Iterator[ElementEmitter]:
    """As `nest`, shared out among tasks of about that many points."""
    whole = next(n for n in range(len(variables) + 1) if typical(count(variables[n:])) <= max(points, 1))
    if whole == 0 and isinstance(count(variables), int):
        yield from nest(ElementEmitter(b), variables, lanes)
        return
    *above, cut = variables[: max(whole, 1)]
    below = variables[len(above) + 1 :]
    unit = 1 if below else lanes
    chunk = max(points // typical(count(below)) // unit, 1)
    units = ceildiv(cut.extent, unit)
    if isinstance(units, int):
        chunk = ceildiv(units, ceildiv(units, chunk))  # equal shares
    chunks = ceildiv(units, chunk)
    block, _ = b.launch(count(above) * chunks)
    point, first = ElementEmitter(b).at(above, block // chunks), block % chunks * chunk
    if below:
        with b.loop("i", chunk, index.minimum(cut.extent - first, chunk)) as i:
            yield from nest(point.at([cut], b.name(b.index(first + i), cut.extent)), below, lanes)
        return
    with b.loop("j", chunk, index.minimum(cut.extent // lanes - first, chunk)) as j:
        yield point.at([cut], (first + j) * lanes + b.lane(lanes))
    if not index.divides(lanes, cut.extent):
        with b.when(b.holds((block % chunks + 1 - chunks, cut.extent % lanes - 1))):
            tail = cut.extent // lanes * lanes + b.lane(lanes)
            yield point.at([cut], tail, (cut.extent - 1 - tail,))


def choose_lanes(b: Writer, variables: Sequence[Expr], most: int) -> int:
    """The width of a vector: up to `most` registers of float32, but no more than the innermost variable can use."""
    lanes, extent = b.target.vector_bytes // 4, index.high(variables[-1].extent) if variables else 1
    while most > 1 and (index.divides(2 * lanes, variables[-1].extent) or typical(variables[-1].extent) > 32 * lanes):
        lanes, most = 2 * lanes, most // 2
    return min(lanes, power_of_two(extent))


def task_points(loop: Loop) -> int:
    """How many points of the outer variables make a task of about `TASK_WORK`."""
    return TASK_WORK // (len(loop.terms) * typical(count(loop.inner)))


def _write_transposing(b: Writer, loop: Loop, across: Expr, down: Expr) -> None:
    """A map that transposes. A task has a block whose lines stay in cache until all their elements are used."""
    lanes, others = min(b.target.vector_bytes // 4, 8), [x for x in loop.outer if x not in (across, down)]
    grid = count(others), ceildiv(down.extent, BLOCK), ceildiv(across.extent, 4 * BLOCK)
    other, y, x = index.unflatten(b.launch(index.product(grid))[0], grid)
    start, top, left = ElementEmitter(b).at(others, other), y * BLOCK, x * 4 * BLOCK

    def squares(name: str, variable: Expr, first: Index, most: int) -> Iterator[tuple[Index, Conditions]]:
        stop = index.minimum(variable.extent - first, most)
        if index.divides(lanes, variable.extent):
            stop = stop // lanes * lanes  # the same number, in a form that shows that there is no tail
        for place, mask in vectors(b, name, most, lanes, stop):
            yield first + place, mask

    def lines(fixed: Expr, place: Index, mask: Conditions, other: ElementEmitter) -> list[ElementEmitter]:
        return [other.at([fixed], b.at_lane(place, n), tuple(b.at_lane(x, n) for x in mask)) for n in range(lanes)]

    def transposed(square: list[Val], length: int) -> list[Val]:
        return registers.transposed(b, [b.splat(x, lanes) for x in square])

    for column, column_mask in squares("j", across, left, 4 * BLOCK):
        for row, row_mask in squares("i", down, top, BLOCK):
            rows = lines(down, row, row_mask, start.at([across], column, column_mask))
            columns = lines(across, column, column_mask, start.at([down], row, row_mask))
            write_square(loop, down, rows, columns, transposed)


def write_map(b: Writer, loop: Loop) -> None:
    sides = list(directions(loop))
    if len(sides) == 2 and len(loop.terms) <= MAX_TRANSPOSING_TERMS and typical(count(loop.outer)) >= BLOCK * BLOCK:
        return _write_transposing(b, loop, *sides)
    for point in tasks(b, loop.outer, choose_lanes(b, loop.outer, 1), task_points(loop)):
        point.store(loop.stores)


def _write_scattered_lanes(b: Writer, loop: Loop) -> None:
    """A scatter of single elements. Their places and values are computed as vectors, and written one by one."""
    (store,), (*rows, last) = loop.stores, loop.inner
    for row in (x for task in tasks(b, loop.outer, 1, task_points(loop)) for x in nest(task, rows, 1)):
        with b.loop("j", ceildiv(last.extent, SCATTERED), last.extent // SCATTERED) as j:
            point = row.at([last], j * SCATTERED + b.lane(SCATTERED))
            found = [b.splat(x, SCATTERED) for x in (b.index(point.index(store.offset)), point.value(store.value))]
            for lane in range(SCATTERED):
                offset, value = (b.shuffle(x, x, [lane]) for x in found)
                one = store._replace(offset=b.name(offset, store.buffer.numel))
                ElementEmitter(b, given={store.value: value}).scatter(replace(loop, stores=(one,)))
        if not index.divides(SCATTERED, last.extent):
            with b.loop("j", SCATTERED, last.extent % SCATTERED) as j:
                row.at([last], b.guarded(last.extent // SCATTERED * SCATTERED + j, last.extent)).scatter(loop)


def write_scatter(b: Writer, loop: Loop) -> None:
    """Writes that may collide are made by one thread, in order."""
    along = [x for x in loop.outer if index.stride(loop.stores[0].offset, x) == 1][:1]
    others, lanes = [x for x in loop.outer if x not in along], choose_lanes(b, along, 1)
    if loop.inner and not along and typical(loop.inner[-1].extent) >= SCATTERED:
        return _write_scattered_lanes(b, loop)
    if not loop.inner:
        points = tasks(b, others + along, lanes, task_points(loop))
    else:
        starts = tasks(b, others, 1, task_points(loop) // typical(count(along)))
        points = (point for task in starts for point in nest(task, [*loop.inner, *along], lanes))
    for point in points:
        point.scatter(loop)
