"""Lets attention for a single query compute its query and its newest key and value, and not wait for their stores.

A step of decoding writes one row of a cache, and then reads all rows. Several heads may read what one block writes, so
the write cannot simply move into attention's kernel. So the loads are *forwarded*, as a processor forwards a store:

    cache[position] = new                     where(key == position, new, old_cache[key])
    cache[key]

The write is then independent of attention, and runs beside it in blocks of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from lazygrad.graph import index
from lazygrad.graph.index import Expr, Index
from lazygrad.graph.ops import Op
from lazygrad.schedule import terms
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, Store
from lazygrad.schedule.terms import Buffer, Term

MAX_TERMS = 96  # of a loop whose values are forwarded


class NewestRow(NamedTuple):
    position: Index  # which may lie beyond the keys
    new: Term
    old: Term  # it must not be loaded at that position, which is being written


def has_single_query(loop: Loop) -> bool:
    """Whether it is attention with one row in each item of its batch, or a bundle that ends with that."""
    return has_single_query(loop.members[-1]) if loop.members else loop.kind is Kind.ATTENTION and not loop.roles.rows


def forwarded(attention: Loop, writer: Loop, home: Callable[[Buffer], Buffer]) -> Loop | None:
    """Attention that computes all that it would read of an elementwise loop's results, if it can."""
    stores = {x.buffer: x for x in writer.stores}
    if writer.kind not in (Kind.MAP, Kind.SCATTER) or writer.inner or writer.combine or writer.fills_part:
        return None
    if len(writer.terms) > MAX_TERMS or any(x.in_pieces for x in stores):
        return None
    written, bases = set(map(home, stores)), {home(x): x for x in writer.updated}
    if len(written) < len(writer.stores):  # of two writes into one cache, only the later would be forwarded
        return None
    if any(home(x.buffer) in written for x in writer.loads):  # attention would read those while they are written
        return None
    rewriter = terms.Rewriter({})
    for load in (x for x in attention.find(terms.LOAD) if home(x.attr.buffer) in written):
        if load.attr.buffer not in stores or load.attr.mask or load.sources:
            return None
        store, base = stores[load.attr.buffer], bases.get(home(load.attr.buffer))
        value = _row(attention, load, writer, store, base) if base else _query(attention, load, writer, store)
        if value is None:
            return None
        rewriter.copies[load] = value
    if not rewriter.copies:
        return None
    return attention.changed(
        stores=tuple(x._replace(value=rewriter.term(x.value)) for x in attention.stores),
        origins=tuple(dict.fromkeys(attention.origins + writer.origins)),
    )


def newest_row(operand: Term, key: Expr) -> NewestRow | None:
    """The parts of keys or values that have been forwarded."""
    if operand.op is not Op.WHERE or (test := operand.args[0]).op != terms.INSIDE or len(test.attr) != 2:
        return None
    position = key - test.attr[0]
    _, new, old = operand.args
    is_one_row = test.attr[0] + test.attr[1] == 0 and key not in index.variables(position)
    return NewestRow(position, new, old) if is_one_row and key not in terms.variables([new]) else None


def _query(attention: Loop, load: Term, writer: Loop, store: Store) -> Term | None:
    (key,), (scores, *_) = attention.inner, attention.find(Op.SCORES)
    variables = index.variables(load.attr.offset)
    if key in variables or scores.attr not in variables or (point := _point(writer, store, load.attr.offset)) is None:
        return None
    return point.term(store.value) if point.index(store.offset) == load.attr.offset else None


def _row(attention: Loop, load: Term, writer: Loop, store: Store, base: Buffer) -> Term | None:
    """For a load of keys or values, of which the store replaces one in each item of the batch."""
    (key,), offset = attention.inner, load.attr.offset
    operands = {*attention.find(Op.SCORES)[0].args, attention.find(Op.ATTENTION)[0].args[1]}
    features = index.variables(offset) & {attention.find(Op.SCORES)[0].attr, *attention.roles.columns}
    point, stride = _point(writer, store, offset), index.stride(offset, key)
    if load not in operands or not features or point is None or stride is None or index.low(stride) < 1:
        return None
    if any(key in index.variables(point.values[x]) for x in writer.outer):
        return None
    distance = point.index(store.offset) - index.substitute(offset, {key: 0})
    position = distance // stride
    if position * stride != distance or not terms.variables([terms.of_index(position)]).isdisjoint(features):
        return None
    is_newest = terms.inside((key - position, position - key))
    value = terms.select(is_newest, point.term(store.value), terms.load(base, offset))
    return value if newest_row(value, key) else None


def _point(writer: Loop, store: Store, offset: Index) -> terms.Rewriter | None:
    """The only point of a loop that may store at an offset, if each variable is one digit of its store's offset."""
    values: dict[Expr, Index] = {}
    for x in writer.outer:
        stride = index.stride(store.offset, x)
        if stride is None or index.low(stride) < 1 or store.offset // stride % x.extent != x:
            return None
        values[x] = offset // stride % x.extent
    return terms.Rewriter(values)
