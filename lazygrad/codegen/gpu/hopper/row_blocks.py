"""The order in which the blocks of an attention kernel take its rows, and go through their keys."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from lazygrad.codegen.attention import Attention
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Index, ceildiv

ROWS = 128


class Item(NamedTuple):
    """`ROWS` rows, and the tiles of keys that they see."""

    number: Index  # among this block's
    batch: ElementEmitter
    top: Index
    first: Index
    steps: Index
    turn: Index  # of its first step, among all of this block's


class RowBlocks:
    """Under a causal mask, the work evens out if a block takes a long item and then a short one.

    All begin with the tile that they have in common, so that they read the same memory at about the same time. The
    batch runs from its end, which the kernel before has left in L2, to its start, where the next kernel begins.
    """

    def __init__(self, b: Writer, attention: Attention, keys: int) -> None:
        self.b, self.attention, self.keys = b, attention, keys
        self.down, self.tiles = ceildiv(attention.row.extent, ROWS), ceildiv(attention.key.extent, keys)
        self.items, self.runs_backward = attention.batches * self.down, attention.visibility.hides_first_keys
        self.together = 2 if attention.visibility.conditions and index.hint(self.items) > b.target.cores else 1
        self.blocks = index.minimum(ceildiv(self.items, self.together), b.target.cores)

    def each_item(self) -> Iterator[Item]:
        """Write the loop over this block's items."""
        b, cores, together, down = self.b, self.b.target.cores, self.together, self.down
        turns, block = b.variable("turn", b.const(0, dtypes.int32)), b.name(b.block, self.blocks)
        with b.loop("round", ceildiv(self.items, cores * together) * together, rolled=True) as number:
            item = (number // together * cores + block) * together + number % together
            with b.when(b.holds((self.items - 1 - item,))):
                which, n = index.unflatten(b.guarded(item, self.items), (self.attention.batches, down))
                # From the longest to the shortest, or in pairs: the longest, the shortest, the next longest, and so on.
                rank = n // together + n % together * (down - 1 - n // 2 * 2)
                batch = ElementEmitter(b).at(self.attention.loop.roles.batch, self.attention.batches - 1 - which)
                top = b.name(b.index(rank if self.runs_backward else down - 1 - rank), down) * ROWS
                first, steps = self.attention.visibility.tiles(batch, top, ROWS, self.keys)
                turn = b.name(b.read(turns), 1 << 30)
                yield Item(number, batch, top, first, steps, turn)
                b.assign(turns, b.index(turn + steps, dtypes.int32))

    def each_step(self, item: Item, skipped: int = 0) -> Iterator[Index]:
        """Write the loop over an item's tiles of keys, but for the first few."""
        with self.b.loop("step", self.tiles, item.steps - skipped, rolled=True) as step:
            yield step + skipped

    def left(self, item: Item, step: Index) -> Index:
        """The first key of a step."""
        tile = item.first + (item.steps - 1 - step if self.runs_backward else step)
        return self.b.name(self.b.index(tile), self.tiles) * self.keys
