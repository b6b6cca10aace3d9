"""The collectives in which each pair of ranks has a message of its own. They block, and go through host memory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from lazygrad.distributed.collectives import Group, Work, check_list, check_tensors
from lazygrad.distributed.messages import bytes_of, fill
from lazygrad.distributed.subgroups import checked_root, for_members
from lazygrad.ops.collectives import blocking, refuse_tracing
from lazygrad.runtime.distributed.errors import DistError
from lazygrad.runtime.distributed.group import job
from lazygrad.tensors.tensor import Tensor


@for_members
def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Give rank `n` item `n` of the list of rank `src`, or of rank 0."""
    root = checked_root("scatter", "src", src, group_src, group, default=0)
    sent = _list_of_root("scatter", "scatter_list", scatter_list, root, group)
    check_tensors("scatter", group, [tensor], sent)
    _swap(f"scatter (root {root})", dict(enumerate(sent)), {root: tensor}, group)
    return Work() if async_op else None


@for_members
def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Fill the list of rank `dst`, or of rank 0, with the tensor of each rank."""
    root = checked_root("gather", "dst", dst, group_dst, group, default=0)
    received = _list_of_root("gather", "gather_list", gather_list, root, group)
    check_tensors("gather", group, received, [tensor])
    _swap(f"gather (root {root})", {root: tensor}, dict(enumerate(received)), group)
    return Work() if async_op else None


@for_members
def all_to_all(
    output_tensor_list: list[Tensor], input_tensor_list: list[Tensor], group: Group = None, async_op: bool = False
) -> Work | None:
    """Send input `n` to rank `n`, and fill output `n` with what rank `n` sends here. The sizes may differ."""
    check_list("all_to_all", "output_tensor_list", output_tensor_list, group)
    check_list("all_to_all", "input_tensor_list", input_tensor_list, group)
    check_tensors("all_to_all", group, output_tensor_list, input_tensor_list)
    _swap("all_to_all", dict(enumerate(input_tensor_list)), dict(enumerate(output_tensor_list)), group)
    return Work() if async_op else None


@for_members
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """`all_to_all` of the parts of two tensors along their first dimension. By default the parts are equal."""
    check_tensors("all_to_all_single", group, [output], [input])
    ranks = job.group(group).size()
    sent, received = _parts(input, input_split_sizes, ranks), _parts(output, output_split_sizes, ranks)
    _swap("all_to_all_single", dict(enumerate(sent)), dict(enumerate(received)), group)
    return Work() if async_op else None


def _list_of_root(name: str, argument: str, tensors: list[Tensor] | None, root: int, group: Group) -> list[Tensor]:
    is_root = job.group(group).rank() == root
    if bool(tensors) != is_root:
        raise ValueError(
            f"{name}: {argument} must be given on rank {job.group(group)._team.ranks[root]}, and only there"
        )
    if is_root:
        check_list(name, argument, tensors, group)
    return tensors or []


def _parts(x: Tensor, sizes: Sequence[int] | None, ranks: int) -> Sequence[Tensor]:
    sizes = [len(x) // ranks] * ranks if sizes is None or not len(sizes) else list(map(int, sizes))
    if len(sizes) != ranks or sum(sizes) != len(x):
        raise RuntimeError(f"all_to_all_single: {len(x)} rows cannot be split as {sizes} for {ranks} ranks")
    return x.detach().split(sizes)


def _swap(intent: str, sent: Mapping[int, Tensor], received: Mapping[int, Tensor], group: Group) -> None:
    """Exchange tensors, which are given by the number in the group of the rank at the other end."""
    refuse_tracing(intent)
    team, dtype = job.group(group)._team, next(iter({**sent, **received}.values())).dtype
    source = np.concatenate([np.empty(0, np.uint8), *map(bytes_of, sent.values())])
    have, want = ([x[n]._spec.nbytes if n in x else 0 for n in range(team.size)] for x in (sent, received))
    result = np.empty(sum(want), np.uint8)
    with blocking(f"{intent} of {dtype.name}", group) as comm:
        problems = [
            f"rank {rank} sends {given // dtype.itemsize} elements to rank {team.world.rank}, "
            f"which expects {wanted // dtype.itemsize}"
            for rank, given, wanted in zip(team.ranks, comm.alltoall(have), want, strict=True)
            if given != wanted
        ]
        if not (found := [problem for own in comm.allgather(problems[:1]) for problem in own]):
            team.world.wait(comm.Ialltoallv([source, have], [result, want]))
    if found:
        raise DistError(f"{intent}: {found[0]}")
    parts = np.split(result, np.cumsum(want[:-1], dtype=np.int64))
    for rank, x in received.items():
        fill(x, parts[rank])
