"""Streams a product's operands through shared memory. While one pair of tiles is used, the next is on its way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from lazygrad.codegen.builder import Val
from lazygrad.codegen.ir import Array
from lazygrad.codegen.point import Point
from lazygrad.codegen.product import Operand, Product
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Index


class Tiles(ABC):
    """Two tiles of one operand, each `extent` by `depth`, which a block fills in turn."""

    shared: Array

    def __init__(
        self, batch: Point, operand: Operand, dtype: DType, start: Index, extent: int, depth: int, lanes: int
    ) -> None:
        self.batch, self.operand, self.dtype = batch, operand, dtype
        self.start, self.extent, self.depth, self.lanes = start, extent, depth, lanes
        across, along = operand.paces()
        self.along_sum = along <= across  # the way that global memory runs

    @abstractmethod
    def slot(self, step: Index, free: Index, k: Index) -> Index:
        """Where an element lies in `shared`."""

    def fetch(self, thread: Index, step: Index) -> Iterator[tuple[Array, Index, Val]]:
        """This thread's share of a tile, and where each part goes."""
        b = self.batch.writer
        threads = b.launch_size[1]
        each = self.extent * self.depth // threads
        lanes = min(each, self.lanes)
        for turn in range(each // lanes):
            item = (turn * threads + thread) * lanes + b.lane(lanes)
            if self.along_sum:
                free, k = index.unflatten(item, (self.extent, self.depth))
            else:
                k, free = index.unflatten(item, (self.depth, self.extent))
            value = self.operand.fetch(self.batch, self.start + free, step * self.depth + k, self.dtype)
            yield self.shared, self.slot(step, free, k), value


def sum_over_tiles(product: Product, thread: Index, sides: Sequence[Tiles]) -> Iterator[Index]:
    """Writes the loop over the summed axis. The caller writes the arithmetic on a step's tiles when it is yielded."""
    b, depth = sides[0].batch.writer, sides[0].depth

    def fetch(step: Index) -> list[tuple[Array, Index, Val]]:
        return [part for side in sides for part in side.fetch(thread, step)]

    def publish(parts: list[tuple[Array, Index, Val]]) -> None:
        for part in parts:
            b.store(*part)
        b.barrier()

    publish(fetch(0))
    with b.loop("step", index.ceildiv(product.k, depth)) as step:
        upcoming = fetch(step + 1) if index.high(product.k) > depth else []
        yield step
        publish(upcoming)


def zeros(b: Writer, dtype: DType, length: int) -> Array:
    sums = b.array("sums", dtype, "private", length)
    with b.loop("i", length, unrolled=True) as i:
        b.store(sums, i, b.const(0, dtype))
    return sums
