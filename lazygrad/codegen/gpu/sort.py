"""Sorting for blocks of threads: a bitonic network for a short row, and one pass of a radix sort for a long one."""

from __future__ import annotations

from functools import reduce
from itertools import accumulate

from lazygrad.codegen.builder import Lanes
from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.codegen.gpu.loops import block_size
from lazygrad.codegen.gpu.scan import each_lane, sum_of_earlier_threads
from lazygrad.codegen.ir import Array, Reg
from lazygrad.codegen.items import Items
from lazygrad.codegen.sort import Region, write_serial_sort
from lazygrad.codegen.writer import Writer
from lazygrad.graph import index
from lazygrad.graph.dtypes import int16, int32, int64
from lazygrad.graph.index import Index, ceildiv, high, power_of_two, typical
from lazygrad.graph.ops import Op
from lazygrad.schedule.loop import Loop


def write_sort(b: Writer, loop: Loop) -> None:
    """A team of threads sorts each row, and a block has one team or several."""
    if b.target.emulates_threads:
        return write_serial_sort(b, loop)
    items = Items(loop)
    (length,), (wanted,), dtype = items.operand_shapes[0], items.sizes, items.operands[0].dtype
    team = min(power_of_two(typical(length)) // 2, block_size(b, 512))
    teams = max(block_size(b, 128) // team, 1)
    block, thread = b.launch(ceildiv(items.count, teams), teams * team)
    number, member = block * teams + thread // team, thread % team
    item, has_row = ElementEmitter(b).at(loop.outer, b.clamped(number, items.count)), items.count - 1 - number
    keys, places = (
        Region(b, *items.workspace(item, n))
        if loop.workspace
        else Region(b, b.array(name, x, "shared", teams * length), thread // team * length)
        for n, (name, x) in enumerate((("keys", dtype), ("places", int32)))
    )
    with b.loop("j", ceildiv(length, team)) as j, b.when(b.holds((has_row, length - 1 - j * team - member))):
        at = b.guarded(j * team + member, length)
        keys.store(at, items.read(item, 0, [at]))
        places.store(at, b.index(at))
    _sort_by_network(b, keys, places, length, team, member, b.holds((has_row,)))
    with b.loop("j", ceildiv(wanted, team)) as j, b.when(b.holds((has_row, wanted - 1 - j * team - member))):
        at = b.guarded(j * team + member, wanted)
        items.write(item, [at], {0: keys.load(at), 1: b.cast(places.load(at), int64)})


def _sort_by_network(
    b: Writer, keys: Region, places: Region, length: Index, team: int, member: Index, has_row: Reg | None
) -> None:
    """Each merge starts by comparing mirror images. So the lesser key always goes first, and no row needs padding."""
    scope, most = "global" if keys.array.space == "global" else "block", (high(length) - 1).bit_length()
    end, one = b.index(length, int32), b.const(1, int32)
    levels: Index = most
    most_turns = ceildiv(1 << most >> 1, team)
    turns: Index = most_turns
    if not isinstance(length, int):
        bits = reduce(Reg.__add__, (b.cast(end > 1 << n, int32) for n in range(most)))
        levels, turns = b.name(bits, most + 1), ceildiv(b.name(one << bits >> 1, 1 << most), team)
    b.barrier(scope)
    with b.loop("level", most, levels) as level, b.loop("step", most, level + 1) as step:
        distance = one << b.index(level - step, int32)
        flipped = b.select(b.op(Op.EQ, b.index(step, int32), 0), distance + distance - 1, distance)
        with b.loop("j", most_turns, turns) as j:
            pair = b.index(j * team + member, int32)
            lower = pair + pair - (pair & (distance - 1))
            exists = (lower ^ flipped) < end
            with b.when(exists if has_row is None else exists & has_row):
                first, second = b.name(lower, length), b.name(lower ^ flipped, length)
                key, other, place, later = (x.load(at) for x in (keys, places) for at in (first, second))
                with b.when((other < key) | (b.op(Op.EQ, other, key) & (later < place))):
                    for region, x, y in ((keys, other, key), (places, later, place)):
                        region.store(first, x)
                        region.store(second, y)
        b.barrier(scope)


def write_radix_pass(b: Writer, loop: Loop) -> None:
    """A block orders its tile in shared memory first, so that keys with one digit leave it side by side.

    It orders words that have a key's digit above its slot in the tile. Slots past the row's end sort last.
    """
    items = Items(loop)
    (length,), _, (radix, tiles) = items.operand_shapes
    threads, each = items.routine.threads, items.routine.each
    (block, thread), size = b.launch(items.count * tiles, threads), threads * each
    row, tile = ElementEmitter(b).at(loop.outer, block // tiles), block % tiles
    filled, slots = index.minimum(length - tile * size, size), [n * threads + thread for n in range(each)]
    keys, places = (b.array("tile", x.dtype, "shared", size) for x in items.operands[:2])
    words, offsets = b.array("words", int32, "shared", size), b.array("offsets", places.dtype, "shared", radix)
    spread = b.lane(each) * threads + thread
    inside = (length - 1 - tile * size - spread,)
    own_keys, own_places = (items.read(row, n, [tile * size + spread], inside) for n in (0, 1))
    b.store(keys, spread, own_keys)
    b.store(places, spread, own_places)
    for slot, key, exists in zip(slots, each_lane(own_keys, each), each_lane(b.holds(inside), each), strict=True):
        b.store(words, slot, b.select(exists, b.cast(key, int32) & 255, 255) << 16 | b.index(slot, int32))
    b.barrier()
    with b.loop("nibble", 2) as nibble:
        _order_by_nibble(b, words, b.index(16 + 4 * nibble, int32), thread, threads)
    for slot in slots:  # the last key with each digit knows how far they all move
        digit, following = (b.load(words, index.minimum(at, size - 1)) >> 16 for at in (slot, slot + 1))
        is_last = b.op(Op.EQ, b.index(slot + 1, int32), b.index(filled, int32))
        with b.when(b.holds((filled - 1 - slot,))), b.when(is_last | b.op(Op.NE, digit, following)):
            end = items.read(row, 2, [b.name(b.read(digit), radix), tile])
            b.store(offsets, b.name(digit, radix), end - b.index(slot + 1, end.dtype))
    b.barrier()
    rest = 8 * keys.dtype.itemsize - 8
    for slot in slots:
        with b.when(b.holds((filled - 1 - slot,))):
            word = b.load(words, slot)
            to = b.load(offsets, b.name(word >> 16, radix)) + b.index(slot, places.dtype)
            key, place = (b.load(x, b.name(word & 0xFFFF, size)) for x in (keys, places))
            items.write(row, [b.name(to, length)], {0: (key >> 8 & (1 << rest) - 1) | key << rest, 1: place})


def _order_by_nibble(b: Writer, words: Array, shift: Reg, thread: Index, threads: int) -> None:
    """A stable counting sort by four bits. A thread counts its own neighbours in the sixteen nibbles of a register."""
    size = high(words.length)
    each, counters = size // threads, b.array("counters", int16, "shared", 16 * threads)
    own, seen, found = each_lane(b.load(words, thread * each + b.lane(each)), each), b.const(0, int64), []
    for word in own:
        nibble = word >> shift & 15
        bit = b.cast(nibble << 2, int64)
        found.append((word, b.name(nibble, 16), b.cast(seen >> bit, int32) & 15))
        seen = seen + (b.const(1, int64) << bit)
    for n in range(16):
        b.store(counters, n * threads + thread, b.cast(seen >> 4 * n & 15, int16))
    b.barrier()
    run = thread * 16 + b.lane(16)
    counts = [b.cast(x, int32) for x in b.load(counters, run)]
    before = sum_of_earlier_threads(b, reduce(Reg.__add__, counts), thread, threads)
    b.store(counters, run, Lanes(b.cast(x, int16) for x in accumulate(counts[:-1], initial=before)))
    b.barrier()
    for word, digit, rank in found:
        b.store(words, b.name(b.cast(b.load(counters, digit * threads + thread), int32) + rank, size), word)
    b.barrier()
