"""A builder that speaks in index expressions: loops, masks, and loads and stores that vectorize themselves.

An index that contains a `lane` variable is a vector. Whether it is one wide access follows from its form.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial, reduce
from typing import Any, TypeVar

from lazygrad.codegen import ir
from lazygrad.codegen.builder import Builder, Lanes, Val
from lazygrad.codegen.ir import Array, Reg
from lazygrad.graph import dtypes, index
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Expr, Index
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target
from lazygrad.schedule.loop import Loop
from lazygrad.schedule.terms import Buffer, Conditions, undecided

T = TypeVar("T")


@lru_cache(maxsize=1 << 14)
def _magnitude(x: Index) -> int:
    """A bound on every partial sum and product on the way to an index."""
    return sum(abs(n) * math.prod(max(-a.low, a.high, 1) for a in m) for m, n in index.terms(x).items())


def _in_memory(dtype: DType) -> DType:
    return dtypes.uint8 if dtype is dtypes.bool else dtype


class Writer(Builder):
    """Writes one kernel. `home` gives the buffer whose memory each buffer lives in."""

    def __init__(self, target: Target, home: Callable[[Buffer], Buffer], written: Sequence[Buffer]) -> None:
        super().__init__(target)
        self.home, self.written = home, set(map(home, written))
        self.parameters: dict[ir.Argument, Any] = {}
        self.bound: dict[Expr, Val] = {}
        self.indices: dict[Any, tuple[Reg, list[ir.Statement]]] = {}  # with the block that computes each
        self.named: dict[Any, Expr] = {}
        self.per_lane: dict[Expr, Sequence[Index]] = {}  # the variables that differ between lanes
        self.block = Reg(self, dtypes.int32 if target.is_gpu else dtypes.int64, name="block")
        self.thread = Reg(self, dtypes.int32, name="thread")
        self.launch_size: tuple[Index, int] = (1, 1)
        self.local: dict[Buffer, Array] = {}
        self.resident, self.cluster = 0, 1
        self.candidates = 1

    def choose(self, loop: Loop, best: T, others: Callable[[], Iterable[T]]) -> T:
        """The cost model's best way to write the loop, or under tuning the candidate that the loop names.

        All must sum in the same order, since a recomputed value may get another. A kernel makes one such choice.
        """
        offered = list(dict.fromkeys([best, *others()])) if self.target.numerics.is_tuned else [best]
        self.candidates = len(offered)
        return offered[loop.candidate]

    def launch(self, blocks: Index, threads: int = 1) -> tuple[Index, Index]:
        """Set the launch size, and give the number of the block and of the thread."""
        self.launch_size = blocks, threads
        return self.name(self.block, blocks), self.name(self.thread, threads)

    def add_idle_thread(self) -> None:
        """Give each block one more thread, which skips all that has been written. That must have no barrier."""
        (blocks, threads), body = self.launch_size, self.blocks[0].copy()
        self.blocks[0].clear()
        self.known[0].clear()  # the test must not reuse a value that the body computes
        self.launch_size = blocks, threads + 1
        with self.when(self.op(Op.LT, self.thread, threads)):
            self.blocks[-1] += body

    def keep_in_block(self, buffer: Buffer, length: int) -> None:
        """Have loads and stores of a buffer go to shared memory."""
        if buffer not in self.local:
            self.local[buffer] = self.array("handed", _in_memory(buffer.dtype), "shared", length)

    def buffer(self, buffer: Buffer) -> Array:
        if buffer in self.local:
            return self.local[buffer]
        buffer = self.home(buffer)
        if buffer not in self.parameters:
            written = buffer in self.written
            name = self.fresh("out" if written else "in", numbered=True)
            self.parameters[buffer] = Array(name, _in_memory(buffer.dtype), "global", buffer.numel, written)
        return self.parameters[buffer]

    def scalar(self, source: ir.Number | Expr, dtype: DType) -> Reg:
        if source not in self.parameters:
            name = source.text if isinstance(source, Expr) else self.fresh("s", numbered=True)
            self.parameters[source] = Reg(self, dtype, name=name)
        return self.parameters[source]

    def name(self, x: Val, extent: Index) -> Index:
        """A variable that stands for a value in `range(extent)`."""
        if extent == 1:
            return 0
        if (x, extent) not in self.named:
            self.named[x, extent] = variable = index.loop(f"x{len(self.named)}", extent)
            self.bound[variable] = x
            if isinstance(x, Lanes):
                self.per_lane[variable] = [self.name(part, extent) for part in x]
            elif x.lanes > 1:
                self.per_lane[variable] = range(x.lanes)  # only their count matters to a true vector
        return self.named[x, extent]

    def guarded(self, x: Index, extent: Index) -> Index:
        """A name for an index that lies in `range(extent)` only in the open block, so no use of it may leave that."""
        return x if index.within(x, extent) else self.name(self.here(ir.READ, self.index(x)), extent)

    def lane(self, width: int) -> Index:
        """The variable that numbers the lanes of a vector. An index that contains it is a vector."""
        if width == 1:
            return 0
        variable = index.loop("lane", width)
        self.bound[variable] = self.const(tuple(range(width)), dtypes.int32, width)
        self.per_lane[variable] = range(width)
        return variable

    def width(self, *indices: Index) -> int:
        width, per_lane = 1, self.per_lane
        for x in indices:
            if type(x) is Expr and not x.variables.isdisjoint(per_lane):
                width = max(width, *[len(per_lane[v]) for v in x.variables if v in per_lane])
        return width

    def at_lane(self, x: Index, lane: int) -> Index:
        return index.substitute(x, {v: self.per_lane[v][lane] for v in index.variables(x) if v in self.per_lane})

    @contextmanager
    def loop(
        self, name: str, extent: Index, stop: Index | None = None, unrolled: bool = False, rolled: bool = False
    ) -> Iterator[Index]:
        """A loop over `range(extent)`, or over less if it has a `stop`.

        A `rolled` one stays a loop on a GPU, where copies of a large body are slow to compile and can spill registers.
        """
        stop = extent if stop is None else stop
        if stop == 1:
            yield 0
            return
        dtype = self.index_type(extent)
        statement = ir.For(self.register(dtype, name=name), self.index(stop, dtype), unrolled, rolled=rolled)
        statement.result.depth += 1
        floor = self.floor
        with self.inside(statement.body):
            # With one turn at most the counter is a constant, and holds nothing back that is valid only in that turn.
            if index.high(extent) == 1 and not index.nonnegative(stop - 1):
                self.floor = len(self.blocks) - 1
            yield self.name(statement.result, extent)
        self.floor = floor
        self.add(statement)

    def index_type(self, x: Index) -> DType:
        """An index's dtype: int32 where bounds allow it, but for a scalar on a CPU, whose addresses have 64 bits."""
        narrow = (self.target.is_gpu or self.width(x) > 1) and _magnitude(x) < 1 << 31
        return dtypes.int32 if narrow else dtypes.int64

    def index(self, x: Index, dtype: DType | None = None) -> Val:
        """The register that holds an index."""
        known = self.indices.get((x, dtype))
        if known is None and self.target.is_gpu and (width := self.width(x)) > 1:
            return Lanes([self.index(self.at_lane(x, lane), dtype) for lane in range(width)])
        if known is None or not self.is_open(known[1], known[0].depth):
            result = self._sum(x, dtype)
            known = self.indices[x, dtype] = result, self.blocks[result.depth]
        return known[0]

    def is_open(self, block: list[ir.Statement], depth: int) -> bool:
        return depth < len(self.blocks) and self.blocks[depth] is block

    def _sum(self, x: Index, dtype: DType | None) -> Reg:
        own = self.index_type(x)
        parts = [self._product(monomial, factor, own) for monomial, factor in index.terms(x).items()]
        if len(parts) > 1:  # a GPU adds a constant for nothing as part of an address, if it comes last
            constants_at = math.inf if self.target.is_gpu else 0.5
            parts.sort(key=lambda part: (part.lanes, part.depth if part.constant is None else constants_at))
        total = reduce(partial(self.op, ir.INDEX_ADD), parts or [self.const(0, own)])
        return self.cast(total, dtype or own)

    def _product(self, atoms: Sequence[Expr], factor: int, dtype: DType) -> Reg:
        if len(atoms) == 1:
            atom = self.cast(self._atom(atoms[0]), dtype)
            return atom if factor == 1 else self.op(ir.INDEX_MUL, atom, self.const(factor, dtype))
        parts = sorted((self.cast(self._atom(atom), dtype) for atom in atoms), key=lambda part: part.depth)
        parts += [self.const(factor, dtype)] * (factor != 1 or not parts)
        return reduce(partial(self.op, ir.INDEX_MUL), parts)

    def _atom(self, atom: Expr) -> Reg:
        if atom.kind in ("size", "loop"):
            return self.bound[atom] if atom.kind == "loop" else self.scalar(atom, dtypes.int64)
        x, y = atom.args
        dtype = dtypes.promote_types(self.index_type(x), dtypes.int32 if self.width(x) > 1 else self.index_type(y))
        dtype = dtypes.int64 if _magnitude(y) >= 1 << 31 else dtype
        if atom.kind in ("min", "max"):
            a, b = self.index(x, dtype), self.index(y, dtype)
            return self.select(a < b if atom.kind == "min" else b < a, a, b)
        op = ir.INDEX_DIV if atom.kind == "div" else ir.INDEX_REM
        a, b = self.index(x, dtype), self.index(y, dtype)
        if index.nonnegative(x):
            return self.op(op, a, b)
        # Division must round down. The complement of a negative number is not negative, and mirrors the quotient.
        sign = self.op(Op.SHR, a, dtype.itemsize * 8 - 1)
        mirrored = self.op(op, a ^ sign, b) ^ sign
        return mirrored if atom.kind == "div" else self.op(ir.INDEX_ADD, mirrored, b & sign)

    def simplest(self, conditions: Conditions) -> Conditions:
        """The conditions without those that always hold, and without the lane where all lanes agree."""
        if not conditions:
            return ()
        coarse = ((x, x // self.width(x)) for x in undecided(conditions))
        return undecided(y if self.width(y) == 1 else x for x, y in coarse)

    def holds(self, conditions: Conditions) -> Val | None:
        """A test that no condition is negative, or None if that is always so."""
        if not conditions:
            return None
        left, tests = list(self.simplest(conditions)), []
        while left:
            x = left.pop(0)
            opposite = next((y for y in left if self._is_one_range(x, y)), None)
            if opposite is None:
                tests.append(self._nonnegative(x))
            else:  # as an unsigned number, a negative one is too large
                left.remove(opposite)
                rising = max(x, opposite, key=lambda y: sum(n for m, n in index.terms(y).items() if m))
                tests.append(self.op(Op.LE, *(self.cast(self.index(y), dtypes.uint32) for y in (rising, x + opposite))))
        return reduce(lambda a, b: self.op(Op.AND, a, b), tests) if tests else None

    def _is_one_range(self, x: Index, y: Index) -> bool:
        span = x + y
        narrow = self.target.is_gpu and max(_magnitude(x), _magnitude(y)) < 1 << 30
        return narrow and isinstance(span, int) and span >= 0

    def _nonnegative(self, x: Index) -> Val:
        below = index.total(index.product(m) * -n for m, n in index.terms(x).items() if n < 0)
        dtype = dtypes.int64 if _magnitude(x) >= 1 << 31 else self.index_type(x)
        return self.op(Op.LE, self.index(below, dtype), self.index(x + below, dtype))

    def clamped(self, x: Index, extent: Index) -> Index:
        """A position that is not negative, or the last one if it is past the end."""
        return x if index.within(x, extent) else self.name(self.index(index.minimum(x, extent - 1)), extent)

    def _is_contiguous(self, offset: Index, width: int) -> bool:
        return width > 1 and self.width(offset - self.lane(width)) == 1

    def _piece(self, array: Array, offset: Index, mask: Conditions, width: int) -> int:
        """How many lanes a GPU can move with one instruction."""
        if array.space == "private" or self.width(*mask) > 1 or not self._is_contiguous(offset, width):
            return 1
        sizes = (n for n in (16, 8, 4, 2, 1) if width % n == 0 and n * array.dtype.itemsize <= 16)
        return next(n for n in sizes if index.divides(n, self.at_lane(offset, 0)))

    def load(self, array: Array, offset: Index, mask: Conditions = ()) -> Val:
        """Load an element, or a vector if the offset has a lane. What a masked-out lane gives is unspecified."""
        mask = () if mask and index.within(offset, array.length) else self.simplest(mask)
        width = self.width(offset, *mask)
        if self.target.is_gpu and width > 1:
            piece, parts = self._piece(array, offset, mask, width), []
            for lane in range(0, width, piece):
                wide = self._load(array, self.at_lane(offset, lane), tuple(self.at_lane(x, lane) for x in mask), piece)
                parts += [self.shuffle(wide, wide, [n]) for n in range(piece)] if piece > 1 else [wide]
            return Lanes(parts)
        if width > 1 and self.width(*mask) == 1 and (distances := self._distances(offset, width)):
            return self._load_pattern(array, self.at_lane(offset, 0), distances, mask)
        if width > 1 and self._distances(offset, width) == list(range(0, -width, -1)):
            return self._load_mirrored(array, offset, mask, width)
        return self._load(array, offset, mask, width)

    def _load_mirrored(self, array: Array, offset: Index, mask: Conditions, width: int) -> Reg:
        """Load lanes that run backwards, as neighbours under the mirrored mask. That beats a gather."""
        (lane,) = index.variables(self.lane(width))
        if any((self.per_lane.keys() & index.variables(x)) - {lane} for x in mask):
            return self._load(array, offset, mask, width)
        offset, *mirrored = (index.substitute(x, {lane: width - 1 - lane}) for x in (offset, *mask))
        loaded = self._load(array, offset, tuple(mirrored), width)
        return self.shuffle(loaded, loaded, range(width - 1, -1, -1))

    def _distances(self, offset: Index, width: int) -> list[int] | None:
        """How far each lane lies from the first, if that is fixed and they are not simply neighbours."""
        varying = self.per_lane.keys() & index.variables(offset)
        if varying != {self.lane(width)} or self._is_contiguous(offset, width):
            return None
        distances = [self.at_lane(offset, lane) - self.at_lane(offset, 0) for lane in range(width)]
        return [x for x in distances if isinstance(x, int)] if all(isinstance(x, int) for x in distances) else None

    def _load_pattern(self, array: Array, first: Index, distances: list[int], mask: Conditions) -> Reg:
        """Load lanes at fixed distances, by two vectors and a shuffle or else one by one. Either beats a gather."""
        low, span = min(distances), max(distances) - min(distances) + 1
        length = index.power_of_two(span) // 2  # two such vectors cover the span
        if not 1 < length <= 2 * len(distances):
            parts = [self._load(array, first + n, mask, 1) for n in distances]
            return self.let(ir.PACK, parts, array.dtype, len(parts))
        head, tail = [self._load(array, first + low + n + self.lane(length), mask, length) for n in (0, span - length)]
        overlap = 2 * length - span  # so many elements are in both
        return self.shuffle(head, tail, [n - low if n - low < length else n - low + overlap for n in distances])

    def _place(self, offset: Index, width: int) -> Reg:
        if self.target.is_gpu or self._is_contiguous(offset, width):
            return self.index(self.at_lane(offset, 0))
        return self.splat(self.index(offset), width)

    def _load(self, array: Array, offset: Index, mask: Conditions, width: int) -> Reg:
        place, test = self._place(offset, width), self.holds(mask)
        if array.written:
            result = self.register(array.dtype, width)
            self.add(ir.Load(result, array, place, test))
            return result
        depth = place.depth if test is None and index.within(offset, array.length) else len(self.blocks) - 1
        return self.once(
            (array, place, test, width), depth, array.dtype, width, lambda r: ir.Load(r, array, place, test)
        )

    def store(self, array: Array, offset: Index, value: Val, mask: Conditions = (), atomic: Op | None = None) -> None:
        mask, width = self.simplest(mask), self.width(offset)
        varying = tuple(x for x in mask if self.width(x) > 1)
        with self.when(self.holds(tuple(x for x in mask if x not in varying))):
            if not self.target.is_gpu:
                self.add(ir.Store(array, self._place(offset, width), self.splat(value, width), self.holds(varying)))
                return
            parts = value if isinstance(value, Lanes) else [value] * width
            piece = 1 if atomic else self._piece(array, offset, varying, width)
            for lane in range(0, width, piece):
                packed = self.vector(parts[lane : lane + piece])
                with self.when(self.holds(tuple(self.at_lane(x, lane) for x in varying))):
                    self.add(ir.Store(array, self.index(self.at_lane(offset, lane)), packed, None, atomic))

    def vector(self, parts: Sequence[Reg]) -> Reg:
        """The scalars as a vector. If they are all the lanes of one vector, in order, it is that one.

        Those that are rounded to half precision for it are rounded in pairs, and it is a vector of words.
        """
        lets = [x.definition for x in parts]
        if all(x and x.op == ir.EXTRACT and x.attr == n for n, x in enumerate(lets)):
            whole = {x.args[0] for x in lets if x}
            if len(whole) == 1 and (vector := whole.pop()).lanes == len(parts):
                return vector
        if len(parts) >= 4 and None not in (wide := [self.before_rounding(x) for x in parts]):
            twos = zip(wide[::2], wide[1::2], strict=True)
            pairs = [self.let(ir.PAIR, two, dtypes.int32, attr=parts[0].dtype) for two in twos]
            return self.let(ir.PACK, pairs, dtypes.int32, len(pairs))
        return self.let(ir.PACK, parts, parts[0].dtype, len(parts)) if len(parts) > 1 else parts[0]

    def span(self, array: Array, first: Index, count: int) -> ir.Span:
        return ir.Span(ir.Element(array, self.index(first)), count)

    def shared_address(self, array: Array) -> Index:
        return self.name(self.let(ir.ADDRESS, (), dtypes.int32, attr=array), 1 << 28)

    def ptx(self, name: str, text: str, *args: Index | Reg | Array | ir.Element, **written: ir.Span) -> None:
        operands = [x if isinstance(x, Reg | Array | ir.Element) else self.index(x, dtypes.int32) for x in args]
        self.add(ir.Instruction(name, text, operands, **written))

    def prefetch(self, buffer: Buffer, offset: Index) -> None:
        """Ask for an element's cache line to be brought into L2. On a CPU, any offset is harmless."""
        if self.target.has_ptx or not self.target.is_gpu:
            self.ptx("prefetch", "prefetch.global.L2 [%0];", ir.Element(self.buffer(buffer), self.index(offset)))

    def finish(self, name: str, heading: list[str]) -> ir.KernelIR:
        used: set[Reg] = set()
        body = ir.prune(self.blocks[0], used)
        kept = [(source, x) for source, x in self.parameters.items() if isinstance(x, Array) or x in used]
        parameters = dict(sorted(kept, key=lambda item: (isinstance(item[1], Reg), getattr(item[1], "written", 0))))
        launch = self.block, self.thread, *self.launch_size, self.resident, self.cluster
        return ir.KernelIR(name, heading, parameters, self.arrays, body, *launch)
