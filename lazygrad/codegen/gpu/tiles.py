"""Streams a product's operands through shared memory. While one pair of tiles is used, the next is on its way."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from lazygrad.codegen.builder import Val
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.ir import Array
from lazygrad.codegen.product import Product, fetch
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Index
from lazygrad.schedule.tuning.operands import Operand


class Tiles(ABC):
    """Two tiles of one operand, each `extent` by `depth`, which a block fills in turn."""

    shared: Array
    strip = 0  # how much of a line neighbouring threads take, if not all of it

    def __init__(
        self, batch: ElementEmitter, operand: Operand, dtype: DType, start: Index, extent: int, depth: int, lanes: int
    ) -> None:
        self.batch, self.operand, self.dtype = batch, operand, dtype
        self.start, self.extent, self.depth, self.lanes = start, extent, depth, lanes
        self.along_sum = operand.along_sum

    @abstractmethod
    def slot(self, step: Index, free: Index, k: Index) -> Index:
        """Where an element lies in `shared`."""

    def rounded(self, value: Val) -> Val:
        return value

    def share(self, thread: Index) -> Iterator[tuple[Index, Index]]:
        """This thread's vectors in a tile: where each lies along the free axis, and along the summed one."""
        b = self.batch.writer
        threads = b.launch_size[1]
        each = self.extent * self.depth // threads
        lanes = min(each, self.lanes)
        lines, length = (self.extent, self.depth) if self.along_sum else (self.depth, self.extent)
        strip = min(length, self.strip or length)
        for turn in range(each // lanes):
            item = (turn * threads + thread) * lanes + b.lane(lanes)
            strips, line, along = index.unflatten(item, (length // strip, lines, strip))
            along += strips * strip
            yield (line, along) if self.along_sum else (along, line)

    def fetch(self, thread: Index, step: Index, front: Index) -> Iterator[tuple[Tiles, Index, Val]]:
        """This thread's share of the tile that starts at `front` of the summed axis, and where each part goes."""
        for free, k in self.share(thread):
            slot = self.slot(step, free, k)
            yield self, slot, fetch(self.operand, self.batch, self.start + free, front + k, self.dtype)


def sum_over_tiles(product: Product, thread: Index, sides: Sequence[Tiles]) -> Iterator[Index]:
    """Writes the loop over the summed axis. The caller writes the arithmetic on a step's tiles when it is yielded."""
    batch, depth = sides[0].batch, sides[0].depth
    b, steps, first = batch.writer, product.steps(depth), product.first_step(batch, depth)

    def request(step: Index) -> list[tuple[Tiles, Index, Val]]:
        front = (first + b.clamped(step, steps)) * depth  # to fetch the last tile twice is cheaper than a test
        return [part for side in sides for part in side.fetch(thread, step, front)]

    def publish(parts: list[tuple[Tiles, Index, Val]]) -> None:
        for side, slot, value in parts:
            b.store(side.shared, slot, side.rounded(value))
        b.barrier()

    publish(request(0))
    with b.loop("step", steps, product.steps_taken(batch, depth)) as step:
        upcoming = request(step + 1) if steps != 1 else []
        yield step
        publish(upcoming)


def zeros(b: Writer, dtype: DType, length: int, name: str = "sums") -> Array:
    sums = b.array(name, dtype, "private", length)
    with b.loop("i", length, unrolled=True) as i:
        b.store(sums, i, b.const(0, dtype))
    return sums
