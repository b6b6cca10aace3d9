"""The scheduler's passes, in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lazygrad.graph.graph import Graph
from lazygrad.graph.target import Target
from lazygrad.schedule.allocation.assign import Schedule, assign_memory
from lazygrad.schedule.fusion.activations import recompute_activations
from lazygrad.schedule.fusion.attention import join_attention_gradients
from lazygrad.schedule.fusion.bundle import bundle
from lazygrad.schedule.fusion.chains import shorten_chains
from lazygrad.schedule.fusion.fuse import fuse
from lazygrad.schedule.fusion.reshape import reshape_loop
from lazygrad.schedule.fusion.row_sums import sum_rows_in_products
from lazygrad.schedule.fusion.score_gradients import store_score_gradients
from lazygrad.schedule.fusion.updates import fuse_updates
from lazygrad.schedule.fusion.variance import sum_variances_with_means
from lazygrad.schedule.lowering.lower import lower
from lazygrad.schedule.lowering.storage import choose_storage
from lazygrad.schedule.rewrites.accumulate import accumulate_in_place, scatter_into_sums
from lazygrad.schedule.rewrites.algorithms import choose_algorithms
from lazygrad.schedule.rewrites.chunks import chunk_wide_products
from lazygrad.schedule.rewrites.complex import split_complex
from lazygrad.schedule.rewrites.float8 import encode_float8
from lazygrad.schedule.rewrites.numbers import narrow_numbers
from lazygrad.schedule.rewrites.packed import pair_packed_products, place_unpacking
from lazygrad.schedule.rewrites.projections import join_projections
from lazygrad.schedule.rewrites.routines import expand_routines
from lazygrad.schedule.rewrites.simplify import simplify
from lazygrad.schedule.tuning.candidates import Judge
from lazygrad.schedule.tuning.split import split_reductions
from lazygrad.schedule.tuning.stage import stage_operands


def schedule(graph: Graph, may_overwrite: Sequence[bool], target: Target, judge: Judge | None = None) -> Schedule:
    """The loops that compute a graph. `may_overwrite` tells, for each input, that nothing reads it afterwards."""
    any_order = graph.any_order
    graph = encode_float8(graph)
    graph = split_complex(graph)
    graph = place_unpacking(graph)
    graph = expand_routines(graph, target)
    graph = choose_algorithms(graph, target)
    graph = accumulate_in_place(graph)
    graph = narrow_numbers(graph, target)
    graph = simplify(graph)
    graph = scatter_into_sums(graph)
    graph = join_projections(graph, target)
    graph = pair_packed_products(graph)
    graph = chunk_wide_products(graph, target)
    program = lower(graph, choose_storage(graph), target, any_order)
    donated = {buffer for buffer, free in zip(program.inputs, may_overwrite, strict=True) if free}
    program = store_score_gradients(program, target)
    program = stage_operands(program, target)
    program = split_reductions(program, target, judge)
    program = sum_variances_with_means(program, target)
    program = fuse(program, donated, target)
    program = recompute_activations(program, target)
    program = sum_rows_in_products(program, target)
    program = join_attention_gradients(program, target)
    program = replace(program, loops=tuple(map(reshape_loop, program.loops)))
    scheduled = fuse_updates(assign_memory(program, donated), target)
    return shorten_chains(bundle(scheduled, target), target)
