"""What a plan depends on, but for sizes and numbers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeAlias

from lazygrad.engine.record.structure import OpStructure
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.dtypes import Number
from lazygrad.weak import Interned

# A call and its operands, or the position of a result and its call. An operand is the position of an earlier step, or
# `~n` for leaf `n`.
Step: TypeAlias = tuple[TracedOp | int, tuple[int, ...]]
StepStructure: TypeAlias = tuple[OpStructure | int, tuple[int, ...]]


class PlanKey:
    """The structure of each call, their wiring, the outputs, and the leaves that may be overwritten.

    Keys are interned, so that they hash by identity.
    """

    _interned: Interned[PlanKey] = Interned()

    def __init__(self, steps: tuple[StepStructure, ...], outputs: tuple[int, ...], donated: tuple[bool, ...]) -> None:
        self.steps, self.outputs = steps, outputs
        self.donated = donated  # for each leaf: nothing reads it after this work

    @classmethod
    def of(cls, steps: tuple[StepStructure, ...], outputs: tuple[int, ...], donated: tuple[bool, ...]) -> PlanKey:
        key = (steps, outputs, donated)
        return cls._interned.get(key) or cls._interned.setdefault(key, cls(*key))

    def steps_with(self, traced_ops: Sequence[TracedOp]) -> Iterator[Step]:
        """The steps of work that has these signatures, one for each call."""
        remaining = iter(traced_ops)
        return ((action if isinstance(action, int) else next(remaining), operands) for action, operands in self.steps)


class Calls(Protocol):
    """The work of one plan. The signatures give its sizes."""

    key: PlanKey
    traced_ops: tuple[TracedOp, ...]
    numbers: list[Number]


class FixedCalls:
    """`Calls` that refer to no value, and so may be kept."""

    def __init__(self, key: PlanKey, traced_ops: tuple[TracedOp, ...], numbers: Sequence[Number]) -> None:
        self.key, self.traced_ops, self.numbers = key, traced_ops, list(numbers)
