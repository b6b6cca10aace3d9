"""The cost model of a GPU's matrix product. It picks the template, the tile, and how many parts share the sum.

Costs are in cycles of a multiprocessor, and were fitted on an H100.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Expr, ceildiv, high, hint, round_up, typical, variables
from lazygrad.graph.ops import Op
from lazygrad.graph.target import MMA_WARP, Target
from lazygrad.schedule import terms
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, Roles, bulk, count, pace
from lazygrad.schedule.tuning.grouped import ProductSizes, typical_sizes
from lazygrad.schedule.tuning.operands import Operand, product_operands
from lazygrad.schedule.tuning.results import result_runs, rounding

PADDING = 4  # of a row in the plain template's shared memory, so that a transposing store spreads over the banks
MIN_TF32_FLOPS = 1 << 27  # a smaller product gains nothing for the digits that it would lose
MIN_SEPARATE_ELEMENTS = 1 << 20  # of a result whose fused work may be worth a launch of its own
MIN_SPLIT_SUM = 2048  # a shorter one is not worth losing the fused epilogue for
MIN_LIMBS_FLOPS = 1 << 27  # a smaller float32 product would not repay the longer compile
MIN_SPLIT_LIMBS = 256  # terms. That template has only large tiles, so it splits shorter sums.
MIN_LARGE_PRODUCT = 1 << 16  # multiplications
MAX_DOT_ROWS = 16
LAUNCH_CYCLES = 4000
MEMORY_BYTES = 14  # that a multiprocessor moves in a cycle while all are busy
MEASURED_TILES, MEASURED_SPLITS = 8, 4


class Tiling(NamedTuple):
    """A GPU's template for a product, and the sizes of its tiles.

    `own` is the share of a thread in the "plain" template, of a warp in "mma" and of a warpgroup in "wgmma" and
    "limbs".
    """

    template: str
    rows: int  # of a block's tile
    columns: int
    depth: int
    own_rows: int
    own_columns: int
    paired: bool = False  # two blocks with the same columns each load half of them for both
    stages: int = 4  # the most that "mma" takes, if two blocks still fit on a multiprocessor
    slices: int = 1  # sets of threads that share out each step's terms, in the "plain" template
    hands_over: bool = False  # other warps do the epilogue, from the rounded tile in shared memory

    @property
    def owners(self) -> tuple[int, int]:
        return self.rows // self.own_rows, self.columns // self.own_columns

    @property
    def threads(self) -> int:
        down, across = self.owners
        if self.template == "limbs":
            return 512
        if self.template == "wgmma":
            return (1 + self.consumers + self.has_epilogue_group) * 4 * MMA_WARP
        return down * across * (MMA_WARP if self.template == "mma" else self.slices)

    @property
    def consumers(self) -> int:
        """The warpgroups that multiply, under "wgmma"."""
        return 2 if self.alternates else self.owners[0]

    @property
    def has_epilogue_group(self) -> bool:
        """Whether a fourth warpgroup takes the tiles. The assembler refuses a wider product in a block of that size."""
        return self.hands_over and self.columns <= 192

    @property
    def order(self) -> tuple[str, int]:
        """Tilings that agree in this add up a sum's terms in the same order, and so give the same bits."""
        return self.template, self.slices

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
    (32, 32, 64, 2, 2),
    (16, 16, 64, 2, 2),
    (16, 16, 16, 2, 2),
)
SLICED = [
    Tiling("plain", 64, 32, 64, 8, 4, slices=4),
    Tiling("plain", 32, 32, 64, 4, 4, slices=4),
    Tiling("plain", 16, 32, 128, 4, 4, slices=8),
    Tiling("plain", 16, 16, 128, 4, 4, slices=16),
]
MMA = _tilings(
    "mma",
    (128, 128, 32, 64, 64),
    (128, 128, 32, 64, 32),
    (128, 64, 32, 64, 32),
    (64, 64, 32, 32, 32),
    (32, 32, 32, 16, 16),
)
TF32 = [t._replace(depth=16) if t.rows > 64 else t for t in MMA]
DOUBLE = _tilings("mma", (128, 128, 16, 64, 32), (64, 64, 16, 32, 32), (32, 32, 16, 16, 16))
WGMMA = _tilings(
    "wgmma",
    *((128, columns, 64, 64, columns) for columns in (256, 192, 128, 64)),
    *((256, columns, 64, 128, columns) for columns in (128, 64)),
    *((rows, columns, 64, rows, columns) for rows, columns in ((128, 128), (128, 64), (64, 256), (64, 192), (64, 64))),
)
# Wide tiles, those that are handed over and pairs need operands that the copy engine reads.
WIDE = _tilings("wgmma", (128, 224, 64, 64, 224), (192, 192, 64, 64, 192))
HANDING_OVER = [Tiling("wgmma", 128, columns, 64, 64, columns, hands_over=True) for columns in (256, 224, 192)]
_ALSO_PAIRED = (128, 256, 64, 64, 256), (128, 192, 64, 64, 192), (128, 128, 64, 128, 128), (64, 256, 64, 64, 256)
PAIRED = [t._replace(paired=True) for t in _tilings("wgmma", *_ALSO_PAIRED) + WIDE + HANDING_OVER]
LIMBS = _tilings("limbs", (128, 128, 64, 64, 128), (128, 64, 64, 64, 64), (64, 128, 64, 64, 64))


class _Problem(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    epilogue: float  # cycles for each element of the result
    gathered: tuple[bool, bool]  # for each operand: threads copy it, and not the copy engine
    is_double: bool
    unaligned: tuple[bool, bool]  # for each operand: it cannot be loaded 16 bytes at a time
    reads_matrices: bool  # its epilogue does

    def tiles(self, t: Tiling) -> int:
        return self.batches * round_up(ceildiv(self.m, t.rows), 1 + t.paired) * ceildiv(self.n, t.columns)


def suits_tiles(roles: Roles, summed: tuple[Expr, ...], dtype: DType, target: Target) -> bool:
    """Whether a contraction should take a product's template, and not be a reduction.

    One with a vector reuses too little. So do very small matrices, unless a CPU has much work to do on them: as a
    reduction they would not fill its vectors.
    """
    rows, columns = count(roles.rows), count(roles.columns)
    is_large = hint(count(roles.batch + summed) * rows * columns) >= MIN_LARGE_PRODUCT
    if 1 in (rows, columns) or not (dtype.is_floating_point or (is_large and dtype.itemsize >= 4)):
        return False
    return high(rows * columns) > 16 or (is_large and not target.is_gpu and hint(count(summed)) > 3)


def uses_tf32(loop: Loop) -> bool:
    (term,) = loop.find(Op.CONTRACT)
    return bool(term.attr) and term.args[0].dtype is dtypes.float32 and typical(loop.flops) >= MIN_TF32_FLOPS


def suits_wgmma(operand: Operand) -> bool:
    """Whether wgmma can read the operand as it lies. It can transpose only 16-bit elements."""
    if operand.matrix:
        return operand.matrix.along_sum or operand.term.dtype.is_half
    return operand.is_in_runs and (operand.along_sum or operand.term.dtype.is_half)


def suits_dots(loop: Loop, target: Target) -> bool:
    """Whether a product has so few rows or columns that warps should stream the other operand, and use no tiles."""
    (a, b), sizes = product_operands(loop), typical_sizes(loop)
    few = count(loop.roles.rows if sizes.m <= sizes.n else loop.roles.columns)
    fills_warps = sizes.k >= 512 and sizes.batches * max(sizes.m, sizes.n) >= 8 * target.cores
    is_plain = a.term.dtype is dtypes.float32 and not (target.has_mma and uses_tf32(loop))
    is_short = high(few) <= MAX_DOT_ROWS and sizes.k <= 1 << 16 and loop.parts == 1  # a thread's sum must keep digits
    return bool(target.warp) and is_plain and is_short and fills_warps and all(map(_streams, (a, b)))


def _streams(operand: Operand) -> bool:
    return operand.access is not None and operand.along_sum


def _candidates(loop: Loop, target: Target, operands: tuple[Operand, Operand] | None = None) -> list[Tiling]:
    a, b = operands or product_operands(loop)
    if a.term.dtype is dtypes.float64 and target.float64_mma_rows:
        return DOUBLE
    if target.has_mma and (a.term.dtype.is_half or uses_tf32(loop)):
        if not (target.has_wgmma and suits_wgmma(a) and suits_wgmma(b)):
            return MMA if a.term.dtype.is_half else TF32
        tilings = _wgmma_tilings(loop, for_copy_engine=bool(a.matrix and b.matrix) and operands is None)
        return [t._replace(depth=128 // a.term.dtype.itemsize) for t in tilings]
    itemsize = dtypes.widened(a.term.dtype).itemsize

    def fits(t: Tiling) -> bool:
        room = target.shared_bytes if t.slices > 1 else min(target.shared_bytes, 48 << 10)
        return 2 * t.depth * (t.rows + t.columns + 2 * PADDING) * itemsize <= room and t.threads <= target.max_threads

    return [*filter(fits, PLAIN + SLICED * (itemsize == 4)), *LIMBS * _suits_limbs(loop, target)]


def _wgmma_tilings(loop: Loop, for_copy_engine: bool) -> list[Tiling]:
    tilings = WGMMA + (WIDE + HANDING_OVER + PAIRED) * for_copy_engine
    if loop.find(terms.ROW_SUM):  # each of the producer's idle warps sums 64 rows
        return [t for t in tilings if t.rows <= 192 and not t.hands_over]
    can_hand_over = for_copy_engine and rounding(loop) and result_runs(loop, *loop.roles[1:]).length >= 4
    return [t for t in tilings if can_hand_over or not t.hands_over]


def _suits_limbs(loop: Loop, target: Target) -> bool:
    """Whether a float32 product may take tensor cores with all its digits. Few rows count as a whole tile."""
    batches, m, n, k = typical_sizes(loop)
    is_large = 2 * batches * max(m, 64) * max(n, 64) * k >= MIN_LIMBS_FLOPS
    return target.has_wgmma and is_large and product_operands(loop)[0].term.dtype is dtypes.float32


def _cycles(t: Tiling, p: _Problem, parts: int, target: Target) -> float:
    tiles = parts * p.tiles(t)
    waves, steps, area = ceildiv(tiles, target.cores), ceildiv(p.k, t.depth * parts), t.rows * t.columns
    epilogue = area * p.epilogue
    if t.template == "wgmma":
        multiplying = t.rows / 16 * max(t.columns / 2, 40 + t.columns / 4)  # narrow products wait for shared memory
        gathering = 3.6 * (t.rows * p.gathered[0] + t.columns * p.gathered[1])
        busy, lines = tiles / (waves * target.cores), t.rows + t.columns / (1 + t.paired)
        filling = 1.7 * (t.rows + t.columns) * t.paired  # a pair spares L2, but not shared memory
        main = steps * (max(multiplying, gathering, filling, 1.7 * lines * busy) + lines / 6)  # all share L2
        main *= 0.7 + 0.3 * busy  # idle multiprocessors leave their power to the others
        exposed = waves * 0.55 + 1 if t.alternates else waves
        if t.hands_over:  # the ring loses a stage, and few warps have few loads under way
            main *= 1.02
            exposed = 1 + (waves - 1) * (0.5 + 0.3 * p.reads_matrices) * (1 if t.has_epilogue_group else 1.25)
        return waves * (main + 200) + exposed * epilogue + 600 * t.paired
    if t.template == "limbs":  # it waits for shared memory
        step = (1400 + area / 5.2) * (1 + 0.07 * sum(p.unaligned))
        return waves * (steps * step + epilogue + 500) + 2500
    if t.template == "plain":
        own = t.own_rows * t.own_columns
        summing = area / own / 128 * max(own, 0.3 * own + 1.8 * (t.own_rows + t.own_columns))
        filling = 0.18 * (t.rows + t.columns + (t.rows * p.unaligned[0] + t.columns * p.unaligned[1]) / 2)
        ending = epilogue + 0.09 * area * (t.slices - 1)
        return steps * (waves * (t.depth * (summing + filling) + 150) + 100) + waves * ending
    if p.is_double:  # it waits for the tensor cores, or for L2
        step = t.depth * max(area / 120, (t.rows + t.columns) / 2.5)
    else:
        step = t.depth * (area + 64 * (t.rows + t.columns)) / 1500 * (1 + 4 / t.own_columns)
    waiting = ceildiv(waves, 4) * (step + 900)  # each step waits for memory, which four blocks can do at once
    return steps * max(waves * (step + 40), waiting) + waves * epilogue


def _problem(loop: Loop) -> _Problem:
    a, b = product_operands(loop)
    gathered = not a.matrix, not b.matrix
    outside = len(loop.terms) - len(terms.walk([a.term, b.term]))
    places = [(buffer, offset) for buffer, offset in bulk(loop) if variables(offset).isdisjoint(loop.inner)]
    moved, reads = sum(buffer.dtype.itemsize for buffer, _ in places), any(x.place in places for x in loop.loads)
    epilogue = max((outside + 4) / 128, (moved - 2) / MEMORY_BYTES)
    unaligned = not a.is_in_runs, not b.is_in_runs
    return _Problem(*typical_sizes(loop), epilogue, gathered, a.term.dtype is dtypes.float64, unaligned, reads)


def _ranked(tilings: list[Tiling], problem: _Problem, parts: int, target: Target) -> list[Tiling]:
    """The tilings of one order, best first. That order ignores the epilogue, in which a recomputation may differ."""
    if len({t.order for t in tilings}) > 1:
        bare = problem._replace(epilogue=2 / MEMORY_BYTES)
        order = min(tilings, key=lambda t: _cycles(t, bare, parts, target)).order
        tilings = [t for t in tilings if t.order == order]
    return sorted(tilings, key=lambda t: _cycles(t, problem, parts, target))


def choose_tiling(loop: Loop, target: Target) -> Tiling:
    return _ranked(_candidates(loop, target), _problem(loop), loop.parts, target)[0]


def rank_tilings(loop: Loop, target: Target) -> list[Tiling]:
    """The tilings that are worth measuring, the model's best first. They all sum in the same order."""
    ranked = _ranked(_candidates(loop, target), _problem(loop), loop.parts, target)
    best, (a, b) = ranked[0], product_operands(loop)
    ranked = [t for t in ranked if loop.parts == 1 or t.depth == best.depth]  # the depth decides where parts end
    has_stages = best.template == "mma" and a.term.dtype is not dtypes.float32 and a.is_in_runs and b.is_in_runs
    return ranked[:MEASURED_TILES] + [t._replace(stages=n) for t in ranked[:2] for n in (3, 2) if has_stages]


def choose_grouped_tiling(loop: Loop, operands: tuple[Operand, Operand], sizes: ProductSizes, target: Target) -> Tiling:
    """The tiling for a grouped product's contraction, given an average group.

    Tiles differ in their groups and their lengths. So blocks cannot share an operand, nor warpgroups take turns.
    """
    a, b = operands
    cuts_rows = a.stop is None
    problem = _problem(loop)._replace(**sizes._asdict(), gathered=(not a.matrix, not b.matrix))
    problem = problem._replace(m=problem.m + cuts_rows)  # real groups do not end where tiles do
    starts_on_run = not cuts_rows or (a.matrix.along_sum if a.matrix else a.along_sum)
    tilings = _candidates(loop, target if starts_on_run else replace(target, has_wgmma=False), operands)
    return _ranked([t for t in tilings if not (t.paired or t.alternates)], problem, 1, target)[0]


def choose_parts(loop: Loop, target: Target) -> int:
    """How many parts share the sum: several if tiles alone would leave cores idle. They take a second kernel."""
    return rank_parts(loop, target)[0]


def split_key(loop: Loop) -> str:
    """What the choice of parts depends on. It leaves out the calls' names and buffers, as a recomputation needs."""
    return repr((_problem(loop), product_operands(loop)[0].term.dtype.name, uses_tf32(loop)))


def rank_parts(loop: Loop, target: Target) -> list[int]:
    """The numbers of parts that are worth measuring, the model's best first. 1 is always among them."""
    problem = _problem(loop)
    elements = problem.batches * problem.m * problem.n
    shortest = MIN_SPLIT_LIMBS if _suits_limbs(loop, target) and not uses_tf32(loop) else MIN_SPLIT_SUM
    if problem.k < shortest or elements > 4 * 128 * 256 * target.cores or suits_dots(loop, target):
        return [1]

    def cycles(t: Tiling, parts: int) -> float:
        adding = LAUNCH_CYCLES + 4 * parts * elements / (MEMORY_BYTES * target.cores)
        return _cycles(t, problem, parts, target) + adding * (parts > 1)

    options = []
    for t in _candidates(loop, target):
        tiles, most = problem.tiles(t), problem.k // 64 if problem.k >= MIN_SPLIT_SUM or t.template == "limbs" else 1
        counts = {1} | {min(max(waves * target.cores // tiles, 1), most) for waves in (1, 2, 3, 4)}
        options += [(cycles(t, parts), parts) for parts in counts]
    ranked = list(dict.fromkeys(parts for _, parts in sorted(options)))
    return list(dict.fromkeys([*ranked[:MEASURED_SPLITS], 1]))


def why_no_epilogue(loop: Loop, target: Target) -> str | None:
    """Why a product's fused work would be faster as a kernel of its own, if it would."""
    if loop.kind is not Kind.CONTRACT or typical(count(loop.outer)) < (
        MIN_SEPARATE_ELEMENTS if target.is_gpu else 1 << 14
    ):
        return None
    sides = loop.roles.rows[-1], loop.roles.columns[-1]
    if sum(min(pace(store.offset, x) for x in sides) > 1 for store in loop.stores) > 1:
        return "a tile's neighbours would lie apart in memory"  # as in the update of a convolution's weight
    places = set(bulk(loop))
    of_epilogue = (x for x in loop.loads if x.place in places and variables(x.offset).isdisjoint(loop.inner))
    read = [x.buffer.dtype.itemsize for x in of_epilogue]
    if target.has_wgmma and product_operands(loop)[0].term.dtype.is_half and (sum(read) > 4 or 4 in read):
        return "the tensor cores would wait for its loads"
    return None
