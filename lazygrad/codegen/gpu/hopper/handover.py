"""A product's epilogue in warps of its own, so that the consumers go straight on to their next tile.

A consumer rounds its sums and leaves them in shared memory. The epilogue's threads read them there in runs, and do the
rest of the fused work as a map would. They are a fourth warpgroup, or the producer's three idle warps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

from lazygrad.codegen import ir
from lazygrad.codegen.builder import Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.hopper.epilogue import rounded_pair
from lazygrad.codegen.gpu.hopper.pipeline import GROUP, Barriers
from lazygrad.codegen.gpu.warps import store_matrices, unpacked
from lazygrad.codegen.product import Product, Tile
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Index, ceildiv
from lazygrad.graph.target import MMA_WARP
from lazygrad.schedule import terms
from lazygrad.schedule.loop import bulk, count
from lazygrad.schedule.terms import Term
from lazygrad.schedule.tuning.operands import run_length
from lazygrad.schedule.tuning.results import result_runs, rounding
from lazygrad.schedule.tuning.tiling import Tiling

ITEMS = 4  # runs that a thread works on at once
STRIP = 64  # elements of a line that neighbouring threads take
PADDING = 8  # elements after each line, so that eight lines start in different banks
MAX_EARLY_WORDS = 12  # for each run
AHEAD = 2  # pieces whose loads are brought into L2 before they start

Place: TypeAlias = Callable[[Index], Tile]  # gives the tile that follows so many of this block's


class Handover:
    """Each consumer has a stage for its rows. A stage has lines that run the way that the result does in memory.

    The epilogue goes through a stage in pieces, each of which is a strip of some lines.
    """

    def __init__(self, b: Writer, product: Product, t: Tiling) -> None:
        found = rounding(product.loop)
        assert found
        self.b, self.product, self.tiling, (self.rounded, column_terms) = b, product, t, found
        self.down, self.lanes = result_runs(product.loop, product.a.free, product.b.free)
        self.lines, self.length = (t.columns, t.own_rows) if self.down else (t.own_rows, t.columns)
        self.pitch, self.warps = self.length + PADDING, 4 if t.has_epilogue_group else 3
        self.results = b.array("results", self.rounded.dtype, "shared", t.consumers * self.lines * self.pitch)
        self.columns = {x: b.array("columns", dtypes.float32, "shared", 2 * t.columns) for x in column_terms}
        self.nbytes = max(x.end for x in (self.results, *self.columns.values()))
        self.barriers = Barriers(b, "results", t.consumers)
        self.piece_lines = ITEMS * MMA_WARP * self.lanes // STRIP
        self.grid = t.consumers, self.lines // self.piece_lines, ceildiv(self.length, STRIP)
        self.pieces = math.prod(self.grid)
        after = set(terms.walk((store.value for store in product.stores), {self.rounded}))
        self.loads = [x for x in product.loop.find(terms.LOAD) if x in after and not x.sources]
        self.early = {x: b.array("early", dtypes.int32, "private", ITEMS * self.words(x)) for x in self.streamed()}

    def words(self, load: Term) -> int:
        return self.lanes * load.dtype.itemsize // 4

    def streamed(self) -> list[Term]:
        """The matrices that lie as the result does, as far as there are registers to load them a piece ahead."""
        along, places = (self.product.a if self.down else self.product.b).free, bulk(self.product.loop)
        found: list[Term] = []
        for x in self.loads:
            is_plain = x.attr.place in places and not x.attr.mask and x.dtype.is_floating_point
            fits = self.words(x) <= 4 and sum(map(self.words, [*found, x])) <= MAX_EARLY_WORDS
            if is_plain and fits and run_length(x.attr.offset, along, self.lanes) == self.lanes:
                found.append(x)
        return found

    def open(self) -> None:
        self.barriers.open(GROUP // MMA_WARP, self.pieces // self.barriers.stages)

    def arrive(self, barrier: Index, thread: Index) -> None:
        """One thread arrives for its warp."""
        b = self.b
        b.barrier("warp")
        with b.when(b.holds((-(thread % MMA_WARP),))):
            b.ptx("arrive", "mbarrier.arrive.shared::cta.b64 _, [%0];", barrier)

    def give(self, sums: ir.Array, done: Index, consumer: Index, thread: Index) -> None:
        """A consumer's part. Its first wait is for the epilogue too, which has to store the first column terms."""
        b, t = self.b, self.tiling
        self.barriers.wait(self.barriers.free(consumer), done)
        member, start = thread % MMA_WARP, b.shared_address(self.results) + consumer * self.lines * self.pitch * 2
        row, column = thread // MMA_WARP * 16 + member // 8 % 2 * 8, member // 16 * 8  # of the square that it addresses
        for strip in range(0, t.columns, STRIP):
            lefts = range(strip, min(strip + STRIP, t.columns), 16)
            points = {n: self.with_column_terms(done, n + member % 4 * 2) for x in lefts for n in (x, x + 8)}
            for top in range(0, t.own_rows, 64):
                for left in lefts:
                    first = (top // 64 * t.columns + left) // 2
                    pairs = ((points[left + n // 2 * 8], sums, first + n * 2) for n in range(4))
                    words = [rounded_pair(self.product, self.rounded, *pair) for pair in pairs]
                    line, along = (left + column, top + row) if self.down else (top + row, left + column)
                    store_matrices(b, start + ((line + member % 8) * self.pitch + along) * 2, words, self.down)
        self.arrive(self.barriers.full(consumer), thread)

    def with_column_terms(self, done: Index, column: Index) -> ElementEmitter:
        b, place = self.b, done % 2 * self.tiling.columns + column + self.b.lane(2)
        return ElementEmitter(b, given={term: b.load(array, place) for term, array in self.columns.items()})

    def take(self, place: Place, most_rounds: Index, rounds: Index, thread: Index) -> None:
        """The epilogue's part, for all of a block's tiles. Every warp has a piece of every stage."""
        b, member = self.b, thread % MMA_WARP
        warp = b.name(b.here(ir.UNIFORM, b.index(thread // MMA_WARP)), self.warps)

        def own_pieces() -> Iterator[Index]:
            most, own = (ceildiv(self.pieces - first, self.warps) for first in (0, warp))
            with b.loop("piece", most, own, rolled=True) as turn:
                yield b.guarded(turn * self.warps + warp, self.pieces)

        self.store_column_terms(place, 0, thread)
        for piece in own_pieces():
            self.arrive(self.barriers.free(index.unflatten(piece, self.grid)[0]), member)
        with b.loop("round", most_rounds, rounds, rolled=True) as done:
            tile = place(done)
            self.load_early(tile, warp, member)
            for turn in range(1, min(1 + AHEAD, self.pieces // self.warps)):
                self.prefetch(tile, warp + turn * self.warps, member)
            if self.columns:
                with b.when(b.holds((rounds - 2 - done,))):
                    self.store_column_terms(place, b.guarded(done + 1, most_rounds), thread)
            for piece in own_pieces():
                self.finish(tile, done, piece, member)

    def store_column_terms(self, place: Place, done: Index, thread: Index) -> None:
        """They alternate between two places. The consumers have left this one, since they handed over its last tile."""
        b, columns, (batch, _, left) = self.b, self.tiling.columns, place(done)
        own = [first + thread for first in range(0, columns, self.warps * MMA_WARP)]
        points = [batch.at(self.product.b.free, b.clamped(left + column, self.product.n)) for column in own]
        for term, array in self.columns.items():
            for column, value in zip(own, [point.value(term) for point in points], strict=True):
                b.store(array, done % 2 * columns + column, value, (columns - 1 - column,))

    def runs(self, piece: Index, member: Index) -> list[tuple[Index, Index, Index]]:
        """For each of a thread's runs in a piece: the stage, the line, and the place along that."""
        stage, band, strip = index.unflatten(piece, self.grid)
        across = STRIP // self.lanes
        line, along = band * self.piece_lines + member // across, strip * STRIP + member % across * self.lanes
        return [(stage, line + item * MMA_WARP // across, along) for item in range(ITEMS)]

    def position(self, tile: Tile, stage: Index, line: Index, along: Index) -> tuple[Index, Index]:
        row, column = (along, line) if self.down else (line, along)
        return tile.top + stage * self.tiling.own_rows + row, tile.left + column

    def addresses(self, load: Term, tile: Tile, piece: Index, member: Index) -> list[ir.Element]:
        """Where a thread's runs start in a matrix. One that is past an edge reads the last run before it."""
        b, product, found = self.b, self.product, []
        units = (self.lanes, 1) if self.down else (1, self.lanes)
        for run in self.runs(piece, member):
            point = tile.batch
            for axis, x, unit in zip((product.a.free, product.b.free), self.position(tile, *run), units, strict=True):
                point = point.at(axis, b.clamped(x // unit, count(axis) // unit) * unit)
            found.append(ir.Element(b.buffer(load.attr.buffer), b.index(point.index(load.attr.offset))))
        return found

    def prefetch(self, tile: Tile, piece: Index, member: Index) -> None:
        for load in self.early:
            for address in self.addresses(load, tile, piece, member):
                self.b.ptx("prefetch_run", "prefetch.global.L2 [%0];", address)

    def load_early(self, tile: Tile, piece: Index, member: Index) -> None:
        """Start a piece's loads. The words stay packed, since to take them apart would be to wait for them."""
        for load, array in self.early.items():
            words = self.words(load)
            text = f"ld.global.v{words}.b32 {{{', '.join(f'%{n}' for n in range(words))}}}, [%{words}];"
            for item, address in enumerate(self.addresses(load, tile, piece, member)):
                self.b.ptx("load_words", text, address, results=self.b.span(array, item * words, words))

    def take_early(self, load: Term, item: int) -> Val:
        b, length = self.b, self.words(load)
        words = b.load(self.early[load], item * length + b.lane(length))
        return unpacked(b, words, load.dtype) if load.dtype.is_half else b.bitcast(words, load.dtype)

    def finish(self, tile: Tile, done: Index, piece: Index, member: Index) -> None:
        """The next piece's loads come before a branch, and another follows the stores.

        The assembler would otherwise start those loads, or wait for them, in the middle of this piece's arithmetic.
        """
        b, product, runs, points = self.b, self.product, self.runs(piece, member), []
        early = [{load: self.take_early(load, item) for load in self.early} for item in range(ITEMS)]
        self.look_ahead(self.load_early, tile, piece, 1, member)
        self.barriers.wait(self.barriers.full(runs[0][0]), done)
        for given, (stage, line, start) in zip(early, runs, strict=True):
            inside, along = (self.length - 1 - start,), start + b.lane(self.lanes)
            given[self.rounded] = b.load(self.results, (stage * self.lines + line) * self.pitch + along, inside)
            batch = ElementEmitter(b, tile.batch.values, tile.batch.mask + inside, given)
            points.append(product.place(batch, *self.position(tile, stage, line, along)))
        self.arrive(self.barriers.free(runs[0][0]), member)
        for point in points:  # all loads start before the first is needed
            for load in self.loads:
                point.value(load)
        for point in points:
            point.store(product.stores)
        self.look_ahead(self.prefetch, tile, piece, 1 + AHEAD, member)

    def look_ahead(
        self, start: Callable[[Tile, Index, Index], None], tile: Tile, piece: Index, turns: int, member: Index
    ) -> None:
        """Start on the piece that this warp takes so many turns later, if the tile has one."""
        b, distance = self.b, turns * self.warps
        if self.early and distance < self.pieces:
            with b.when(b.holds((self.pieces - 1 - distance - piece,))):
                start(tile, b.guarded(piece + distance, self.pieces), member)
