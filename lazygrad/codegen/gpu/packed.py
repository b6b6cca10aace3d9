"""A few rows times a packed matrix on a GPU. A team of threads passes along a few of its lines at once.

A thread takes a *run* of each line, which is 16 bytes of codes with one scale. It reads the rows' elements once for
all its lines, and spends three instructions on each code.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.gpu.loops import block_size
from lazygrad.codegen.gpu.teams import Team, across_team
from lazygrad.codegen.ir import Reg
from lazygrad.codegen.packed import Line, PackedOperands, add_product
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.dtypes import float32
from lazygrad.graph.index import Index, ceildiv, power_of_two, round_up
from lazygrad.graph.ops import Op
from lazygrad.schedule.loop import Loop

RUN = 4  # words
MAX_LINES = 4  # of a team
MAX_STEPS = 2  # runs of each line that a thread loads before it uses any
MAX_WHOLE_STEPS = 4  # likewise, if that is the whole line
MAX_TEAM = 128
RESIDENT = 640  # threads of a multiprocessor. That leaves each the registers for all its loads.
FEW_BLOCKS = 2  # of a multiprocessor
MAX_HELD_WORDS = 3 << 20  # of matrices that fit in the registers of a GPU, beside other kernels
FILLING = 256  # threads for each multiprocessor. With fewer, each gets less to do.


class _Share(NamedTuple):
    """What a thread loads at a time, and who it shares its lines with."""

    team: Team
    lines: int  # of each matrix
    steps: int


def _choose_share(b: Writer, operands: PackedOperands) -> _Share:
    runs, n, target = index.typical(operands.words) // RUN, index.typical(operands.n), b.target
    if target.emulates_threads:
        return _Share(Team(1, 16 if n >= 64 else 1), 1, 1)
    lines = (MAX_LINES if operands.height <= 2 else 2) // operands.matrices
    if share := _whole_lines(b, operands, lines):
        return share
    steps = MAX_STEPS if operands.height == 1 else 1
    while lines * steps > 1 and n * runs < FILLING * target.cores * lines * steps:
        lines, steps = (lines, steps // 2) if steps > 1 else (lines // 2, 1)
    if runs <= target.lockstep:
        size, steps = power_of_two(runs), 1
    else:
        turns = ceildiv(runs, steps * block_size(b, MAX_TEAM))
        size = round_up(ceildiv(runs, turns * steps), target.lockstep)
    return _Share(Team(size, max(block_size(b, 128) // size, 1) * size), lines, steps)


def _whole_lines(b: Writer, operands: PackedOperands, lines: int) -> _Share | None:
    """For one row and a small matrix, a share that spares long lines a loop. All loads can then precede any wait."""
    n, words, threads = operands.n, operands.words, block_size(b, MAX_TEAM)
    if not (operands.height == 1 and isinstance(n, int) and isinstance(words, int)):
        return None
    steps = ceildiv(words, RUN * threads)
    if not 1 < steps <= MAX_WHOLE_STEPS or operands.matrices * n * words > MAX_HELD_WORDS:
        return None
    lines = min(lines, MAX_LINES * MAX_STEPS // (steps * operands.matrices))
    while lines > 1 and n < FEW_BLOCKS * b.target.cores * lines:
        lines //= 2
    size = min(round_up(ceildiv(words, RUN * steps), b.target.lockstep), threads)
    return _Share(Team(size, threads // size * size), lines, steps)


def write_packed_product(b: Writer, loop: Loop) -> None:
    operands = PackedOperands(b, loop)
    team, count, steps = _choose_share(b, operands)
    grid = ceildiv(operands.n, count * team.teams), operands.tiles
    block, thread = b.launch(index.product(grid), team.threads)
    b.resident = max(RESIDENT // team.threads, 1) if b.target.has_ptx else 0
    across, tile = index.unflatten(block, grid)
    top, left, member = tile * operands.height, (across * team.teams + team.number(thread)) * count, team.member(thread)
    lines, runs = operands.lines_at([left + n for n in range(count)]), operands.words // RUN
    places = [(row, n) for row in range(operands.height) for n in range(len(lines))]
    totals = {place: b.variable("sum", b.const(0, float32)) for place in places}
    for turn in _turns(b, ceildiv(runs, steps * team.size)):
        wanted = [(turn * steps + step) * team.size + member for step in range(steps)]
        loaded = [_load(operands, lines, b.clamped(run, runs)) for run in wanted]
        if b.target.backend == "cuda":
            b.barrier("warp")  # or the assembler would put loads off until their use, and their waits would add up
        for run, runs_of_lines in zip(wanted, loaded, strict=True):
            for (row, n), part in _unscaled_sums(operands, top, runs_of_lines).items():
                before = b.read(totals[row, n])
                after = b.op(Op.FMA, part, runs_of_lines.scales[n], before)
                b.assign(totals[row, n], b.select(b.holds((runs - 1 - run,)), after, before))
    sums = across_team(b, team, thread, [(Op.ADD, b.read(x)) for x in totals.values()])
    by_matrix = [
        [x for (_, n), x in zip(places, sums, strict=True) if n // count == m] for m in range(operands.matrices)
    ]
    _give(operands, team.size, member, (top, left), by_matrix)


def _turns(b: Writer, count: Index) -> Iterator[Index]:
    """The first turn is written out if the kernel starts early, since only then can its loads precede the wait."""
    first = min(count, 1) if b.target.overlaps_kernels and isinstance(count, int) else 0
    yield from range(first)
    if count != first:
        with b.loop("j", count - first) as turn:
            yield first + turn


class _Runs(NamedTuple):
    """The same run of each of a team's lines."""

    number: Index
    words: list[Val]
    scales: list[Reg]


def _load(operands: PackedOperands, lines: list[Line], run: Index) -> _Runs:
    words = [operands.codes(line, run * RUN + operands.b.lane(RUN)) for line in lines]
    return _Runs(run, words, [operands.scales(line, run * RUN // operands.packing.words_per_group) for line in lines])


def _lane(x: Val, lane: int) -> Reg:
    """An operand that is the same all along a line is read as a scalar."""
    return x[lane] if isinstance(x, Lanes) else x


def _unscaled_sums(operands: PackedOperands, top: Index, runs: _Runs) -> dict[tuple[int, int], Reg]:
    """The sum of a run's integers times their elements, for each row and line."""
    b, per_word, sums = operands.b, operands.packing.per_word, dict[tuple[int, int], Reg]()
    for first in range(0, RUN * per_word, 8):  # eight elements of half precision are one load
        for row in range(operands.height):
            elements = operands.row(top + row, runs.number * RUN * per_word + first + b.lane(8))
            for k in range(8):
                x, (word, position) = _lane(elements, k), divmod(first + k, per_word)
                for n, words in enumerate(runs.words):
                    integer = operands.integers(_lane(words, word), position)
                    sums[row, n] = add_product(b, x, integer, sums.get((row, n)))
    return sums


def _give(
    operands: PackedOperands, members: int, member: Index, corner: tuple[Index, Index], tiles: list[list[Reg]]
) -> None:
    """The members share out the tiles' elements, so that the work after the product waits for memory only once."""
    b, (top, left), size = operands.b, corner, len(tiles[0])
    lines = size // operands.height
    for first in range(0, size, members):
        place, values = first + member, [tile[first] for tile in tiles]
        for n in range(first + 1, min(first + members, size)):
            values = [b.select(b.holds((place - n,)), tile[n], x) for tile, x in zip(tiles, values, strict=True)]
        row, line = top + place // lines, left + place % lines
        with b.when(b.holds((size - 1 - place, operands.m - 1 - row, operands.n - 1 - line))):
            operands.give(b.guarded(row, operands.m), b.guarded(line, operands.n), values)
