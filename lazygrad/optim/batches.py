"""Divides an optimizer's parameters into batches that one call can update."""

from __future__ import annotations

from collections import Counter

from lazygrad.core.base import Storage
from lazygrad.tensors.tensor import Tensor


def without_shared_memory(params: list[Tensor]) -> list[list[Tensor]]:
    """Batches in which no two parameters share memory, as `Parameter(w.t())` does with `w`.

    In one call each would start from the old values, and the last write would undo the others.
    """
    storages = {p._storage for p in params}
    leaders = _overlapping([x for x in storages if x.shared is not None and x.shared.is_on_host])
    if len(storages) == len(params) and not leaders:
        return [params]
    batches: dict[int, list[Tensor]] = {}
    earlier: Counter[Storage] = Counter()
    for p in params:
        leader = leaders.get(p._storage, p._storage)
        batches.setdefault(earlier[leader], []).append(p)
        earlier[leader] += 1
    return list(batches.values())


def _overlapping(storages: list[Storage]) -> dict[Storage, Storage]:
    """For each run of storages whose memory on the host overlaps, maps the later ones to the first."""
    leaders: dict[Storage, Storage] = {}
    starts, end = {x: x.shared.memory.bytes.ctypes.data for x in storages}, 0
    for x in sorted(starts, key=starts.__getitem__):
        if starts[x] >= end:
            first = x
        else:
            leaders[x] = first
        end = max(end, starts[x] + x.spec.nbytes)
    return leaders
