"""Compiles a model's graph into launches, and gives each of their arguments a place in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lazygrad.codegen import ir
from lazygrad.engine import diagnostics
from lazygrad.engine.plans.plan import compile_graph
from lazygrad.exporting import weights
from lazygrad.exporting.capture import Model
from lazygrad.graph.index import evaluate
from lazygrad.graph.target import Target
from lazygrad.runtime.launch import Source
from lazygrad.runtime.llvm.device import ALIGNMENT
from lazygrad.schedule.allocation.packing import pack
from lazygrad.schedule.terms import Buffer

# What an argument is an offset from: nothing, the weights, the run's own memory, or one of the caller's tensors.
ZERO, WEIGHTS, WORKSPACE, FIRST_TENSOR = range(4)


class Argument(NamedTuple):
    base: int
    offset: int


class Launch(NamedTuple):
    kernel: Source | None  # None is a copy, which takes a destination, a source and a size
    blocks: int
    arguments: list[Argument]


@dataclass(frozen=True)
class Layout:
    """The launches of an exported model, and its workspace, which has the status and then the temporaries."""

    launches: list[Launch]
    workspace_bytes: int
    threads: int


def lay_out(model: Model, target: Target) -> Layout:
    schedule, kernels, _ = compile_graph(model.graph, [False] * len(model.graph.inputs), target)
    diagnostics.dump(model.graph, schedule, kernels, target)
    count = len(model.inputs)
    tensors = [Argument(FIRST_TENSOR + n, 0) for n in range(count + len(model.outputs))]
    stored = [Argument(WEIGHTS, offset) for offset in weights.offsets(model)[:-1]]
    places = dict(zip(schedule.inputs, [*tensors[:count], *stored], strict=True))
    lifetimes = schedule.lifetimes()
    arena, temporaries = pack(lifetimes, {x: evaluate(x.nbytes, {}) for x in lifetimes}, ALIGNMENT)
    places |= {buffer: Argument(WORKSPACE, ALIGNMENT + offset) for buffer, (_, offset) in temporaries.items()}
    copies = []
    for output, wanted in zip(schedule.outputs, [*tensors[count:], Argument(WORKSPACE, 0)], strict=True):
        found, nbytes = places.setdefault(schedule.home(output), wanted), evaluate(output.nbytes, {})
        if found != wanted and nbytes:  # it is an input, a weight or an earlier output
            copies.append(Launch(None, 1, [wanted, found, Argument(ZERO, nbytes)]))

    def argument(x: ir.Argument) -> Argument:
        if isinstance(x, Buffer):
            return places[x]
        assert isinstance(x, ir.Number)
        bits = np.array(x.dtype.convert(model.numbers[x.position]), x.dtype.numpy).tobytes()
        return Argument(ZERO, int.from_bytes(bits, "little"))

    launches = [
        Launch(Source(x.name, x.source), evaluate(x.blocks, {}), list(map(argument, x.arguments))) for x in kernels
    ]
    launches += copies
    threads = min(target.cores, max(x.blocks for x in launches))
    return Layout(launches, ALIGNMENT + sum(arena), threads)
