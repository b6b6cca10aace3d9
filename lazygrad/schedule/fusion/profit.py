"""The merges that are possible, but would give a kernel that is slower than its parts."""

from __future__ import annotations

from collections import Counter

from lazygrad.graph.index import hint, product, variables
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target
from lazygrad.schedule.kinds import TRAITS, Kind
from lazygrad.schedule.loop import Loop, bulk, count, footprint, pace
from lazygrad.schedule.routines import item_coordinates, results_behind
from lazygrad.schedule.terms import LOAD, Buffer
from lazygrad.schedule.tuning.tiling import why_no_epilogue

MAX_WINDOW = 9  # overlapping loads of one buffer that a reduction takes on
MIN_CONTINUED_SUM = 2048
FEW_ELEMENTS = 1 << 14  # for which a launch costs more than any order of memory does


def why_slower(first: Loop, second: Loop, merged: Loop, target: Target) -> str | None:
    """Why two loops are better left apart, if they are."""
    if merged.kind is Kind.REDUCE and any(x.kind is Kind.MAP and _has_wide_window(x) for x in (first, second)):
        return "a reduction would load each of its windows anew in every pass, and with too few threads"
    if merged.kind is Kind.ROUTINE:
        return _why_not_after_tiles(merged)
    return None if continues_long_sum(merged) else why_no_epilogue(merged, target)


def continues_long_sum(loop: Loop) -> bool:
    """Whether a product is added to an earlier one, and is long enough for the wait for that to be a small part."""
    if loop.kind is not Kind.CONTRACT or hint(count(loop.inner)) < MIN_CONTINUED_SUM or len(loop.loads) != 3:
        return False
    offsets = {store.offset for store in loop.stores}
    sums = (x.args for x in loop.find(Op.ADD) if x.args[0].op == LOAD)
    return any(b.op is Op.CONTRACT and offsets == {a.attr.offset} for a, b in sums)


def _has_wide_window(loop: Loop) -> bool:
    """Whether it is a stencil, which reads each element of a large buffer many times."""
    if len(loop.loads) <= MAX_WINDOW:
        return False
    touched: Counter[Buffer] = Counter()
    for buffer, offset in set(bulk(loop)):
        touched[buffer] += footprint(buffer, offset)
    return any(hint(x.numel) >= FEW_ELEMENTS and n > MAX_WINDOW * hint(x.nbytes) for x, n in touched.items())


def _why_not_after_tiles(loop: Loop) -> str | None:
    result = results_behind(loop.stores[0])[0]
    if not result.routine.is_tiled:
        return None
    if len(loop.terms) > TRAITS[Kind.CONTRACT].max_terms:
        return "the kernel would be too large"
    moving = [x for x in item_coordinates(result.shape) if not isinstance(x, int)]
    whole = (offset for _, offset in loop.places if variables(offset).issuperset(moving))
    if hint(product(result.shape)) >= FEW_ELEMENTS and any(pace(offset, moving[-1]) > 1 for offset in whole):
        return "a tile's neighbours would lie apart in memory"
    return None
