"""Shortens the chains of small kernels around products with a vector, such as those that decode a token.

On a GPU each kernel that waits for another costs microseconds, however little it does. So sibling products share a
launch, and a small loop runs inside the blocks of the product that reads it, with its result in shared memory.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from lazygrad.graph import index
from lazygrad.graph.index import Expr, Index
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.packed import PackedProduct
from lazygrad.graph.target import Target
from lazygrad.schedule import terms
from lazygrad.schedule.allocation.assign import Schedule
from lazygrad.schedule.fusion.bundle import MAX_SIZES
from lazygrad.schedule.fusion.forwarding import forwarded, has_single_query
from lazygrad.schedule.fusion.fuse import MAX_ARGUMENTS
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, Store, arguments, count, footprint, runs_along_rows, spread
from lazygrad.schedule.terms import Buffer, Conditions, Term

NEARBY = 6  # loops that one may move past
MAX_MEMBERS = 4
MIN_LINES, MAX_WIDTH = 32, 8192  # of a matrix that small blocks suit
MAX_ANY_WORDS = 256  # of a packed line. Longer ones may get three warps, which do not fill such a block.
MAX_REPEATED = 2048  # points of a loop that every block of a product repeats
MAX_REPEATING = 1 << 23  # elements of that product's matrix. More would be too many blocks.
MAX_SLICE = 1 << 14  # points of a loop that one block takes. More are done sooner by many blocks.
MAX_LOCAL_BYTES = 8 << 10
MAX_TERMS = 96


def shorten_chains(schedule: Schedule, target: Target) -> Schedule:
    tests = multiplies_vectors, _is_batch_of_products, has_single_query
    if not target.runs_threads or not any(test(x) for x in schedule.loops for test in tests):
        return schedule
    return _with_steady_buffers(replace(schedule, loops=tuple(_Chaining(schedule, target).run())))


def _with_steady_buffers(schedule: Schedule) -> Schedule:
    """Tell the loops that can load ahead of their turn which of the plan's inputs they may load so."""
    loops, home = list(schedule.loops), schedule.home
    unchanged = set(schedule.inputs)  # so far
    steady = unchanged.difference(home(x) for loop in loops for x in loop.writes)
    for n, loop in enumerate(loops):
        is_small = loop.kind is Kind.REDUCE and index.hint(count(loop.outer + loop.inner)) <= MAX_SLICE  # as a norm is
        if is_small or multiplies_vectors(loop):
            loops[n] = loop.changed(steady=frozenset(steady.intersection(loop.reads)))
        elif has_single_query(loop):  # it reads nothing that it writes itself
            loops[n] = loop.changed(steady=frozenset(x for x in loop.reads if home(x) in unchanged))
        unchanged.difference_update(map(home, loop.writes))
    return replace(schedule, loops=tuple(loops))


def multiplies_vectors(loop: Loop) -> bool:
    """Whether it is a matrix times one vector or a few, or ends with such products."""
    if loop.members:
        return multiplies_vectors(loop.members[-1])
    if loop.kind is Kind.ROUTINE:
        return isinstance(loop.find(Op.ROUTINE)[0].attr.routine, PackedProduct)
    batch, rows, columns = loop.roles
    return loop.kind is Kind.REDUCE and not batch and not loop.part and bool(rows or columns)


def streamed_matrix(loop: Loop) -> tuple[int, int] | None:
    """The lines and the width of a product's matrix, if it is read along its lines and small blocks suit it."""
    if loop.members or loop.workspace or not multiplies_vectors(loop):
        return None
    if loop.kind is Kind.ROUTINE:
        (rows, width), (lines, words), *_ = loop.find(Op.ROUTINE)[0].attr.operand_shapes
        if not isinstance(words, int) or (words > MAX_ANY_WORDS and words != index.power_of_two(words)):
            return None
        lines *= rows
    elif runs_along_rows(loop):
        lines, width = count(loop.outer), count(loop.inner)
    else:
        return None
    if not isinstance(lines, int) or not isinstance(width, int) or lines < MIN_LINES:
        return None
    return (lines, width) if width <= min(max(8 * lines, 1024), MAX_WIDTH) else None


def sliced(loop: Loop, number: Expr, local: Collection[Buffer]) -> Loop:
    """One of `number.extent` equal slices of a loop's rows. In local buffers its offsets count from its own part."""
    rows = count(loop.outer) // number.extent
    outer = () if rows == 1 else (index.loop("row", rows),)

    def rebased(buffer: Buffer, offset: Index) -> Index:
        return offset - number * (buffer.numel // number.extent) if buffer in local else offset

    def load(buffer: Buffer, offset: Index, mask: Conditions) -> Term:
        return terms.load(buffer, rebased(buffer, offset), mask)

    moved = loop.rewritten(spread(loop.outer, number * rows + index.total(outer)), load)
    return moved.changed(outer=outer, stores=tuple(Store(x.buffer, rebased(*x.place), x.value) for x in moved.stores))


def _is_batch_of_products(loop: Loop) -> bool:
    return loop.kind is Kind.REDUCE and len(loop.outer) > 1 and bool(loop.roles.batch and any(loop.roles[1:]))


def _fits_a_block(loop: Loop, most_points: int) -> bool:
    points = count(loop.outer + loop.inner)
    if not loop.traits.is_plain_nest or loop.part or loop.updated or not isinstance(points, int):
        return False
    is_narrow = all(x.dtype.itemsize <= 4 for x in loop.find(Op.REDUCE))  # which bounds the shared memory for sums
    return 0 < points <= most_points and len(loop.terms) <= MAX_TERMS and is_narrow


def _nbytes(buffers: Iterable[Buffer]) -> int:
    return sum(index.high(x.nbytes) for x in buffers)


def _together(kind: Kind, members: Sequence[Loop], outer: tuple[Expr, ...] = ()) -> Loop:
    local = [x for loop in members for x in loop.local]
    local += [x for loop in members[:-1] for x in loop.writes if kind is Kind.CHAIN]
    return Loop(
        kind,
        outer,
        (),
        tuple(store for loop in members for store in loop.stores),
        tuple(dict.fromkeys(x for loop in members for x in loop.origins)),
        members=tuple(members),
        splits=tuple(x for loop in members for x in loop.splits),
        local=tuple(dict.fromkeys(local)),
    )


def _vectors(product: Loop) -> set[Buffer]:
    """What all lines of a product read."""
    if product.kind is Kind.ROUTINE:
        return {x.buffer for x in terms.accesses(product.find(Op.ROUTINE)[0].args[:1])}
    summed = terms.accesses(product.find(Op.REDUCE))
    return {x.buffer for x in summed if index.variables(x.offset).isdisjoint(product.outer) and footprint(*x.place) > 8}


class _Chaining:
    def __init__(self, schedule: Schedule, target: Target) -> None:
        self.schedule, self.target = schedule, target
        self.readers = Counter(x for loop in schedule.loops for x in loop.reads)
        self.lasting = {*schedule.outputs, *schedule.homes, *schedule.homes.values()}
        self.done: list[Loop] = []

    def run(self) -> list[Loop]:
        waiting = list(reversed(self.schedule.loops))
        while waiting:
            loop = waiting.pop()
            if streamed_matrix(loop):
                products = self._with_prologue(self._take_siblings(loop, waiting))
                loop = _together(Kind.BUNDLE, products) if len(products) > 1 else products[0]
            elif _is_batch_of_products(loop):
                loop = self._in_slices(loop)
            elif has_single_query(loop):
                loop = self._with_forwarding(loop)
            self.done.append(loop)
        return self.done

    def _take_siblings(self, first: Loop, waiting: list[Loop]) -> list[Loop]:
        """A product, and the next ones with the same vector that need nothing from the loops before them."""
        siblings, passed, vectors = [first], [first], _vectors(first)
        for loop in waiting[: -NEARBY - 1 : -1]:
            if loop.kind is Kind.COLLECTIVE or len(siblings) == MAX_MEMBERS:
                break
            is_sibling = streamed_matrix(loop) and vectors & _vectors(loop) and self._has_room(*siblings, loop)
            if is_sibling and not self._overwrite(passed, loop) and not any(self._overwrite([loop], x) for x in passed):
                siblings.append(loop)
                del waiting[-1 - waiting[: -NEARBY - 1 : -1].index(loop)]
            passed.append(loop)
        return siblings

    def _with_prologue(self, products: list[Loop]) -> list[Loop]:
        """The products, each with the small loop that makes their vector. All blocks run it alike, to the same bits."""
        if any(math.prod(streamed_matrix(x) or ()) > MAX_REPEATING for x in products):
            return products
        for loop in self._producers(products):
            is_small = _fits_a_block(loop, MAX_REPEATED) and _nbytes(loop.writes) <= MAX_LOCAL_BYTES
            is_small = is_small and (not loop.outer or runs_along_rows(loop))
            if is_small and all(_vectors(x).issuperset(loop.writes) for x in products):
                self._take(loop)
                return [_together(Kind.CHAIN, [loop, x]) for x in products]
        return products

    def _in_slices(self, last: Loop) -> Loop:
        """A batch of products with the loops before it, as far as each item of the batch needs only its own slices."""
        slices = count(last.outer[:-1])
        if not isinstance(slices, int) or not 1 < slices <= 4 * self.target.cores:
            return last
        number, members = index.loop("slice", slices), [last]
        while loop := next((x for x in self._producers(members) if _can_slice(_steps(x) + members, number)), None):
            self._take(loop)
            members = _steps(loop) + members
        return _together(Kind.CHAIN, members, (number,)) if len(members) > 1 else last

    def _with_forwarding(self, attention: Loop) -> Loop:
        """Attention without the small loops just before it. Those whose results are still needed run beside it."""
        beside: list[Loop] = []
        passed: list[Loop] = []
        for loop in self.done[: -NEARBY - 1 : -1]:
            if loop.kind is Kind.COLLECTIVE:
                break
            others = passed + beside
            can_move = not self._overwrite([*others, attention], loop) and self._has_room(loop, attention, *beside)
            can_move = can_move and not any(self._overwrite([loop], x) for x in others)
            if can_move and (both := forwarded(attention, loop, self.schedule.home)):
                self._take(loop)
                self.readers.subtract(attention.reads + loop.reads)
                if stores := tuple(x for x in loop.stores if self.readers[x.buffer] or x.buffer in self.lasting):
                    beside.insert(0, loop.changed(stores=stores))
                self.readers.update(both.reads + (beside[0].reads if stores else []))
                attention = both
            else:
                passed.append(loop)
        if not beside:
            return attention
        return _together(Kind.BUNDLE, [*beside, attention]).changed(bases=tuple(x for y in beside for x in y.updated))

    def _producers(self, readers: Sequence[Loop]) -> Iterable[Loop]:
        """The recent loops whose results only those read, and whose operands last until those have ended."""
        reads, passed = Counter(x for loop in readers for x in loop.reads), list(readers)
        for loop in self.done[: -NEARBY - 1 : -1]:
            if loop.kind is Kind.COLLECTIVE:
                return
            is_private = all(0 < reads[x] == self.readers[x] and not x.in_pieces for x in loop.writes)
            can_move = is_private and self.lasting.isdisjoint(loop.writes) and not self._overwrite(passed, loop)
            if can_move and self._has_room(loop, *readers):
                yield loop
            passed.append(loop)

    def _take(self, loop: Loop) -> None:
        del self.done[-1 - self.done[: -NEARBY - 1 : -1].index(loop)]

    def _overwrite(self, writers: Iterable[Loop], loop: Loop) -> bool:
        """Whether any of them writes to memory that the loop uses."""
        written = {self.schedule.home(x) for writer in writers for x in writer.writes}
        return not written.isdisjoint(self.schedule.homes_of(loop))

    def _has_room(self, *loops: Loop) -> bool:
        return arguments(*loops) + MAX_SIZES <= min(self.target.max_arguments, MAX_ARGUMENTS)


def _steps(loop: Loop) -> list[Loop]:
    return list(loop.members) if loop.kind is Kind.CHAIN and loop.outer else [loop]


def _can_slice(members: Sequence[Loop], number: Expr) -> bool:
    """Whether a block that runs one slice of each loop reads, of their results, only what it has written."""
    slices, local = index.high(number.extent), [x for loop in members[:-1] for x in loop.writes]
    if len(members) > MAX_MEMBERS or not all(_fits_a_block(x, slices * MAX_SLICE) for x in members):
        return False
    sizes = [*(count(x.outer) for x in members), *(x.numel for x in local)]
    if any(not isinstance(n, int) or n % slices for n in sizes):
        return False
    places = (place for loop in members for place in sliced(loop, number, local).places if place[0] in local)
    is_small = _nbytes(local) <= slices * MAX_LOCAL_BYTES
    return is_small and all(index.within(offset, buffer.numel // slices) for buffer, offset in places)
