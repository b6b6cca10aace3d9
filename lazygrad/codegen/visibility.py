"""Finds the index masks of attention, such as a causal one, and so which tiles of keys can be skipped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazygrad.codegen.emitter import ElementEmitter
from lazygrad.graph import index
from lazygrad.graph.index import Expr, Index, ceildiv
from lazygrad.graph.interpret import apply
from lazygrad.graph.ops import ELEMENTWISE, Op
from lazygrad.schedule import terms
from lazygrad.schedule.terms import Conditions, Term

# Operands that decide a result alone. A NaN in a masked-out score need not spread.
_ABSORBING = {Op.ADD: -math.inf, Op.MUL: 0, Op.AND: False, Op.OR: True}
_ABSORBING_FIRST = {Op.SUB: -math.inf, Op.DIV: 0}


def _constants(order: Sequence[Term], test: Term, truth: bool) -> dict[Term, Any]:
    """The terms whose value follows from the outcome of one test."""
    known: dict[Term, Any] = {test: truth}
    for term in order:
        args = [known.get(x) for x in term.args]
        if term.op is Op.CONST:
            known[term] = term.attr
        elif term.op not in ELEMENTWISE:
            continue
        elif term.op is Op.WHERE:
            known[term] = None if args[0] is None else args[1 if args[0] else 2]
        elif None not in args:
            operands = [np.asarray(value, x.dtype.numpy) for value, x in zip(args, term.args, strict=True)]
            known[term] = apply(Op(term.op), operands, term.dtype).item()
        elif term.op is Op.OR and term.dtype.rank:  # among integers, a 1 decides only its own bit
            continue
        elif term.op in _ABSORBING and _ABSORBING[Op(term.op)] in args:
            known[term] = _ABSORBING[Op(term.op)]
        elif term.op in _ABSORBING_FIRST and args[0] == _ABSORBING_FIRST[Op(term.op)]:
            known[term] = args[0]
    return known


class Visibility:
    """A key counts for a row only where all `conditions` hold. There, the tests have the outcomes in `outcomes`."""

    def __init__(self, weights: Sequence[Term], nothing: float, row: Expr, key: Expr) -> None:
        """`nothing` is the value of each weight, or logit, of a key that does not count."""
        self.row, self.key = row, key
        self.conditions: list[Index] = []
        self.outcomes: dict[Term, bool] = {}
        order = terms.walk(weights)
        for test in (x for x in order if x.op == terms.INSIDE and all(map(self._is_linear, x.attr))):
            # That one of several conditions fails cannot be said as conditions.
            for truth in (False, True) if len(test.attr) == 1 else (False,):
                known = _constants(order, test, truth)
                if test not in self.outcomes and all(known.get(x) == nothing for x in weights):
                    self.conditions += [-1 - test.attr[0]] if truth else test.attr
                    self.outcomes[test] = not truth

    def _is_linear(self, x: Index) -> bool:
        is_local = not index.data_in(x) and all(v.args[0] != "feature" for v in index.variables(x))
        return is_local and all(isinstance(index.stride(x, v), int) for v in (self.row, self.key))

    def _slopes(self, x: Index) -> tuple[int, int]:
        return index.stride(x, self.row), index.stride(x, self.key)  # type: ignore[return-value]

    @property
    def hides_first_keys(self) -> bool:
        """Whether later rows start at later keys, while all go on to the last one."""
        return bool(self.conditions) and all(self._slopes(x)[1] > 0 for x in self.conditions)

    def tiles(self, batch: ElementEmitter, top: Index, rows: int, keys: int) -> tuple[Index, Index]:
        """The first tile of keys that the rows can see, and how many there are. That is at least one."""
        b, tiles = batch.writer, ceildiv(self.key.extent, keys)
        first: Index = 0
        last = tiles - 1
        for x in self.conditions:
            by_row, by_key = self._slopes(x)
            most = batch.at([self.row], top + (rows - 1) * (by_row > 0)).at([self.key], 0).index(x)
            if by_key < 0:
                last = index.minimum(most // (-by_key * keys), last)
            elif by_key > 0:
                first = index.maximum(ceildiv(-most, by_key) // keys, first)
        first = b.clamped(first, tiles) if first != 0 else 0
        return first, b.name(b.index(index.maximum(last - first, 0)), tiles) + 1

    def sees_all(self, batch: ElementEmitter, top: Index, rows: int, left: Index, keys: int) -> Conditions:
        """That each of the rows sees each key of a tile, and that the tile is whole."""
        found = [] if index.divides(keys, self.key.extent) else [self.key.extent - left - keys]
        for x in self.conditions:
            by_row, by_key = self._slopes(x)
            corner = batch.at([self.row], top + (rows - 1) * (by_row < 0))
            found.append(corner.at([self.key], left + (keys - 1) * (by_key < 0)).index(x))
        return tuple(found)


def last_keys(weights: Sequence[Term], nothing: float, key: Expr) -> list[Term]:
    """Positions that a kernel computes from data, such as how far a cache is filled, beyond which no key counts."""
    order, found = terms.walk(weights), []
    for test in (x for x in order if x.op in (Op.LE, Op.LT) and terms.of_index(key) in x.args):
        is_first = test.args[0] is terms.of_index(key)  # which makes the test fail for later keys, and else hold
        bound, known = test.args[is_first], _constants(order, test, not is_first)
        is_fixed = key not in terms.variables([bound]) and not any(x.op in terms.SUMS for x in terms.walk([bound]))
        if is_fixed and all(known.get(x) == nothing for x in weights):
            found.append(bound)
    return found
