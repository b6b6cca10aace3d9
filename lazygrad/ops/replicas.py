"""Making the ranks' copies of a model equal at the start."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from lazygrad.core.aliasing.writes import store
from lazygrad.core.base import Tensor
from lazygrad.ops.collectives import blocking, exchange, messages
from lazygrad.runtime.distributed.errors import DistError
from lazygrad.runtime.distributed.group import ProcessGroup


def check_same_model(wrapper: str, members: Sequence[tuple[str, Tensor]], group: ProcessGroup | None = None) -> None:
    """Raise unless all ranks have the same dtypes and shapes. A collective would compare only numbers of elements."""
    kinds = [f"{x.dtype.name}{list(x.shape)}" + ", trained" * x.requires_grad for _, x in members]
    with blocking(f"the start of {wrapper}", group) as comm:
        expected = comm.bcast(kinds, 0)
        pairs = zip_longest(
            [f"{name} is {kind}" for (name, _), kind in zip(members, kinds, strict=True)], kinds, expected
        )
        problems = [
            f"on rank {comm.rank} {own or 'the model ends'}, where rank 0 has {wanted or 'nothing more'}"
            for own, kind, wanted in pairs
            if kind != wanted
        ]
        found = [problem for own in comm.allgather(problems[:1]) for problem in own]
    if found:
        raise DistError(f"{wrapper} needs the same model on every rank, but {found[0]}")


def copy_from_rank(
    tensors: Sequence[Tensor], purpose: str, most_bytes: float, group: ProcessGroup | None = None, root: int = 0
) -> None:
    """Broadcast one rank's values. No version counter sees it, so an earlier forward pass can still run backward."""
    for positions in messages(tensors, most_bytes):
        members = [tensors[n].data for n in positions]
        store(members, [x._value() for x in exchange("broadcast", members, group=group, root=root, purpose=purpose)])
