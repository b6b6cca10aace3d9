"""Makes a sharded model's parameters whole for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from lazygrad.core.aliasing.views import alias, share
from lazygrad.core.gradients.shards import whole_shapes
from lazygrad.distributed.fsdp.pieces import gathered, own_piece
from lazygrad.distributed.fsdp.units import Sharding
from lazygrad.engine import recorder
from lazygrad.engine.record import effects
from lazygrad.tensors.state import overwrite
from lazygrad.tensors.tensor import Tensor


@contextlib.contextmanager
def summoned(shardings: Sequence[Sharding], writeback: bool, with_grads: bool) -> Iterator[None]:
    """Gather the parameters for the block. They count as unsharded, so `state_dict` and clipping gather nothing."""
    shardings = [x for x in dict.fromkeys(shardings) if not x.is_summoned]
    if any(x.depth for x in shardings):
        raise RuntimeError("summon_full_params cannot be used while the model runs")
    parameters = [x for sharding in shardings for unit in sharding.units for x in unit.shards]
    shapes = {id(x): whole_shapes[id(x)] for x in parameters}
    pieces = [(x, shapes[id(p)]) for p in parameters for x in (p, p._grad if with_grads else None) if x is not None]
    before = [(x, alias(x)) for x, _ in pieces]
    wholes = [gathered([x], [shape], "summon_full_params")[0] for x, shape in pieces]
    effects.launch_pending()
    for (x, _), whole in zip(pieces, wholes, strict=True):
        share(x, whole)
    for identity in shapes:
        del whole_shapes[identity]
    _mark(shardings, True)
    try:
        yield
    finally:
        _mark(shardings, False)
        whole_shapes.update(shapes)
        _put_back(before, writeback)


def _mark(shardings: Sequence[Sharding], is_summoned: bool) -> None:
    for sharding in shardings:
        sharding.is_summoned = is_summoned


def _put_back(before: Sequence[tuple[Tensor, Tensor]], writeback: bool) -> None:
    for x, piece in before:
        if writeback:
            overwrite([piece.data], [own_piece(x, piece.ndim)])
        share(x, piece)
    recorder.flush([x._value() for x, _ in before])
