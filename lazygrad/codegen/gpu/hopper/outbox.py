"""Attention's results on their way to device memory through the copy engine, so that no consumer waits for a store."""

from __future__ import annotations

from lazygrad.codegen.attention import Attention
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.flash import Rows
from lazygrad.codegen.gpu.hopper.row_blocks import ROWS
from lazygrad.codegen.gpu.hopper.tiles import Tile
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.index import Index
from lazygrad.graph.target import MMA_WARP
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Store
from lazygrad.schedule.tuning.operands import Operand

WARP_ROWS = 16


def result_tiles(attention: Attention, room: int) -> dict[Store, Tile]:
    """A warp's tile for each store, or none unless all are matrices in half precision that fit in so many bytes."""
    axes = (attention.row,), (attention.feature,)
    stores = [x for x in attention.stores if x not in attention.per_row]
    tiles = {x: Tile(Operand(terms.load(*x.place), *axes), WARP_ROWS, attention.width) for x in stores}
    if not all(x.buffer.dtype.is_half and tile.operand.matrix and tile.along_sum for x, tile in tiles.items()):
        return {}
    fit = sum(x.nbytes for x in tiles.values()) * (ROWS // WARP_ROWS) <= room
    return tiles if fit and index.divides(8, attention.feature.extent) else {}


class Outbox:
    """Each warp has tiles of its own, so none waits for another."""

    def __init__(self, b: Writer, attention: Attention, tiles: dict[Store, Tile]) -> None:
        self.b, self.attention, self.tiles = b, attention, tiles
        self.arrays = {
            x: b.array("outbox", x.buffer.dtype, "shared", tile.nbytes // 2 * (ROWS // WARP_ROWS), alignment=1024)
            for x, tile in tiles.items()
        }

    def send(self, rows: Rows, warp: Index) -> None:
        """Do the fused work on a warp's rows, and start their copies. `warp` counts those of both consumers."""
        b, attention, member = self.b, self.attention, rows.thread % MMA_WARP
        features = attention.feature.extent
        b.ptx("wait_for_staging", "cp.async.bulk.wait_group.read 0;")
        b.barrier("warp")
        for half, row, share in rows.each_finished():
            for group in range(index.ceildiv(index.high(features), 8)):
                column = b.clamped(group, features // 8) * 8 + rows.column(0)
                point = row.at([attention.feature], column)
                for term, sums in zip(attention.results, rows.sums, strict=False):
                    point.give(term, rows.pair(sums, group, half, share))
                for store, tile in self.tiles.items():
                    place = tile.place(b, member // 4 + half * 8, group * 8 + member % 4 * 2) + b.lane(2)
                    b.store(self.arrays[store], warp * (tile.nbytes // 2) + place, point.value(store.value))
        b.ptx("show_to_async_units", "fence.proxy.async.shared::cta;")
        b.barrier("warp")
        self._copy(rows.batch, rows.top, warp, member)

    def _copy(self, batch: ElementEmitter, top: Index, warp: Index, member: Index) -> None:
        b = self.b
        with b.when(b.holds((-member, self.attention.row.extent - 1 - top))):
            for store, tile in self.tiles.items():
                tile.store(batch, b.shared_address(self.arrays[store]) + warp * tile.nbytes, top, 0)

    def finish(self) -> None:
        """Shared memory must outlast the copies from it."""
        self.b.ptx("wait_for_copies", "cp.async.bulk.wait_group 0;")
