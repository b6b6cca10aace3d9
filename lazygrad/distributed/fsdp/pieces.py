"""Cuts tensors into a piece for each rank, and puts them together again.

A piece is a stretch of the flattened tensor, and zeros fill up the last ones, so that it has one size on all ranks.
Any dimensions before its last have a size of 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.aliasing.writes import Update
from lazygrad.core.base import wrap
from lazygrad.core.composite import ChangingInt
from lazygrad.graph import build
from lazygrad.graph.value import Value
from lazygrad.ops.collectives import as_rows, exchange, messages
from lazygrad.runtime.distributed.group import job
from lazygrad.tensors.tensor import Tensor

Shape = tuple[int, ...]


@Update
def _shard(x: Value, rank: Value, *, ranks: int, ndim: int) -> Value:
    rows = as_rows(x, ranks)
    return build.stored(build.reshape(build.narrow(rows, 0, rank, 1), (*(1,) * (ndim - 1), rows.shape[1])))


def own_piece(x: Tensor, ndim: int) -> Tensor:
    group = job.group()
    return wrap(_shard(x, ChangingInt(group.rank()), ranks=group.size(), ndim=ndim)[0])


def gathered(pieces: Sequence[Tensor], shapes: Sequence[Shape], purpose: str) -> list[Tensor]:
    return _exchanged("all_gather", pieces, shapes, purpose=purpose)


def scattered(wholes: Sequence[Tensor], shapes: Sequence[Shape], purpose: str) -> list[Tensor]:
    """This rank's pieces of the averages over all ranks."""
    return _exchanged("reduce_scatter", wholes, shapes, combine="AVG", purpose=purpose)


def _exchanged(kind: str, tensors: Sequence[Tensor], shapes: Sequence[Shape], **details: Any) -> list[Tensor]:
    results: dict[int, Tensor] = {}
    for positions in messages(tensors):
        arrived = exchange(kind, [tensors[n] for n in positions], [shapes[n] for n in positions], **details)
        results.update(zip(positions, arrived, strict=True))
    return [results[n] for n in range(len(tensors))]
