"""The graph of a plan's calls, with the kernels that each went into."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from lazygrad.engine.record.sites import Site
from lazygrad.engine.watching import Provenance
from lazygrad.graph.dtypes import DType
from lazygrad.schedule.loop import Loop


@dataclass
class CallNode:
    """A recorded call, or a stored tensor that one reads."""

    op: str
    results: list[tuple[tuple[int, ...], DType]]
    operands: list[int] = field(default_factory=list)  # positions among the calls
    site: Site | None = None
    kernels: list[int] = field(default_factory=list)  # none for a view, and several if it was split or repeated
    is_output: bool = False
    is_input: bool = False


def calls_of(provenance: Provenance, loops: Sequence[Loop]) -> list[CallNode]:
    """The graph's nodes, with operands before their readers."""
    calls: list[CallNode] = []
    places: dict[int, int] = {}  # by step
    kernels: dict[int | None, list[int]] = defaultdict(list)
    for position, loop in enumerate(loops):
        for step in dict.fromkeys(x.step for x in loop.origins):
            kernels[step].append(position)
    for step, (action, operands) in enumerate(provenance.steps):
        if isinstance(action, int):
            places[step] = places[operands[0]]
            continue
        for operand, value in zip(operands, provenance.operands(step), strict=True):
            if operand not in places:
                places[operand] = len(calls)
                calls.append(CallNode("input", [(tuple(map(int, value.shape)), value.dtype)], is_input=True))
        site, results = provenance.sites[step], [(tuple(x.shape), x.dtype) for x in action.specs]
        places[step] = len(calls)
        calls.append(CallNode(action.name, results, [places[x] for x in operands], site, kernels[step]))
    for step in provenance.outputs:
        calls[places[step]].is_output = True
    return calls
