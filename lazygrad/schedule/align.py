"""Finds how two loops can run as one: a one-to-one map between their points under which they touch the same memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from lazygrad.graph import index
from lazygrad.graph.index import Expr, Index
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Loop, count, extents, spread
from lazygrad.schedule.terms import Buffer, Conditions, Term

Mapping = dict[Expr, Index]


def _dense(offset: Index) -> list[Expr] | None:
    """The variables, outermost first, if the offset is their row-major position."""
    left = {index.stride(offset, x): x for x in index.variables(offset) if x.kind == "loop"}
    order: list[Expr] = []
    while count(order) in left:
        order.insert(0, left.pop(count(order)))
    return order if index.flatten(order, extents(order)) == offset else None


def _map_onto(own: Sequence[Expr], offset: Index, other: Sequence[Expr], target: Index) -> Mapping | None:
    """Values for `own` in terms of `other` that make two offsets equal. The variables left over pair up in order."""
    covered, covering = _dense(offset), _dense(target)
    if covered is None or covering is None or not (set(covered) <= set(own) and set(covering) <= set(other)):
        return None
    rest, others = [x for x in own if x not in covered], [x for x in other if x not in covering]
    if count(covered) != count(covering) or count(rest) != count(others):
        return None
    return spread(covered, target) | spread(rest, index.flatten(others, extents(others)))


def _mappings(guest: Loop, host: Loop) -> Iterator[Mapping]:
    own = guest.outer + guest.inner
    pairs = [(a, b) for buffer, a in guest.places for other, b in host.places if buffer is other]
    for a, b in list(dict.fromkeys(pairs))[:8] + [(guest.stores[0].offset, host.stores[0].offset)]:
        domains = [host.outer + host.inner] * (host.kind == "reduce") + [host.outer] * (not guest.inner)
        for domain in domains:
            mapping = _map_onto(own, a, domain, b)
            if mapping is not None and (not guest.inner or _keeps_rows(guest, host, mapping)):
                yield mapping


def _keeps_rows(guest: Loop, host: Loop, mapping: Mapping) -> bool:
    return count(guest.outer) == count(host.outer) and all(
        index.variables(mapping[x]).isdisjoint(foreign)
        for variables, foreign in ((guest.outer, host.inner), (guest.inner, host.outer))
        for x in variables
    )


def _joined(first: Loop, second: Loop, host: Loop) -> Loop | None:
    """Both are in the host's variables. What the second reads of the first, it must read where it is written."""
    written = {store.buffer: store for store in first.stores}
    if any(x.buffer in written and x.offset != written[x.buffer].offset for x in second.loads):
        return None

    def forward(buffer: Buffer, offset: Index, mask: Conditions) -> Term:
        return written[buffer].value if buffer in written else terms.load(buffer, offset, mask)

    names = tuple(dict.fromkeys(first.names + second.names))
    return replace(host, stores=first.stores + second.rewritten({}, forward).stores, names=names, notes=first.notes)


def merge(first: Loop, second: Loop, must_share: bool) -> Loop | None:
    """One loop that does the work of both, if there is one. `must_share` asks that it also save a load."""
    swap = first.kind == "map" and second.kind == "reduce"
    guest, host = (first, second) if swap else (second, first)
    for mapping in _mappings(guest, host):
        moved = guest.rewritten(mapping)
        joined = _joined(moved, second, host) if swap else _joined(first, moved, host)
        if joined is not None and not (must_share and set(moved.places).isdisjoint(host.places[:4])):
            return joined
    return None
