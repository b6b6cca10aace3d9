"""Binary search and a stable merge sort, as formulas over the last axis."""

from __future__ import annotations

from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Operand, Value, constant, where
from lazygrad.runtime.memory import OutOfMemoryError

RUN = 64  # the longest row that is sorted by comparing all pairs; a power of two
LONGEST = 1 << 38  # the indices of this row take 2 TiB, and its merges take seconds to compile


def sort_keys(x: Value) -> Value:
    """Integers in the order of the elements, in which NaN is greatest and the two zeros are equal."""
    dtype = dtypes.int64 if x.dtype.itemsize == 8 else dtypes.int32
    if not x.dtype.is_floating_point:
        return x.to(dtype)
    bits = m.bitcast(x.wide(), dtype)
    return where(m.isnan(x), dtype.highest, where(bits < 0, -(bits & dtype.highest), bits))


def count_before(keys: Value, start: Operand, length: Operand, longest: int, x: Value, inclusive: Value) -> Value:
    """How many of the `length` sorted keys from `start` on are less than `x`, or equal to it where `inclusive`."""
    batch = [build.positions(x.shape, axis) for axis in range(keys.ndim - 1)]
    found = build.full(x.shape, 0, dtypes.int64)
    for bit in reversed(range(longest.bit_length())):
        more = found + (1 << bit)
        key = build.gather(keys, [*batch, more + start - 1])
        found = where((more <= length) & _precedes(key, x, inclusive), more, found)
    return found


def bisect(rows: Value, x: Value, right: bool) -> Value:
    """Where `x` belongs in sorted rows. As in PyTorch, the search goes to the right of each NaN that it meets."""
    batch, wanted = [build.positions(x.shape, axis) for axis in range(rows.ndim - 1)], sort_keys(x)
    low, high = build.full(x.shape, 0, dtypes.int64), build.full(x.shape, rows.shape[-1], dtypes.int64)
    for _ in range(rows.shape[-1].bit_length()):
        middle = m.quotient(low + high, 2)
        met = build.gather(rows, [*batch, middle])
        goes_right = (low < high) & (_precedes(sort_keys(met), wanted, constant(right)) | m.isnan(met))
        low, high = where(goes_right, middle + 1, low), where(goes_right, high, middle)
    return low


def _precedes(a: Value, b: Value, wins_ties: Value) -> Value:
    return (a < b) | (a.eq(b) & wins_ties)


def _ranks(keys: Value) -> Value:
    """Each element's place in its sorted row, by counting those that go before it."""
    last, place = keys.ndim - 1, build.iota(keys.shape[-1])
    before = _precedes(build.unsqueeze(keys, last), build.unsqueeze(keys, last + 1), place < build.unsqueeze(place, 1))
    return build.reduce(before.to(dtypes.int32), Op.ADD, [last + 1]).to(dtypes.int64)


def _merged_places(keys: Value, run: int) -> Value:
    """Each element's place once the sorted runs are merged in pairs: its offsets in the two runs add up."""
    length = keys.shape[-1]
    place = build.iota(length)
    sibling = (place & -run) ^ run
    found = count_before(keys, sibling, m.minimum(length - sibling, run), run, keys, inclusive=sibling < place)
    return (place & ~run) + found


def _moved(x: Value, places: Value) -> Value:
    return build.scatter(build.full(places.shape, 0, x.dtype), build.along(places, places.ndim - 1), x)


def sorted_order(rows: Value, descending: bool = False) -> Value:
    """The indices that sort each row. Equal elements keep their order."""
    keys, length = ~sort_keys(rows) if descending else sort_keys(rows), rows.shape[-1]
    if length > LONGEST:
        raise OutOfMemoryError(f"a row of {length:,} elements is too large to sort. Check what has been broadcast.")
    order = build.iota(length)
    if length <= RUN:
        return _moved(order, _ranks(keys))
    places = build.joined_blocks(_ranks(build.in_blocks(keys, RUN, keys.dtype.highest)), length) + (order & -RUN)
    run = RUN
    while run < length:
        keys, order = _moved(keys, places), _moved(order, places)
        places = _merged_places(keys, run)
        run *= 2
    return _moved(order, places)
