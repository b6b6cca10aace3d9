"""The cost model of a GPU's matrix product. It picks the template, the tile, and how many parts share the sum.

Costs are in cycles of a multiprocessor, and were fitted on an H100.
"""

from __future__ import annotations

from typing import NamedTuple

from lazygrad.graph import dtypes
from lazygrad.graph.index import typical
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target
from lazygrad.schedule.loop import Loop, count
from lazygrad.schedule.operands import product_operands

PADDING = 4  # of a row in the plain template's shared memory, so that a transposing store spreads over the banks
MIN_TF32_FLOPS = 1 << 27  # a smaller product gains nothing for the digits that it would lose
LAUNCH_CYCLES = 4000
MEMORY_BYTES = 14  # that a multiprocessor moves in a cycle while all are busy


class Tiling(NamedTuple):
    """`own` is the share of a thread in the "plain" template, of a warp in "mma" and of a warpgroup in "wgmma"."""

    template: str
    rows: int  # of a block's tile
    columns: int
    depth: int
    own_rows: int
    own_columns: int
    paired: bool = False  # two blocks with the same columns each load half of them for both

    @property
    def owners(self) -> tuple[int, int]:
        return self.rows // self.own_rows, self.columns // self.own_columns

    @property
    def threads(self) -> int:
        down, across = self.owners
        return 384 if self.template == "wgmma" else down * across * (32 if self.template == "mma" else 1)

    @property
    def alternates(self) -> bool:
        """Whether each warpgroup takes whole tiles in turn, so that one multiplies during the other's epilogue."""
        return self.template == "wgmma" and self.own_rows == self.rows


def _tilings(template: str, *sizes: tuple[int, int, int, int, int]) -> list[Tiling]:
    return [Tiling(template, *size) for size in sizes]


PLAIN = _tilings(
    "plain",
    (128, 128, 16, 8, 8),
    (128, 128, 8, 8, 8),
    (128, 64, 16, 8, 4),
    (64, 64, 16, 4, 4),
    (128, 32, 16, 4, 4),
    (32, 32, 32, 2, 2),
    (16, 16, 16, 2, 2),
)
MMA = _tilings("mma", (128, 128, 32, 64, 32), (128, 64, 32, 64, 32), (64, 64, 32, 32, 32), (32, 32, 32, 16, 16))
TF32 = [t._replace(depth=16) if t.rows > 64 else t for t in MMA]
WGMMA = _tilings(
    "wgmma",
    *((128, columns, 64, 64, columns) for columns in (256, 192, 128, 64)),
    *((256, columns, 64, 128, columns) for columns in (128, 64)),
    *((rows, columns, 64, rows, columns) for rows, columns in ((128, 128), (128, 64), (64, 256), (64, 192), (64, 64))),
)


class _Problem(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    epilogue: int  # terms
    gathered: tuple[bool, bool]  # for each operand: threads copy it, and not the copy engine


def _candidates(loop: Loop, target: Target) -> list[Tiling]:
    operands = a, b = product_operands(loop)
    if a.term.dtype.is_half and target.has_wgmma and all(x.matrix or x.is_in_runs for x in operands):
        pairs = [t._replace(paired=True) for t in WGMMA if t.columns % 128 == 0 and a.matrix and b.matrix]
        m = count(loop.roles.rows)
        return WGMMA + [t for t in pairs if isinstance(m, int) and -(-m // t.rows) % 2 == 0]
    if a.term.dtype.is_half and target.has_mma:
        return MMA
    may_round = any(term.attr for term in loop.find(Op.CONTRACT))
    if a.term.dtype is dtypes.float32 and may_round and typical(loop.flops) >= MIN_TF32_FLOPS:
        return TF32
    itemsize, room = dtypes.widened(a.term.dtype).itemsize, min(target.shared_bytes, 48 << 10)
    fitting = (t for t in PLAIN if 2 * t.depth * (t.rows + t.columns + 2 * PADDING) * itemsize <= room)
    return [t for t in fitting if t.threads <= target.max_threads]


def _cycles(t: Tiling, p: _Problem, parts: int, target: Target) -> float:
    tiles = parts * p.batches * -(-p.m // t.rows) * -(-p.n // t.columns)
    waves, steps, area = -(-tiles // target.cores), -(-p.k // (t.depth * parts)), t.rows * t.columns
    epilogue = area * (p.epilogue + 8) / 128
    if t.template == "wgmma":
        lines = t.rows * (1 + p.gathered[0] / 2) + t.columns * (1 + p.gathered[1] / 2) / (1 + t.paired)
        busy = min(tiles / target.cores, 1)  # they share L2, and a lone block is bound by its own port
        main = steps * (max(area / 32, lines * max(2.8 * busy, 2), 160) + lines / 8 + 8 * t.paired)
        if t.alternates:
            return waves * max(main, (main + 1.5 * epilogue) / 2) + 1.5 * epilogue + 1000 * t.paired
        return waves * (main + epilogue + 300) + 1000 * t.paired
    if t.template == "mma":
        step = t.depth * (area + 64 * (t.rows + t.columns)) / 1500
    else:  # a thread pays for its multiplications and its loads
        step = t.depth * t.threads / 128 * (t.own_rows * t.own_columns + 2 * (t.own_rows + t.own_columns))
    return steps * max(waves * (step + 40), -(-waves // 4) * (step + 900)) + waves * epilogue  # a step waits for memory


def _problem(loop: Loop) -> _Problem:
    a, b = product_operands(loop)
    sizes = [typical(count(variables)) for variables in (*loop.roles, loop.inner)]
    gathered = (not a.matrix, not b.matrix) if a.term.dtype.is_half else (True, True)
    return _Problem(*sizes, len(loop.terms), gathered)  # type: ignore[call-arg, arg-type]


def choose_tiling(loop: Loop, target: Target) -> Tiling:
    problem = _problem(loop)
    return min(_candidates(loop, target), key=lambda t: _cycles(t, problem, loop.parts, target))


def choose_parts(loop: Loop, target: Target) -> int:
    """More than one where the tiles alone would leave multiprocessors idle. Their results take a second kernel."""
    problem = _problem(loop)
    elements = problem.batches * problem.m * problem.n
    if problem.k < 256 or elements > 4 * 128 * 256 * target.cores:
        return 1

    def cycles(t: Tiling, parts: int) -> float:
        adding = LAUNCH_CYCLES + 4 * parts * elements / (MEMORY_BYTES * target.cores)
        return _cycles(t, problem, parts, target) + adding * (parts > 1)

    options = []
    for t in _candidates(loop, target):
        tiles, most = problem.batches * -(-problem.m // t.rows) * -(-problem.n // t.columns), problem.k // 64
        counts = {1} | {min(max(waves * target.cores // tiles, 1), most) for waves in (1, 2, 3, 4)}
        options += [(cycles(t, parts), parts) for parts in counts]
    return min(options)[1]
