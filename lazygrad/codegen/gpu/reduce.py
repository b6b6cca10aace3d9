"""Reductions for blocks of threads. A team of threads passes along each row, once for each level of dependence."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from lazygrad.codegen import ir
from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.compensated_sum import CompensatedSum
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.loops import block_size
from lazygrad.codegen.gpu.quad_dots import quad_dots
from lazygrad.codegen.gpu.spread import Spread, without_deviations
from lazygrad.codegen.gpu.teams import BATCH, Team, across_team, choose_team, scratch, team_in_block
from lazygrad.codegen.row_passes import RowPass, row_passes
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.build import identity
from lazygrad.graph.index import Index, ceildiv
from lazygrad.graph.ops import Op
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Loop, Store, bulk, count
from lazygrad.schedule.terms import Term

MAX_HELD = 32  # elements of a row that one thread keeps in registers between passes
MAX_WRITTEN_OUT = 9  # steps
MIN_REVERSED = 1 << 22  # points
SPARE_BYTES = 2048  # of shared memory, for a team's partial results
MIN_KEPT_SHARE = 3  # a block takes all shared memory only to keep at least one in so many of a row's elements


def write_reduce(b: Writer, loop: Loop) -> None:
    _Reduction(b, loop, choose_team(b, loop)).write()


def reduce_beside_maps(b: Writer, loop: Loop) -> None:
    """Write a sum down columns for blocks of a map's size. It adds in the same order as it would alone."""
    team, threads = choose_team(b, loop), block_size(b)
    spacing = threads // team.size if team.spacing > 1 else 1
    _Reduction(b, loop, replace(team, threads=threads, spacing=spacing), may_keep=False).write()


def reduce_in_block(b: Writer, loop: Loop, team: Team, threads: int) -> None:
    """Have each block compute the whole of a small reduction. `team` is the one that it gets on its own."""
    _Reduction(b, loop, team_in_block(team, loop, threads), may_keep=False).write_in_block(threads)


class _Reduction:
    def __init__(self, b: Writer, loop: Loop, team: Team, may_keep: bool = True) -> None:
        self.b, self.loop, self.team, self.may_keep = b, loop, team, may_keep
        self.row_passes, self.per_row = row_passes(loop)
        self.row_passes, self.deviations = without_deviations(loop, self.row_passes)
        self.rows, self.width = count(loop.outer) // self.team.rows, count(loop.inner)
        self.parts = loop.parts if loop.is_partial else 1
        self.steps = ceildiv(self.width // self.team.lanes, self.team.size * self.parts)
        self.column_sums: dict[Store, list[Val]] = {x: [] for x in loop.stores if x.value.op == terms.COLUMN_SUM}
        places = bulk(loop)
        self.loads = [x for x in loop.find(terms.LOAD) if x.attr.place in places and not x.sources]
        self.weighs_rows = team.spacing > 1 and not loop.roles.batch and any(loop.roles[1:])  # a vector times a matrix
        self.is_held = bool(self.column_sums) or self.fits_registers()
        self.is_large = index.typical(count(loop.outer) * self.width) >= MIN_REVERSED and not any(loop.roles)
        self.kept: dict[Term, ir.Array] = {}
        self.kept_steps = self.steps  # how many of a row's first steps those arrays have
        self.held: dict[tuple[Term, Index], Val] = {}  # each load of the row at hand, for each step

    def fits_registers(self) -> bool:
        steps, team = self.steps, self.team
        if not isinstance(steps, int) or steps > MAX_WRITTEN_OUT or steps * len(self.loop.terms) > 1024:
            return False
        most = MAX_HELD // 2 if team.threads > 512 else MAX_HELD  # two such blocks leave a thread few registers
        return len(self.row_passes) == 1 or steps * team.lanes * team.rows <= most

    def write(self) -> None:
        b, team, parts = self.b, self.team, self.loop.parts
        groups = ceildiv(self.rows, team.teams)
        block, self.thread = b.launch(parts if self.column_sums else groups * self.parts, team.threads)
        self.member, number = team.member(self.thread), team.number(self.thread)
        if not self.column_sums:
            b.resident = 2 if team.threads > 512 and len(self.row_passes) > 1 else 0  # one loads while the other sums
            if self.weighs_rows:  # with no such bound, NVIDIA's assembler saves registers by putting loads off
                b.resident = 2
            self.part, group = index.unflatten(block, (self.parts, groups))
            self.reduce_row(self.in_order(group, groups) * team.teams + number, self.part)
            return
        self.part = 0
        held = len(self.column_sums) * index.high(self.steps) * team.lanes
        b.resident = 2 if held * team.threads <= 10_000 else 0
        for store, totals in self.column_sums.items():
            totals += [self.variables("column", Op.ADD, store.value, team.lanes) for _ in range(index.high(self.steps))]
        with b.loop("row", ceildiv(groups, parts), ceildiv(groups - block, parts)) as turn:
            self.reduce_row(self.in_order(turn * parts + block, groups) * team.teams + number, 0)
            if team.size > b.target.warp > 0 and sum(bool(x.reductions) for x in self.row_passes) == 1:
                b.barrier()  # two passes' barriers would each have kept the other's shared memory safe
        self.store_column_sums(block, number)

    def in_order(self, group: Index, groups: Index) -> Index:
        """The rows for a block's turn. Those of a large matrix are taken last first.

        Other kernels go the other way. So this one starts where the last ended, and ends where the next will start,
        and each finds some of its operands in L2.
        """
        if not self.is_large or self.team.spacing > 1:
            return group
        return self.b.guarded(groups - 1 - group, groups)

    def write_in_block(self, threads: int) -> None:
        b, team, teams = self.b, self.team, threads // self.team.size
        self.thread = b.name(b.thread, threads)
        self.member, self.part, number = team.member(self.thread), 0, team.number(self.thread)
        number += number // teams * self.rows  # an incomplete team is past the last row
        turns = index.high(ceildiv(self.rows, teams))
        if turns * index.high(self.steps) <= MAX_WRITTEN_OUT:
            for turn in range(turns):
                self.reduce_row(turn * teams + number, 0)
            return
        with b.loop("row", turns) as later:
            self.reduce_row(later * teams + number, 0)
            if team.size > b.target.warp > 0:
                b.barrier()

    def variables(self, name: str, op: Op, term: Term, lanes: int) -> Val:
        start = self.b.const(identity(op, term.dtype), term.dtype)
        return Lanes(self.b.variable(name, start) for _ in range(lanes)) if lanes > 1 else self.b.variable(name, start)

    def accumulate(self, op: Op, term: Term, total: Val, value: Val, point: ElementEmitter) -> None:
        b = self.b
        value = b.select(b.holds(point.mask), value, identity(op, term.dtype))
        b.each(b.assign, total, compute(b, op, (b.each(b.read, total), value), term.dtype))  # type: ignore[arg-type]

    def reduce_row(self, place: Index, part: Index) -> None:
        """Write all passes along a row. Threads past the last row repeat it, since all must reach the barriers."""
        b, team, is_real = self.b, self.team, self.rows - 1 - place
        row = ElementEmitter(b, {self.loop.part: part} if self.loop.part else {})
        row = row.at(self.loop.outer, b.clamped(place, self.rows) * team.rows + b.lane(team.rows))
        if self.is_held and len(self.row_passes) > 1:  # all of the row is on its way before the first sum waits for it
            for step in range(index.high(self.steps)):
                self.held |= {(load, step): self.element(row, step).value(load) for load in self.loads}
        for row_pass in self.row_passes:
            self.write_pass(row, row_pass, is_real)
        with b.when(b.holds((is_real, -self.member)) if self.per_row else None):
            row.store(self.per_row)

    def column(self, step: Index) -> Index:
        team = self.team
        return ((step * self.parts + self.part) * team.size + self.member) * team.lanes + self.b.lane(team.lanes)

    def element(self, row: ElementEmitter, step: Index) -> ElementEmitter:
        if self.parts > 1 and self.is_large and not self.kept:  # each part is one stretch, and they too go last first
            b, team, runs = self.b, self.team, self.width // self.team.lanes
            run = (self.part * self.steps + step) * team.size + self.member
            place = (runs - 1 - b.clamped(run, runs)) * team.lanes + b.lane(team.lanes)
            return row.at(self.loop.inner, place, (runs - 1 - run, self.steps - 1 - step))
        return row.at(self.loop.inner, self.column(step), (self.width - 1 - self.column(step),))

    def batches(self) -> Iterator[tuple[list[Index], bool]]:
        """Groups of steps, whose loads are all started before any is used, each with whether it can be kept."""
        if self.is_held:
            yield list(range(index.high(self.steps))), False
            return
        size = BATCH if len(self.loads) < (4 if self.team.spacing > 1 else 2) else 2
        size *= 2 if self.weighs_rows else 1
        size = 1 if self.b.target.emulates_threads or len(self.loop.terms) > 64 else size
        if not self.kept:
            with self.b.loop("j", ceildiv(self.steps, size)) as j:
                yield [j * size + n for n in range(size)], False
            return
        # Such rows have few steps, so none is added to fill a batch.
        steps, kept = index.high(self.steps), index.high(self.kept_steps)
        for first, end in ((0, kept), (kept, steps)):
            turns, rest = divmod(end - first, size)
            if turns:
                with self.b.loop("j", turns) as j:
                    yield [first + j * size + n for n in range(size)], first == 0
            if rest:
                yield list(range(end - rest, end)), first == 0

    def write_pass(self, row: ElementEmitter, row_pass: RowPass, is_real: Index) -> None:
        b, team = self.b, self.team
        totals = {x: self.variables("total", x.attr, x, team.rows) for x in row_pass.reductions}
        compensated, needed = CompensatedSum(b, totals, self.steps), self.needed(row_pass)
        dots = quad_dots(b, self.loop, team, list(totals))
        spreads = [Spread(b, x, team, self.steps) for x in self.deviations]
        at_hand = {x: array for x, array in self.kept.items() if x in needed}
        to_keep = self.keep(needed, self.row_passes[self.row_passes.index(row_pass) + 1 :])
        for steps, is_kept in self.batches():
            points = [self.element(row, step) for step in steps]
            for step, point in zip(steps, points, strict=True):
                for load in needed:
                    if (load, step) in self.held:
                        point.give(load, self.held[load, step])
                    elif is_kept and load in at_hand:
                        point.give(load, b.load(at_hand[load], self.column(step), point.mask))
                    point.value(load)
            for step, point in zip(steps, points, strict=True):
                for load in to_keep if is_kept else ():
                    b.store(self.kept[load], self.column(step), point.value(load), point.mask)
                for dot in dots.values():
                    dot.add(point)
                for spread in spreads:
                    spread.add(point)
                self.visit(point, step, row_pass, {x: totals[x] for x in totals if x not in dots}, is_real)
            compensated.count(len(steps))
        own = [(x.attr, dots[x].result(self.thread) if x in dots else compensated.result(x)) for x in totals]
        results = across_team(b, team, self.thread, own)
        for term, result in zip(totals, results, strict=True):
            row.give(term, result)
        results = across_team(b, team, self.thread, [(Op.ADD, x.result(row)) for x in spreads])
        for term, result in zip(self.deviations, results, strict=True):
            row.give(term, result)

    def needed(self, row_pass: RowPass) -> list[Term]:
        roots = [*(x.args[0] for x in row_pass.reductions), *(store.value for store in row_pass.stores)]
        reached = terms.walk(roots, set(self.loop.find(Op.REDUCE)))
        return [x for x in self.loads if x in reached]

    def keep(self, loads: list[Term], later: list[RowPass]) -> list[Term]:
        """Choose the loads to keep in shared memory for later passes.

        A second block should still fit beside this one. But the rows of two such blocks on each multiprocessor may
        overflow L2, so a longer row takes all the memory, for as many of its first elements as fit.
        """
        is_alone = self.may_keep and self.team.teams == 1
        if self.is_held or not is_alone or not self.b.target.warp or not isinstance(self.width, int):
            return []
        chosen, room, each = [], self.b.target.shared_bytes, self.team.size * self.team.lanes
        for load in (x for x in loads if x not in self.kept and x.dtype is not dtypes.bool):
            if not any(load in self.needed(row_pass) for row_pass in later):
                continue
            length = self.width
            if length * sum(x.dtype.itemsize for x in (*self.kept, load)) > room // 2 - SPARE_BYTES:
                length = min(length, (room - SPARE_BYTES) // (each * load.dtype.itemsize) * each)
                if self.team.threads <= 512 or self.kept or self.parts > 1 or MIN_KEPT_SHARE * length < self.width:
                    continue
                self.kept_steps, self.b.resident = ceildiv(length, each), 0
            self.kept[load] = self.b.array("row", load.dtype, "shared", length)
            chosen.append(load)
        return chosen

    def visit(
        self, point: ElementEmitter, step: Index, row_pass: RowPass, totals: dict[Term, Val], is_real: Index
    ) -> None:
        b = self.b
        for term, total in totals.items():
            value = point.value(term.args[0])
            if self.team.lanes > 1:
                parts = value if isinstance(value, Lanes) else [value] * self.team.lanes
                value = reduce(lambda x, y: compute(b, term.attr, (x, y), term.dtype), parts)  # noqa: B023
            self.accumulate(term.attr, term, total, value, point)
        values = [point.value(x.value.args[0] if x in self.column_sums else x.value) for x in row_pass.stores]
        point.mask += (is_real,)
        for store, value in zip(row_pass.stores, values, strict=True):
            if store in self.column_sums:
                self.accumulate(Op.ADD, store.value, self.column_sums[store][index.high(step)], value, point)
            else:
                point.write(store, value)

    def store_column_sums(self, block: Index, number: Index) -> None:
        """Store this block's partial sums. The first team adds the other teams' sums to its own."""
        b, team = self.b, self.team
        start = ElementEmitter(b, {self.loop.part: block} if self.loop.part else {})
        for store, totals in self.column_sums.items():
            for step, total in enumerate(totals):
                value = b.each(b.read, total)
                if team.teams > 1:
                    shared = scratch(b, store.value.dtype, team.threads * team.lanes)
                    b.store(shared, self.thread * team.lanes + b.lane(team.lanes), value)
                    b.barrier()
                with b.when(b.holds((-number,))):
                    for other in range(1, team.teams):
                        slot = (other * team.size + self.member) * team.lanes + b.lane(team.lanes)
                        value = b.op(Op.ADD, value, b.load(shared, slot))
                    self.element(start, step).write(store, value)
                if team.teams > 1:
                    b.barrier()
