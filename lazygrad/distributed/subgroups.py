"""Groups of some of the ranks, and the two ways to number a rank: in the job, and in a group."""

from __future__ import annotations

import functools
import inspect
import operator
import warnings
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar, cast

from lazygrad.core.device import DeviceLike
from lazygrad.distributed.groups import NON_MEMBER, backend_named, seconds_of
from lazygrad.ops.collectives import blocking, refuse_arguments
from lazygrad.runtime.distributed.group import ProcessGroup, job

Call = TypeVar("Call", bound=Callable[..., Any])


def new_group(
    ranks: Iterable[int] | None = None,
    timeout: timedelta | None = None,
    backend: str | None = None,
    pg_options: Any = None,
    use_local_synchronization: bool = False,
    group_desc: str | None = None,
    device_id: DeviceLike = None,
    sort_ranks: bool = True,
) -> Any:
    """A group of these ranks. Every rank must call it, and those left out get `GroupMember.NON_GROUP_MEMBER`."""
    refuse_arguments("new_group", pg_options=pg_options, use_local_synchronization=use_local_synchronization)
    whole = job.group()
    members = list(range(whole.size()) if ranks is None else map(operator.index, ranks))
    if len(set(members)) < len(members) or not set(members) <= set(range(whole.size())):
        raise ValueError(f"new_group: ranks must be different numbers from 0 to {whole.size() - 1}, not {members}")
    members = sorted(members) if sort_ranks else members
    chosen = whole._backend if backend is None else backend_named(backend)
    seconds = whole._timeout if timeout is None else seconds_of(timeout)
    with blocking(f"new_group of {members}"):
        team = whole._world.split(members)
    return NON_MEMBER if team is None else ProcessGroup(team, chosen, seconds, whole)


def get_process_group_ranks(group: ProcessGroup | None) -> list[int]:
    return list(job.group(group)._team.ranks)


def get_global_rank(group: ProcessGroup, group_rank: int) -> int:
    return job.group(group)._team.ranks[checked_root("get_global_rank", "rank", None, group_rank, group)]


def get_group_rank(group: ProcessGroup, global_rank: int) -> int:
    return checked_root("get_group_rank", "rank", global_rank, None, group)


def checked_root(
    name: str,
    argument: str,
    given: int | None,
    within_group: int | None,
    group: ProcessGroup | None,
    default: int | None = None,
) -> int:
    """The number in the group of a rank that is given by its number in the job, or by that in the group."""
    if given is None and within_group is None:
        given = default
    if (given is None) == (within_group is None):
        raise ValueError(f"{name} takes either {argument} or group_{argument}")
    ranks = job.group(group)._team.ranks
    number, known = (within_group, tuple(range(len(ranks)))) if given is None else (given, ranks)
    if number not in known:
        shown = f"0 to {len(known) - 1}" if known == tuple(range(len(known))) else list(known)
        raise ValueError(f"{name}: {argument} is {number!r}, but the ranks are {shown}")
    return known.index(number)


def for_members(function: Call) -> Call:
    """Makes a call do nothing but warn on a rank that its `group` leaves out."""
    position = list(inspect.signature(function).parameters).index("group")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        group = args[position] if position < len(args) else kwargs.get("group")
        if not (type(group) is int and group == NON_MEMBER):
            return function(*args, **kwargs)
        warnings.warn(f"{function.__name__} does nothing on a rank that is not in its group", stacklevel=2)
        return None

    return cast(Call, call)
