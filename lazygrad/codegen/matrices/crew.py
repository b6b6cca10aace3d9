"""The workers that share one matrix: the lanes of a CPU's vector, one thread of a GPU, or a block of threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.cpu.loops import TASK_WORK, tasks
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.loops import block_size, threads_over
from lazygrad.codegen.ir import Array, Reg
from lazygrad.codegen.items import Items
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Expr, Index, ceildiv, power_of_two
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.matrices import PANEL
from lazygrad.schedule.loop import Loop, count

LONG_SUM = 4096  # terms, from which float32 is summed in float64

Element = Callable[[Index], Reg]
MatrixElement = Callable[[Index, Index], Reg]


@dataclass(frozen=True)
class Span:
    """The positions from `start` up to `stop`. There are at most `extent`, which is also the end for `since`."""

    start: Index
    stop: Index
    extent: int

    @classmethod
    def since(cls, start: Index, extent: int) -> Span:
        return cls(start, extent, extent)


@dataclass(frozen=True)
class Memory:
    """A kernel's matrix or vector. Indexing it writes a load or a store."""

    b: Writer
    array: Array
    start: Index
    pitch: int

    def _offset(self, at: Index | tuple[Index, Index]) -> Index:
        return self.start + (at[0] + at[1] * self.pitch if isinstance(at, tuple) else at)

    def __getitem__(self, at: Index | tuple[Index, Index]) -> Reg:
        return self.b.load(self.array, self._offset(at))

    def __setitem__(self, at: Index | tuple[Index, Index], value: Reg) -> None:
        self.b.store(self.array, self._offset(at), value)

    def column(self, j: Index) -> Memory:
        return Memory(self.b, self.array, self.start + j * self.pitch, self.pitch)


def minus_product(x: Reg, left: Reg, right: Reg) -> Reg:
    return x.builder.op(Op.FMA, -left, right, x)


class Crew:
    """One thread, which has vectors on a CPU.

    The methods that loop yield positions, and the caller writes the work for one. A loop over rows may cover whole
    panels. Only after `sync` may a worker load what another has stored, or overwrite what another has loaded.
    """

    def __init__(self, items: Items, item: ElementEmitter) -> None:
        self.b, self.items, self.item = item.writer, items, item
        self.routine: Any = items.routine
        self.dtype, target = items.operands[0].dtype, self.b.target
        self.spilled = self.routine.spilled(target, self.dtype.itemsize)
        space = "shared" if self.routine.takes_block(target) else "private" if target.is_gpu else "scratch"
        self.memory: dict[str, Memory] = {}
        for name, array in self.routine.arrays(target).items():
            if name in self.spilled:
                place = items.workspace(item, self.spilled.index(name))
            else:
                place = self.b.array(name, self.dtype, space, array.length(target)), 0
            self.memory[name] = Memory(self.b, *place, array.pitch(target))

    def const(self, number: float) -> Reg:
        return self.b.const(number, self.dtype)

    def where(self, nonnegative: Index, a: Reg, otherwise: Reg | float) -> Reg:
        return self.b.select(self.b.holds((nonnegative,)), a, otherwise)

    def sync(self) -> None:
        """Wait for the other workers."""

    @contextmanager
    def leader(self) -> Iterator[None]:
        """Work that only one worker does."""
        yield

    def steps(self, span: Span, step: int = 1) -> Iterator[Index]:
        """A loop that every worker runs in full."""
        with self.b.loop("k", ceildiv(span.extent, step), ceildiv(span.stop - span.start, step)) as k:
            yield span.start + k * step

    def _lanes(self, extent: int) -> int:
        return PANEL if extent % PANEL == 0 and not self.b.target.is_gpu else 1

    def singly(self, span: Span) -> Iterator[Index]:
        """Positions that are shared out exactly, without vectors."""
        return self.steps(span)

    def rows(self, start: Index, extent: int, stop: Index | None = None) -> Iterator[Index]:
        lanes = self._lanes(extent)
        for i in self.steps(Span(start // lanes * lanes, extent if stop is None else stop, extent), lanes):
            yield i + self.b.lane(lanes)

    def wide_rows(self, extent: int) -> Iterator[Index]:
        """All rows, in several registers at once, for work in which each step waits for the last."""
        lanes = self.b.target.vector_bytes * 4 // self.dtype.itemsize
        whole = extent // lanes * lanes if self._lanes(extent) > 1 and lanes > PANEL else 0
        if whole:
            yield from (i + self.b.lane(lanes) for i in self.steps(Span(0, whole, whole), lanes))
        if whole < extent:
            yield from self.rows(whole, extent)

    def grid(self, start: Index, extent: int, columns: Span) -> Iterator[tuple[Index, Index]]:
        for j in self.steps(columns):
            yield from ((i, j) for i in self.rows(start, extent))

    def _accumulator(self, op: Op, first: Reg, extent: int, lanes: int = 1) -> Reg:
        is_long = op is Op.ADD and extent >= LONG_SUM and self.b.target.float64
        return self.b.variable("total", self.b.splat(self.b.cast(first, dtypes.float64) if is_long else first, lanes))

    def _accumulate(self, op: Op, total: Reg, x: Reg) -> None:
        self.b.assign(total, compute(self.b, op, (self.b.read(total), self.b.cast(x, total.dtype)), total.dtype))

    def _combined(self, op: Op, x: Reg) -> Reg:
        """The reduction of every worker's value, which all of them get."""
        while x.lanes > 1:
            half = x.lanes // 2
            x = compute(self.b, op, [self.b.shuffle(x, x, range(n, n + half)) for n in (0, half)], x.dtype)
        return x

    def reduce(self, op: Op, first: Reg, start: Index, extent: int, element: Element) -> Reg:
        """A reduction over rows, which every worker gets. `first` must change nothing. It syncs."""
        total = self._accumulator(op, first, extent, self._lanes(extent))
        for i in self.rows(start, extent):
            self._accumulate(op, total, element(i))
        return self.b.cast(self._combined(op, self.b.read(total)), first.dtype)

    def column_sums(self, out: Memory, start: Index, extent: int, columns: Span, element: MatrixElement) -> None:
        """Set `out[j]` to the sum of column `j`, and perhaps the same for a few columns before these. It syncs."""
        together = 4 if self._lanes(extent) > 1 and columns.extent % 4 == 0 else 1
        for j in self.steps(Span.since(columns.start // together * together, columns.extent), together):
            totals = [self._accumulator(Op.ADD, self.const(0), extent, self._lanes(extent)) for _ in range(together)]
            for i in self.rows(start, extent):
                for n, total in enumerate(totals):
                    self._accumulate(Op.ADD, total, element(i, j + n))
            for n, total in enumerate(totals):
                out[j + n] = self.b.cast(self._combined(Op.ADD, self.b.read(total)), self.dtype)

    def row_sums(self, out: Memory, start: Index, extent: int, columns: Span, element: MatrixElement) -> None:
        """Set `out[i]` to the sum of row `i`. It syncs."""
        for i in self.rows(start, extent):
            out[i] = self.const(0)
        for i, j in self.grid(start, extent, columns):
            out[i] = out[i] + element(i, j)

    def _tiles(self, start: Index, extent: int, columns: Span) -> Iterator[tuple[Index, Index, int]]:
        """The row and first column of each tile of sums that a worker keeps in registers, and the tile's width."""
        target = self.b.target
        fitting = target.vector_registers * target.vector_bytes // (2 * PANEL * self.dtype.itemsize)
        width = 4 if target.is_gpu else min(power_of_two(fitting), PANEL)
        for j in self.steps(columns, width):
            yield from ((i, j, width) for i in self.rows(start, extent))

    def subtract_product(
        self, out: Memory, rows: Span, columns: Span, depth: Span, left: MatrixElement, right: MatrixElement
    ) -> None:
        """Subtract `left(i, k) * right(k, j)` from `out[i, j]`, for each `k` in order. The spans are whole panels."""
        b = self.b
        for i, j, width in self._tiles(rows.start, rows.extent, columns):
            sums = [b.variable("sum", out[i, j + n]) for n in range(width)]
            for k in self.steps(depth):
                factor = left(i, k)
                for n, total in enumerate(sums):
                    b.assign(total, minus_product(b.read(total), factor, right(k, j + n)))
            for n, total in enumerate(sums):
                out[i, j + n] = b.read(total)

    def load(self, a: Memory) -> None:
        """Copy the first operand, which is transposed. It syncs."""
        for i, j in self.grid(0, self.routine.rows, Span.since(0, self.routine.columns)):
            a[i, j] = self.items.read(self.item, 0, [j, i])
        self.sync()

    def set_identity(self, a: Memory) -> None:
        for i, j in self.grid(0, self.routine.rows, Span.since(0, self.routine.columns)):
            a[i, j] = self.b.select(self.b.holds((i - j, j - i)), self.const(1), 0)

    def give_matrix(self, position: int, a: Memory, lower: bool = False) -> None:
        """Write a result, transposed. If it is `lower`, it has zeros above the diagonal."""
        for i, j in self.grid(0, self.routine.rows, Span.since(0, self.routine.columns)):
            self.items.write(self.item, [j, i], {position: self.where(i - j, a[i, j], 0) if lower else a[i, j]})

    def give(self, position: int, at: Index, value: Reg) -> None:
        self.items.write(self.item, [at], {position: value})


class BlockCrew(Crew):
    """A block of threads. Neighbours take neighbouring rows."""

    def __init__(self, items: Items, item: ElementEmitter, thread: Index, threads: int) -> None:
        super().__init__(items, item)
        self.thread, self.threads = thread, threads
        self._partial: dict[dtypes.DType, Array] = {}

    def sync(self) -> None:
        self.b.barrier("global" if self.spilled else "block")

    @contextmanager
    def leader(self) -> Iterator[None]:
        with self.b.when(self.b.holds((-self.thread,))):
            yield

    def _strided(self, span: Span, member: Index, members: int, step: int = 1) -> Iterator[Index]:
        first = span.start + member * step
        with self.b.loop("i", ceildiv(span.extent, members * step), ceildiv(span.stop - first, members * step)) as n:
            yield first + n * (members * step)

    def singly(self, span: Span) -> Iterator[Index]:
        return self._strided(span, self.thread, self.threads)

    def rows(self, start: Index, extent: int, stop: Index | None = None) -> Iterator[Index]:
        return self.singly(Span(start, extent if stop is None else stop, extent))

    def _shared_out(self, start: Index, extent: int, columns: Span, step: int) -> Iterator[tuple[Index, Index]]:
        groups = power_of_two(ceildiv(min(index.high(columns.stop - columns.start), columns.extent), step))
        down = min(max(self.threads // groups, self.b.target.lockstep), power_of_two(extent), self.threads)
        for j in self._strided(columns, self.thread // down, self.threads // down, step):
            yield from ((i, j) for i in self._strided(Span.since(start, extent), self.thread % down, down))

    def grid(self, start: Index, extent: int, columns: Span) -> Iterator[tuple[Index, Index]]:
        return self._shared_out(start, extent, columns, 1)

    def _tiles(self, start: Index, extent: int, columns: Span) -> Iterator[tuple[Index, Index, int]]:
        width = 4 if extent > PANEL else 1
        return ((i, j, width) for i, j in self._shared_out(start, extent, columns, width))

    def _publish(self, x: Reg) -> Array:
        """Shared memory with each thread's value. The caller syncs once it has been read."""
        if x.dtype not in self._partial:
            self._partial[x.dtype] = self.b.array("partial", x.dtype, "shared", self.threads)
        self.b.store(self._partial[x.dtype], self.thread, x)
        self.sync()
        return self._partial[x.dtype]

    def _fold(self, op: Op, partial: Array, first: Index, length: int, step: int) -> Reg:
        parts = [self.b.load(partial, first + n * step) for n in range(length)]
        return reduce(lambda x, y: compute(self.b, op, (x, y), x.dtype), parts)

    def _combined(self, op: Op, x: Reg) -> Reg:
        b, groups = self.b, min(PANEL, self.threads)
        partial = self._publish(x)
        with b.when(b.holds((groups - 1 - self.thread,))):
            b.store(partial, self.thread, self._fold(op, partial, self.thread, self.threads // groups, groups))
        self.sync()
        total = self._fold(op, partial, 0, groups, 1)
        self.sync()
        return total

    def _sums(self, out: Memory, kept: Span, summed: Span, element: MatrixElement, along_memory: bool) -> None:
        """Teams of threads each sum one line. A team's threads are neighbours if the line's elements are."""
        b, threads = self.b, self.threads
        size = min(max(threads // power_of_two(kept.extent), 8 if along_memory else 1), 64, threads)
        teams = threads // size
        member, team = (self.thread % size, self.thread // size)
        member, team = (member, team) if along_memory else (self.thread // teams, self.thread % teams)
        for first in self.steps(kept, teams):
            total, line = self._accumulator(Op.ADD, self.const(0), summed.extent), first + team
            with b.when(b.holds((kept.stop - 1 - line,))):
                for k in self._strided(summed, member, size):
                    self._accumulate(Op.ADD, total, element(line, k))
            partial = self._publish(b.read(total))
            with b.when(b.holds((kept.stop - 1 - line, -member))):
                whole = self._fold(Op.ADD, partial, self.thread, size, 1 if along_memory else teams)
                out[line] = b.cast(whole, self.dtype)
            self.sync()

    def column_sums(self, out: Memory, start: Index, extent: int, columns: Span, element: MatrixElement) -> None:
        self._sums(out, columns, Span.since(start, extent), lambda j, i: element(i, j), along_memory=True)

    def row_sums(self, out: Memory, start: Index, extent: int, columns: Span, element: MatrixElement) -> None:
        self._sums(out, Span.since(start, extent), columns, element, along_memory=False)


def points(b: Writer, variables: Sequence[Expr], lanes: int, work: int) -> Iterator[ElementEmitter]:
    """Launch independent work of about so many operations for each point: in lanes on a CPU, and else in threads."""
    if b.target.is_gpu:
        return threads_over(b, variables, 1)
    return tasks(b, variables, lanes, max(TASK_WORK // work, lanes))


def crews(b: Writer, loop: Loop, slabs: Expr | None = None) -> Iterator[Crew]:
    """Launch a crew for each item, or for each of its `slabs`. The caller writes its work when it is yielded."""
    items, variables = Items(loop), [*loop.outer, *([] if slabs is None else [slabs])]
    routine: Any = items.routine
    if not routine.takes_block(b.target):
        yield from (Crew(items, item) for item in points(b, variables, 1, routine.rows * routine.columns * PANEL))
        return
    elements = max(x.rows * x.columns for x in routine.arrays(b.target).values())
    threads = block_size(b, min(max(power_of_two(elements // 8), b.target.lockstep), 512))
    block, thread = b.launch(count(variables), threads)
    yield BlockCrew(items, ElementEmitter(b).at(variables, block), thread, threads)


def template(work: Callable[[Crew], None]) -> Callable[[Writer, Loop], None]:
    """A decorator that makes a template of the work that a crew does on its matrix."""

    def write(b: Writer, loop: Loop) -> None:
        for crew in crews(b, loop):
            work(crew)

    return write
