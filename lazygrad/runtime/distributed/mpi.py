"""Collectives on MPI. It works in a CPU's memory directly, and in a copy on the host for a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lazygrad.graph import dtypes
from lazygrad.graph.collective import Collective
from lazygrad.runtime.device import Device
from lazygrad.runtime.distributed.world import World
from lazygrad.runtime.launch import Pointer
from lazygrad.runtime.memory import Buffer

_OF_TRUTH_VALUES = {"SUM": "MAX", "PRODUCT": "MIN"}
_MPI_NAMES = {"AVG": "SUM", "PRODUCT": "PROD"}


def combination(what: Collective) -> str | None:
    """A sum of truth values is true if any is. Adding their bytes would give values other than 0 and 1."""
    return _OF_TRUTH_VALUES.get(what.combine or "", what.combine) if what.dtype is dtypes.bool else what.combine


def run(
    world: World, what: Collective, device: Device, buffers: Sequence[Buffer], sent: Pointer, received: Pointer
) -> None:
    """It has finished when this returns. The two pointers are equal, or their memory is apart."""
    source = device.get_bytes(buffers[sent.slot], sent.offset, sent.nbytes)
    if received == sent:
        result = source
    elif device.target.is_gpu:
        result = np.empty(received.nbytes, np.uint8)
    else:
        result = device.get_bytes(buffers[received.slot], received.offset, received.nbytes)
    if world.size == 1:
        result[:] = source
    elif what.combine is None:
        _move(world, what, source, result)
    elif what.dtype.is_half:  # MPI has no such datatypes
        wide = source.view(what.dtype.numpy).astype(np.float32)
        total = wide if len(result) == len(source) else np.empty(len(result) // 2, np.float32)
        _reduce(world, what, wide, total)
        with np.errstate(over="ignore", invalid="ignore"):
            result.view(what.dtype.numpy)[:] = total
    else:
        numbers = source.view(np.uint8 if what.dtype is dtypes.bool else what.dtype.numpy)
        _reduce(world, what, numbers, numbers if result is source else result.view(numbers.dtype))
    device.set_bytes(buffers[received.slot], received.offset, result)


def _move(world: World, what: Collective, source: np.ndarray, result: np.ndarray) -> None:
    words = np.dtype(f"u{what.dtype.itemsize}")  # older libraries count at most 2**31 of them
    if what.kind == "all_gather":
        return world.wait(world.comm.Iallgather(source.view(words), result.view(words)))
    if world.rank == what.root and result is not source:
        result[:] = source
    world.wait(world.comm.Ibcast(result.view(words), what.root))


def _reduce(world: World, what: Collective, source: np.ndarray, result: np.ndarray) -> None:
    name = combination(what) or ""
    combine = getattr(world.mpi, _MPI_NAMES.get(name, name))
    operand: Any = world.mpi.IN_PLACE if result is source else source
    if what.kind == "all_reduce":
        request = world.comm.Iallreduce(operand, result, combine)
    elif what.kind == "reduce_scatter":
        request = world.comm.Ireduce_scatter_block(source, result, combine)
    elif world.rank == what.root:
        request = world.comm.Ireduce(operand, result, combine, what.root)
    else:
        request = world.comm.Ireduce(source, None, combine, what.root)
    world.wait(request)
