"""The scheduler's passes, in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lazygrad.graph.graph import Graph
from lazygrad.graph.target import Target
from lazygrad.schedule.accumulate import accumulate_in_place
from lazygrad.schedule.algorithms import choose_algorithms
from lazygrad.schedule.bundle import bundle
from lazygrad.schedule.fuse import fuse
from lazygrad.schedule.lower import lower
from lazygrad.schedule.memory import Schedule, assign_memory
from lazygrad.schedule.numbers import narrow_numbers
from lazygrad.schedule.reshape import reshape_loop
from lazygrad.schedule.row_sums import sum_rows_in_products
from lazygrad.schedule.simplify import simplify
from lazygrad.schedule.split import split_reductions
from lazygrad.schedule.stage import stage_operands
from lazygrad.schedule.storage import choose_storage


def schedule(graph: Graph, may_overwrite: Sequence[bool], target: Target) -> Schedule:
    """`may_overwrite` tells, for each input, that nothing will read it after this graph."""
    graph = choose_algorithms(graph, target)
    graph = accumulate_in_place(graph)
    graph = narrow_numbers(graph, target)
    graph = simplify(graph)
    program = lower(graph, choose_storage(graph))
    donated = {buffer for buffer, free in zip(program.inputs, may_overwrite, strict=True) if free}
    program = stage_operands(program, target)
    program = split_reductions(program, target)
    program = fuse(program, donated, target)
    program = sum_rows_in_products(program, target)
    program = replace(program, loops=tuple(map(reshape_loop, program.loops)))
    return bundle(assign_memory(program, donated), target)
