"""The collectives that block: the barrier, and those on Python objects. Ranks trust each other's pickles."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from lazygrad.core.device import DeviceLike
from lazygrad.distributed.collectives import Group, Work
from lazygrad.distributed.subgroups import checked_root, for_members
from lazygrad.execution import synchronize
from lazygrad.ops.collectives import blocking
from lazygrad.runtime.distributed.group import job


@for_members
def barrier(group: Group = None, async_op: bool = False, device_ids: Sequence[int] | None = None) -> Work | None:
    """Wait until every rank has come here and finished its launched work. It blocks even with `async_op`."""
    job.group(group)
    with blocking("barrier", group, first=synchronize):
        return Work() if async_op else None


@for_members
def all_gather_object(object_list: list[Any], obj: Any, group: Group = None) -> None:
    """Fill the list with the object of each rank."""
    _check_length("all_gather_object", "object_list", object_list, job.group(group).size())
    message = pickle.dumps(obj)  # which may read tensors, and so comes first
    with blocking("all_gather_object", group) as comm:
        messages = comm.allgather(message)
    object_list[:] = map(pickle.loads, messages)


@for_members
def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None = None,
    dst: int | None = None,
    group: Group = None,
    group_dst: int | None = None,
) -> None:
    """Fill the list of rank `dst`, or of rank 0, with the object of each rank."""
    root = checked_root("gather_object", "dst", dst, group_dst, group, default=0)
    if job.group(group).rank() == root:
        _check_length("gather_object", "object_gather_list", object_gather_list, job.group(group).size())
    elif object_gather_list:
        raise ValueError(f"gather_object: only rank {root} may give an object_gather_list")
    message = pickle.dumps(obj)
    with blocking(f"gather_object (root {root})", group) as comm:
        messages = comm.gather(message, root)
    if messages is not None and object_gather_list is not None:
        object_gather_list[:] = map(pickle.loads, messages)


@for_members
def broadcast_object_list(
    object_list: list[Any],
    src: int | None = None,
    group: Group = None,
    device: DeviceLike = None,
    group_src: int | None = None,
) -> None:
    """Fill the list with the objects of rank `src`, or of rank 0. They travel in host memory, whatever `device` is."""
    root = checked_root("broadcast_object_list", "src", src, group_src, group, default=0)
    if not isinstance(object_list, list):
        raise TypeError(f"broadcast_object_list takes a list, not {type(object_list).__name__}")
    is_root = job.group(group).rank() == root
    message = pickle.dumps(object_list) if is_root else None
    with blocking(f"broadcast_object_list (root {root}) of {len(object_list)} objects", group) as comm:
        message = comm.bcast(message, root)
    if not is_root:
        object_list[:] = pickle.loads(message)


def _check_length(name: str, argument: str, objects: Any, size: int) -> None:
    if not isinstance(objects, list) or len(objects) != size:
        raise ValueError(f"{name}: {argument} must be a list with a place for each of the {size} ranks")
