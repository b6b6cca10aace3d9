"""The threads of a block that share one row of a reduction, and how they combine their results."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce

from lazygrad.codegen import ir
from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.gpu.loops import block_size, choose_lanes
from lazygrad.codegen.writer import Writer
from lazygrad.graph.dtypes import DType, float32, int32, int64
from lazygrad.graph.index import Index, ceildiv, power_of_two, round_up, typical
from lazygrad.graph.ops import Op
from lazygrad.schedule import terms
from lazygrad.schedule.fusion.chains import MAX_REPEATED, MAX_REPEATING, streamed_matrix
from lazygrad.schedule.loop import Loop, bulk, count, runs_along_rows
from lazygrad.schedule.tuning.split import column_strip

BATCH = 4  # loads along a long row that a thread starts before it uses any
MAX_SMALL_STEPS = 9  # of a thread down a small matrix, such as one of partial sums
STREAMING_THREADS = 128  # of a block that multiplies a vector
STREAMING_STEPS = 5  # loads of a line that each of them has under way
MIN_OF_BLOCK = 1024  # elements. Many blocks with fewer would take longer to start than to read their lines.
CROWDED = 1024  # such threads of a multiprocessor. More would not all find registers.


@dataclass(frozen=True)
class Team:
    """The threads that share a row.

    They lie `spacing` apart. Each takes `lanes` neighbours in a row, or one element in each of `rows` rows.
    """

    size: int
    threads: int  # of the block
    spacing: int = 1
    lanes: int = 1
    rows: int = 1

    @property
    def teams(self) -> int:
        return self.threads // self.size

    def member(self, thread: Index) -> Index:
        return thread // self.spacing % self.size

    def number(self, thread: Index) -> Index:
        return thread // self.size if self.spacing == 1 else thread % self.spacing


def choose_team(b: Writer, loop: Loop) -> Team:
    """The team for a reduction, such that neighbouring threads read neighbouring memory."""
    parts = loop.parts if loop.is_partial else 1
    rows, width = typical(count(loop.outer)), ceildiv(typical(count(loop.inner)), parts)
    if rows < b.target.cores and not isinstance(count(loop.inner), int):
        width = max(width, 1024)  # rows that grow, as under a cache of keys, get the threads that would be idle
    sums_columns = bool(loop.find(terms.COLUMN_SUM))
    along_rows = runs_along_rows(loop) or not loop.outer or sums_columns
    if b.target.emulates_threads:
        return Team(1, 16 if rows >= 64 else 1, lanes=choose_lanes(loop, loop.inner) if along_rows else 1)
    if streamed_matrix(loop):
        return _streaming(b, loop, rows, width)
    if not along_rows:
        return _down_columns(b, loop, rows, width, parts)
    lanes, are_many = choose_lanes(loop, loop.inner), rows * parts >= 8 * b.target.cores
    runs, lockstep = ceildiv(width, lanes), b.target.lockstep
    if runs <= lockstep or (are_many and width <= 1024 and b.target.warp and not sums_columns):
        size = min(power_of_two(runs), lockstep)  # which needs no barrier
    else:
        each = 16 if are_many and not sums_columns else 4
        most = block_size(b, 1024 if width > 16384 and b.target.warp and len(bulk(loop)) <= 2 else 512)
        if isinstance(points := count(loop.outer + loop.inner), int) and points <= MAX_REPEATED:
            most = block_size(b, STREAMING_THREADS)  # a product's block may have to repeat it
        size = min(round_up(ceildiv(width, max(each, lanes)), lockstep), most)
        if size > 512 and runs <= 2 * BATCH * size:  # fewer threads may do, with no batch left half empty
            size = round_up(ceildiv(runs, round_up(ceildiv(runs, size), BATCH)), lockstep)
    return Team(size, max(block_size(b, 512 if sums_columns else 128) // size, 1) * size, lanes=lanes)


def _streaming(b: Writer, loop: Loop, rows: int, width: int) -> Team:
    """Few threads with many loads each, so that a product's blocks fit on the GPU at once, beside earlier kernels'."""
    lanes, threads, lockstep = choose_lanes(loop, loop.inner), block_size(b, STREAMING_THREADS), b.target.lockstep
    runs = ceildiv(width, lanes)
    size = min(max(power_of_two(ceildiv(runs, STREAMING_STEPS)), min(power_of_two(runs), lockstep)), threads)
    if rows * size > 4 * CROWDED * b.target.cores and threads // size * width < MIN_OF_BLOCK:
        return Team(power_of_two(threads * width // MIN_OF_BLOCK // 2 + 1), threads, lanes=lanes)
    is_crowded = rows * size > CROWDED * b.target.cores and rows * width <= MAX_REPEATING
    return Team(size // 2 if is_crowded and lockstep <= size and runs <= 4 * size else size, threads, lanes=lanes)


def team_in_block(team: Team, loop: Loop, threads: int) -> Team:
    """A loop's own team in a block of another size. It adds in the same order, and so to the same bits.

    If the teams do not fill the block, the result counts a last one that is incomplete.
    """
    if team.spacing == 1:
        return replace(team, threads=round_up(threads, team.size))
    return Team(team.size, threads, spacing=threads // team.size, rows=min(choose_lanes(loop, loop.outer), 4))


def _down_columns(b: Writer, loop: Loop, rows: int, width: int, parts: int) -> Team:
    if parts == 1 and (strip := column_strip(loop, b.target)):
        threads = block_size(b, 512)
        return Team(threads // strip, threads, spacing=strip, rows=choose_lanes(loop, loop.outer))
    threads, lockstep, is_large = block_size(b), b.target.lockstep, rows * width * parts >= 1 << 20
    lanes = choose_lanes(loop, loop.outer) if is_large and rows * parts >= 64 * b.target.cores else 1
    teams = min(power_of_two(rows // lanes), lockstep if is_large else 8, threads)
    if not is_large and not any(loop.roles):  # a few blocks would each wait for one load after another
        while teams > 2 and width * teams > MAX_SMALL_STEPS * threads and rows * parts < teams * b.target.cores:
            teams //= 2
    filling = power_of_two(640 * b.target.cores * lanes // (rows * parts))  # enough threads for the whole GPU
    size = min(threads // teams, power_of_two(width // 2), filling)
    threads = min(threads, max(size * teams, 128 if rows // lanes >= 128 else lockstep))
    return Team(size, threads, spacing=threads // size, rows=lanes)


def scratch(b: Writer, dtype: DType, length: int) -> ir.Array:
    """Shared memory that each user leaves free, by ending with a barrier."""
    known = (x for x in b.arrays if x.name.startswith("partial") and x.dtype is dtype and x.length == length)
    return next(known, None) or b.array("partial", dtype, "shared", length)


def across_team(b: Writer, team: Team, thread: Index, values: list[tuple[Op, Val]]) -> list[Val]:
    """Combine each value by its operation, and give every member the results."""
    together = min(team.size, b.target.warp) if team.spacing == team.rows == 1 and b.target.warp else 1
    for distance in (1 << bit for bit in range(together.bit_length() - 1)):
        values = [(op, _combined(b, op, x, b.each(exchanged, b, x, distance))) for op, x in values]
    if team.size == together or not values:
        return [x for _, x in values]
    if together > 1:
        return _across_warps(b, team, thread, values)
    return [_through_memory(b, team, thread, op, x) for op, x in values]


def _across_warps(b: Writer, team: Team, thread: Index, values: list[tuple[Op, Val]]) -> list[Val]:
    """Combine the warps' results through shared memory.

    Each call has memory of its own, so one barrier does. In a loop, the caller needs one more for each iteration.
    """
    warp = b.target.warp
    warps, first = team.size // warp, team.number(thread) * (team.size // warp)
    arrays = [b.array("by_warp", x.dtype, "shared", team.threads // warp) for _, x in values]
    with b.when(b.holds((-(thread % warp),))):
        for array, (_, x) in zip(arrays, values, strict=True):
            b.store(array, thread // warp, x)
    b.barrier()
    loaded = (b.load(array, first + b.lane(warps)) for array in arrays)
    return [_combined(b, op, *parts) for (op, _), parts in zip(values, loaded, strict=True)]


def exchanged(b: Writer, x: ir.Reg, distance: int) -> ir.Reg:
    """`x` from the thread whose number differs by an exclusive or. Some devices exchange nothing but int32s."""
    if x.dtype.itemsize == 8:
        bits = b.bitcast(x, int64)
        low, high = (b.cast(exchanged(b, b.cast(half, int32), distance), int64) for half in (bits, bits >> 32))
        return b.bitcast(low & 0xFFFFFFFF | high << 32, x.dtype)
    if x.dtype is float32 and b.target.backend != "cuda":
        return b.bitcast(b.here(ir.EXCHANGE, b.bitcast(x, int32), distance), float32)
    return b.cast(b.here(ir.EXCHANGE, x if x.dtype is float32 else b.cast(x, int32), distance), x.dtype)


def _dtype(x: Val) -> DType:
    return x[0].dtype if isinstance(x, Lanes) else x.dtype


def _combined(b: Writer, op: Op, *values: Val) -> Val:
    return reduce(lambda x, y: compute(b, op, (x, y), _dtype(x)), values)


def _through_memory(b: Writer, team: Team, thread: Index, op: Op, value: Val) -> Val:
    """Combine a team's values in shared memory. A large team first reduces them to eight."""
    member, shared = team.member(thread), scratch(b, _dtype(value), team.threads * team.rows)

    def slot(distance: Index) -> Index:
        return (thread + distance * team.spacing) * team.rows + b.lane(team.rows)

    b.store(shared, slot(0), value)
    b.barrier()
    if team.size > 8:
        with b.when(b.holds((7 - member,))):
            b.store(shared, slot(0), _combined(b, op, *(b.load(shared, slot(n)) for n in range(0, team.size, 8))))
        b.barrier()
    left = min(team.size, 8)
    if team.rows > 1 and left > 2:  # if all members read so many vectors, shared memory would set the pace
        with b.when(b.holds((-member,))):
            b.store(shared, slot(0), _combined(b, op, *(b.load(shared, slot(n)) for n in range(left))))
        b.barrier()
        left = 1
    value = _combined(b, op, *(b.load(shared, slot(n - member)) for n in range(left)))
    b.barrier()
    return value
