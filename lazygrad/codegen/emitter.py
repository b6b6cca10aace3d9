"""Evaluates a fused loop's terms at one point of a kernel. Templates load and store through this, so they fuse."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from lazygrad.codegen import ir
from lazygrad.codegen.arithmetic import compute, random_word
from lazygrad.codegen.builder import Lanes, Val
from lazygrad.codegen.writer import Writer
from lazygrad.graph import dtypes, index
from lazygrad.graph.index import Expr, Index
from lazygrad.graph.ops import Op
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Loop, Store, spread
from lazygrad.schedule.terms import Conditions, Term


class ElementEmitter:
    """Writes the IR for a fused loop's terms at one point, which is one element or one vector of them.

    `values` says what each loop variable is there. Where `mask` fails, no memory is touched, and it holds for the first
    lane if it holds for any. `given` has the terms that the template computes itself, such as sums and products.
    """

    def __init__(
        self,
        writer: Writer,
        values: Mapping[Expr, Index] | None = None,
        mask: Conditions = (),
        given: Mapping[Term, Val] | None = None,
    ) -> None:
        self.writer, self.values, self.mask, self.given = writer, dict(values or {}), mask, dict(given or {})
        self.found: dict[Term, Val] = {}

    def at(self, variables: Sequence[Expr], position: Index, mask: Conditions = ()) -> ElementEmitter:
        """A new emitter, with more variables placed at a row-major position and with more conditions in its mask."""
        return type(self)(self.writer, self.values | spread(variables, position), self.mask + mask, self.given)

    def give(self, term: Term, value: Val) -> None:
        """Supply a term's value, so that `value` does not look behind it."""
        self.given[term] = self.found[term] = value

    def index(self, x: Index) -> Index:
        """One of the loop's indices at this point. Positions that come from data are loaded and clamped."""
        if not (data := index.data_in(x)):
            return index.substitute(x, self.values)
        b, values = self.writer, dict(self.values)
        for datum in data:
            last = b.index(datum.extent - 1, dtypes.int64)
            clamped = compute(b, Op.MAX, (self.value(datum.args[0]), b.const(0, dtypes.int64)), dtypes.int64)
            values[datum] = b.name(compute(b, Op.MIN, (clamped, last), dtypes.int64), datum.extent)
        return index.substitute(x, values)

    def value(self, root: Term) -> Val:
        if root not in self.found:
            self.found.update(self.given)
            for term in terms.walk([root], self.found):
                if term not in self.found:
                    self.found[term] = self._evaluate(term)
        return self.found[root]

    def _evaluate(self, term: Term) -> Val:
        b = self.writer
        if term.op is Op.CONST:
            return b.const(term.attr, term.dtype)
        if term.op is Op.PARAM:
            return b.scalar(ir.Number(term.attr, term.dtype), term.dtype)
        if term.op == terms.INDEX:
            return b.index(self.index(term.attr), term.dtype)
        if term.op == terms.INSIDE:
            test = b.holds(tuple(map(self.index, term.attr)))
            return b.const(True, dtypes.bool) if test is None else test
        if term.op == terms.LOAD:
            return self.load(*term.attr)
        args = [self.found[x] for x in term.args]
        if term.op is Op.RANDOM:
            wide = index.high(terms.as_index(term.args[1]) or 0) >= 1 << 32
            return b.cast(b.each(random_word, *args, term.attr, wide), term.dtype)
        if term.op is Op.EQ and term.args[0].op == terms.INDEX:
            positions, label = args
            if isinstance(positions, Lanes) and not isinstance(label, Lanes):
                return self._is_position(term.args[0].attr, positions, label)
        return compute(b, term.op, args, term.dtype)

    def _is_position(self, x: Index, positions: Lanes, label: Val) -> Val:
        """Where some positions equal one label, as in a one-hot row. A GPU does that far sooner in 32 bits."""
        b = self.writer
        if index.low(x) < 0 or index.high(x) >= 1 << 31:
            return compute(b, Op.EQ, (positions, label), dtypes.bool)
        short = b.cast(label, dtypes.int32)
        short = b.select(b.op(Op.EQ, b.cast(short, dtypes.int64), label), short, -1)
        return b.op(Op.EQ, b.cast(positions, dtypes.int32), short)

    def load(self, buffer: terms.Buffer, offset: Index, mask: Conditions = ()) -> Val:
        b, offset, mask = self.writer, self.index(offset), tuple(map(self.index, mask))
        own = self.mask if b.width(offset, *mask) > 1 else tuple(b.at_lane(x, 0) for x in self.mask)
        loaded = b.load(b.buffer(buffer), offset, own + mask)
        return b.op(Op.NE, loaded, 0) if buffer.dtype is dtypes.bool else loaded

    def write(self, store: Store, value: Val, atomic: Op | None = None) -> None:
        array = self.writer.buffer(store.buffer)
        self.writer.store(array, self.index(store.offset), self.writer.cast(value, array.dtype), self.mask, atomic)

    def store(self, stores: Sequence[Store]) -> None:
        """Evaluate and write the stores. All loads come first, since an output may share its memory with an input."""
        for store, value in [(store, self.value(store.value)) for store in stores]:
            self.write(store, value)

    def scatter(self, loop: Loop) -> None:
        """Write a scatter's value, combined with what is there. No other thread may write to the same place."""
        (store,) = loop.stores
        value = self.value(store.value)
        if loop.combine:
            value = compute(self.writer, loop.combine, (self.load(*store.place), value), store.buffer.dtype)
        self.write(store, value)
