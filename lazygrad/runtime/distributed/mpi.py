"""Collectives on MPI. It works in a CPU's memory directly, and in a copy on the host for a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lazygrad.graph import dtypes
from lazygrad.graph.collective import Collective
from lazygrad.runtime.device import Device
from lazygrad.runtime.distributed.world import Team
from lazygrad.runtime.launch import Pointer
from lazygrad.runtime.memory import Buffer

MAX_BYTES = (1 << 31) - 1  # of one call. Before MPI 4 counts are C ints, and in some libraries so are byte offsets.
_OF_TRUTH_VALUES = {"SUM": "MAX", "PRODUCT": "MIN"}
_MPI_NAMES = {"AVG": "SUM", "PRODUCT": "PROD"}


def combination(what: Collective) -> str | None:
    """The reduction to run. A sum of bools is a maximum, since adding their bytes would go beyond 1."""
    return _OF_TRUTH_VALUES.get(what.combine or "", what.combine) if what.dtype is dtypes.bool else what.combine


def run(
    team: Team, what: Collective, device: Device, buffers: Sequence[Buffer], sent: Pointer, received: Pointer
) -> None:
    """Run a collective to its end. The two pointers are equal, or their memory is apart."""
    source = device.get_bytes(buffers[sent.slot], sent.offset, sent.nbytes)
    if received == sent:
        result = source
    elif device.target.is_gpu:
        result = np.empty(received.nbytes, np.uint8)
    else:
        result = device.get_bytes(buffers[received.slot], received.offset, received.nbytes)
    if team.size == 1:
        result[:] = source
    elif what.combine is None:
        _move(team, what, source, result)
    elif what.dtype.is_half:  # MPI has no such datatypes
        wide = source.view(what.dtype.numpy).astype(np.float32)
        total = wide if len(result) == len(source) else np.empty(len(result) // 2, np.float32)
        _reduce(team, what, wide, total)
        with np.errstate(over="ignore", invalid="ignore"):
            result.view(what.dtype.numpy)[:] = total
    else:
        numbers = source.view(np.uint8 if what.dtype is dtypes.bool else what.dtype.numpy)
        _reduce(team, what, numbers, numbers if result is source else result.view(numbers.dtype))
    device.set_bytes(buffers[received.slot], received.offset, result)


def _move(team: Team, what: Collective, source: np.ndarray, result: np.ndarray) -> None:
    if what.kind == "broadcast":
        return _broadcast(team, source, result, what.root)
    if result.nbytes <= MAX_BYTES:
        return team.world.wait(team.comm.Iallgather(source, result))
    for rank, row in enumerate(result.reshape(team.size, -1)):
        _broadcast(team, source, row, rank)


def _broadcast(team: Team, source: np.ndarray, result: np.ndarray, root: int | None) -> None:
    if team.rank == root and result is not source:
        result[:] = source
    for part in _parts(result):
        team.world.wait(team.comm.Ibcast(result[part], root))


def _reduce(team: Team, what: Collective, source: np.ndarray, result: np.ndarray) -> None:
    name = combination(what) or ""
    combine = getattr(team.world.mpi, _MPI_NAMES.get(name, name))
    if what.kind != "reduce_scatter":
        return _reduce_to(team, combine, source, result, what.root)
    if source.nbytes <= MAX_BYTES:
        return team.world.wait(team.comm.Ireduce_scatter_block(source, result, combine))
    for rank, row in enumerate(source.reshape(team.size, -1)):
        _reduce_to(team, combine, row, result, rank)


def _reduce_to(team: Team, combine: Any, source: np.ndarray, result: np.ndarray, root: int | None) -> None:
    """Reduce to the root, or to every rank if there is none."""
    for part in _parts(source):
        operand = team.world.mpi.IN_PLACE if result is source else source[part]
        if root is None:
            team.world.wait(team.comm.Iallreduce(operand, result[part], combine))
        elif team.rank == root:
            team.world.wait(team.comm.Ireduce(operand, result[part], combine, root))
        else:
            team.world.wait(team.comm.Ireduce(source[part], None, combine, root))


def _parts(array: np.ndarray) -> list[slice]:
    count = MAX_BYTES // array.itemsize
    return [slice(start, start + count) for start in range(0, len(array), count)]
