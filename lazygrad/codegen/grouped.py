"""Grouped products for the GEMM templates. Each block looks up the group of its tile, and the rest is unchanged."""

from __future__ import annotations

from dataclasses import replace

from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.product import Product, Tile
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Index, ceildiv
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, count
from lazygrad.schedule.tuning.grouped import Groups, groups_of


def product_of(loop: Loop, target: Target) -> Product:
    """The product of a contraction's loop, or of a grouped product's."""
    if loop.kind is Kind.CONTRACT:
        return Product(loop)
    groups = groups_of(loop, target)
    return (_GroupedRows if groups.cuts_rows else _GroupedSums)(groups, target)


class _Grouped(Product):
    is_grouped = True

    def __init__(self, groups: Groups, target: Target) -> None:
        super().__init__(groups.contraction)
        self.groups, self.items, self.count = groups, self.batch[:-1], groups.group.extent
        self.sizes = groups.sizes(1 if target.is_gpu else 2)  # a CPU's task packs B once if it has the whole group

    def end(self, item: ElementEmitter, group: Index) -> Index:
        return item.at([self.groups.group], group).index(self.groups.end)

    def span(self, item: ElementEmitter, group: Index, length: Index) -> tuple[Index, Index]:
        """Where a group starts and ends. The one after the last has all that is left of the axis."""
        b = item.writer

        def choose(condition: Index, x: Index, otherwise: Index) -> Index:
            return b.name(b.select(b.holds((condition,)), *_wide(b, x, otherwise)), length + 1)

        start = choose(group - 1, self.end(item, index.maximum(group - 1, 0)), 0)
        return start, choose(self.count - 1 - group, self.end(item, b.clamped(group, self.count)), length)


class _GroupedSums(_Grouped):
    """Each group has a whole result, and sums over its own part of the axis."""

    def __init__(self, groups: Groups, target: Target) -> None:
        super().__init__(groups, target)
        self.length = self._length = index.loop("length", self.k + 1)
        self.a, self.b = (replace(x, stop=self.length) for x in (self.a, self.b))

    def tile(self, b: Writer, number: Index, rows: int, columns: int) -> Tile:
        tile = super().tile(b, number, rows, columns)
        start, end = self.span(tile.batch, tile.batch.index(self.groups.group), self.k)
        length = index.maximum(end - start, 0)  # bad offsets raise later, and must do no harm here
        found = {self.groups.start: start, self._length: _named(b, length, self.k + 1)}
        return tile._replace(batch=ElementEmitter(b, tile.batch.values | found))


class _GroupedRows(_Grouped):
    """Each group's rows are cut into tiles, from its first row on.

    The tiles of group `g` are numbered from `start // rows + g`. That leaves room for them all, and needs no sum over
    the groups before it. A number that is left over has no rows. The rows after the last group are one more group,
    whose sums have no terms.
    """

    def __init__(self, groups: Groups, target: Target) -> None:
        super().__init__(groups, target)
        self.bottom = self._bottom = index.loop("bottom", self.m + 1)
        self._is_busy = index.loop("is_busy", 2)
        self.length = self.k * self._is_busy

    @property
    def is_in_runs(self) -> bool:
        return super().is_in_runs and self.a.along_sum  # a tile may start in the middle of a run of rows

    def grid(self, rows: int, columns: int) -> tuple[Index, Index, Index]:
        return count(self.items), self.m // rows + self.count + 1, ceildiv(self.n, columns)

    def tile(self, b: Writer, number: Index, rows: int, columns: int) -> Tile:
        which, down, across = index.unflatten(number, self.grid(rows, columns))
        item = ElementEmitter(b).at(self.items, which)
        group = self._search(item, down, rows)
        start, end = self.span(item, group, self.m)
        top = _named(b, index.minimum(start + (down - start // rows - group) * rows, end), self.m + 1)
        is_busy = b.holds((end - 1 - top, self.count - 1 - group))
        found = {
            self.groups.group: b.clamped(group, self.count),
            self._bottom: end,
            self._is_busy: b.name(b.select(is_busy, *_wide(b, 1, 0)), 2),
        }
        return Tile(ElementEmitter(b, item.values | found), top, across * columns)

    def _search(self, item: ElementEmitter, tile: Index, rows: int) -> Index:
        """The last group whose tiles start at or before this one, by bisection."""
        b, bits = item.writer, index.high(self.count).bit_length()
        found = b.variable("group", b.const(0, dtypes.int64))
        with b.loop("bit", bits) as bit:
            so_far = b.read(found)
            trial = so_far + b.op(Op.SHL, *_wide(b, 1, bits - 1 - bit))
            before = b.name(trial - 1, 1 << bits)
            first_tile = self.end(item, b.clamped(before, self.count)) // rows + before + 1
            b.assign(found, b.select(b.holds((self.count - 1 - before, tile - first_tile)), trial, so_far))
        return b.name(b.read(found), self.count + 1)


def _wide(b: Writer, *indices: Index) -> list[object]:
    return [b.index(x, dtypes.int64) for x in indices]


def _named(b: Writer, x: Index, extent: Index) -> Index:
    """A variable for an index that lies in `range(extent)`, though its form does not show that."""
    return b.name(b.index(x), extent)
