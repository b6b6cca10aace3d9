"""Sending a tensor from one rank to another. Messages are not recorded: they go through MPI and host memory at once."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lazygrad.core.base import wrap
from lazygrad.distributed.collectives import Group, Work, check_tensors
from lazygrad.distributed.groups import NON_MEMBER
from lazygrad.distributed.subgroups import checked_root, for_members
from lazygrad.engine import recorder
from lazygrad.engine.record import effects
from lazygrad.ops.collectives import refuse_tracing
from lazygrad.runtime.distributed.errors import DistError
from lazygrad.runtime.distributed.group import ProcessGroup, job
from lazygrad.runtime.distributed.world import FAREWELL, finishes
from lazygrad.tensors.state import overwrite
from lazygrad.tensors.tensor import Tensor

LATE_SECONDS = 5  # how long a transfer may still take once the other rank has reached the end of its program
_unfinished: set[Transfer] = set()  # MPI uses their memory, whether or not the program keeps them


def bytes_of(x: Tensor) -> np.ndarray:
    """A copy of the tensor's elements on the host, in row-major order."""
    return recorder.download(x.detach()._value()).reshape(-1).view(np.uint8)


def fill(x: Tensor, contents: np.ndarray) -> None:
    """The opposite of `bytes_of`."""
    overwrite([x], [wrap(recorder.upload(contents.view(x.dtype.numpy).reshape(x.shape), x.dtype, x._spec.device))])


class Transfer(Work):
    """A message on its way. A received tensor is written when `wait` or `is_completed` finds that it has arrived."""

    def __init__(self, name: str, group: ProcessGroup, peer: int | None, tag: int, tensor: Tensor) -> None:
        """`name` is "send" or "recv". `peer` counts within the group, and is None to receive from any rank."""
        self._name, self._group, self._peer, self._target = name, group, peer, tensor if name == "recv" else None
        world, comm = group._world, group._team.comm
        refuse_tracing(name)
        group._check()
        world.check_caller(name)
        if tag not in range(most := world.mpi.COMM_WORLD.Get_attr(world.mpi.TAG_UB) - FAREWELL):
            raise ValueError(f"{name}: tag must be from 0 to {most - 1}, not {tag!r}")
        self._bytes = bytes_of(tensor) if name == "send" else np.empty(tensor._spec.nbytes, np.uint8)
        self._status, self._deadline = world.mpi.Status(), math.inf
        with recorder.lock, world.exchanging():
            start = comm.Isend if name == "send" else comm.Irecv
            self._request = start(self._bytes, world.mpi.ANY_SOURCE if peer is None else peer, FAREWELL + 1 + tag)
        _unfinished.add(self)

    def wait(self, timeout: Any = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._group._timeout
        if not finishes(self.is_completed, seconds):
            raise self._failure(f"waited {seconds:g} s")
        return True

    def is_completed(self) -> bool:
        if self not in _unfinished:
            return True
        refuse_tracing(self._name)
        effects.launch_pending()  # the other rank may be waiting for those
        with recorder.lock:
            if not self._test():
                self._check_peers()
                return False
            _unfinished.discard(self)
        if self._target is not None:
            if (count := self._status.Get_count()) != len(self._bytes):
                raise self._failure(f"got {count} bytes for a tensor of {len(self._bytes)}")
            fill(self._target, self._bytes)
        return True

    def _source_rank(self) -> int:
        """The sender's number in the group, once the message has arrived."""
        return self._status.Get_source()

    def _test(self) -> bool:
        mpi = self._group._world.mpi
        try:
            return self._request.Test(self._status)
        except mpi.Exception as error:
            if error.Get_error_class() != mpi.ERR_TRUNCATE:
                raise
            raise self._failure(f"got too many bytes for a tensor of {len(self._bytes)}") from None

    def _check_peers(self) -> None:
        team, world = self._group._team, self._group._world
        peers = set(team.ranks) - {world.rank} if self._peer is None else {team.ranks[self._peer]}
        if self._deadline == math.inf and all(map(world.has_left, peers)):
            self._deadline = time.monotonic() + LATE_SECONDS
        if time.monotonic() > self._deadline:
            raise self._failure("found the other side at the end of its program")

    def _failure(self, what: str) -> DistError:
        team, world = self._group._team, self._group._world
        world.is_broken = True
        peer = "any rank" if self._peer is None else f"rank {team.ranks[self._peer]}"
        return DistError(f"rank {world.rank} {what} in a {self._name} with {peer}")


@for_members
def isend(
    tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> Transfer:
    """Start sending the tensor, as it is now, to rank `dst`."""
    check_tensors("send", group, [], [tensor])
    return Transfer("send", job.group(group), checked_root("send", "dst", dst, group_dst, group), tag, tensor)


@for_members
def irecv(
    tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None
) -> Transfer:
    """Start receiving into the tensor from rank `src`, or from any rank."""
    check_tensors("recv", group, [tensor])
    peer = None if src is None and group_src is None else checked_root("recv", "src", src, group_src, group)
    return Transfer("recv", job.group(group), peer, tag, tensor)


@for_members
def send(
    tensor: Tensor, dst: int | None = None, group: Group = None, tag: int = 0, group_dst: int | None = None
) -> None:
    """Send the tensor to rank `dst`. It may wait until that rank receives."""
    if checked_root("send", "dst", dst, group_dst, group) == job.group(group).rank():
        raise ValueError("send: a rank cannot wait for itself to receive. Use isend.")
    isend(tensor, dst, group, tag, group_dst).wait()


def recv(
    tensor: Tensor, src: int | None = None, group: Group = None, tag: int = 0, group_src: int | None = None
) -> int:
    """Receive into the tensor from rank `src`, or from any rank. Returns the sender, or -1 outside the group."""
    transfer = irecv(tensor, src, group, tag, group_src)
    if group == NON_MEMBER:
        return -1
    transfer.wait()
    return job.group(group)._team.ranks[transfer._source_rank()]


@dataclass
class P2POp:
    """One call of `isend` or `irecv`, for `batch_isend_irecv`."""

    op: Callable[..., Transfer]
    tensor: Tensor
    peer: int | None = None
    group: Group = None
    tag: int = 0
    group_peer: int | None = None

    def __post_init__(self) -> None:
        if self.op not in (isend, irecv):
            raise ValueError(f"P2POp: op must be isend or irecv, not {self.op!r}")


def batch_isend_irecv(p2p_op_list: Sequence[P2POp]) -> list[Transfer]:
    """Start all the transfers."""
    started = [x.op(x.tensor, x.peer, x.group, x.tag, x.group_peer) for x in p2p_op_list]
    return [x for x in started if x is not None]
