"""What a plan depends on, but for the numbers: calls, their wiring, the outputs, and the inputs to overwrite."""

from __future__ import annotations

from typing import Any, TypeAlias

from lazygrad.engine.signature import Signature
from lazygrad.weak import Interned

# A signature and its operands, or the position of a result and its call. An operand is the position of an earlier
# step, or `~n` for leaf `n`.
Step: TypeAlias = tuple[Signature | int, tuple[int, ...]]


class Outline:
    """Outlines are interned, so that they hash by identity."""

    _interned: Interned[Outline] = Interned()

    def __init__(self, steps: tuple[Step, ...], outputs: tuple[int, ...], donated: tuple[bool, ...]) -> None:
        self.steps, self.outputs = steps, outputs
        self.donated = donated  # for each leaf: nothing reads it after this work
        self.signatures = [action for action, _ in steps if isinstance(action, Signature)]

    @classmethod
    def of(cls, steps: tuple[Step, ...], outputs: tuple[int, ...], donated: tuple[bool, ...]) -> Outline:
        key = (steps, outputs, donated)
        return cls._interned.get(key) or cls._interned.setdefault(key, cls(*key))

    def structure(self) -> tuple[Any, ...]:
        """Equal for all outlines that differ only in their sizes and constants."""
        actions = [action if isinstance(action, int) else action.skeleton for action, _ in self.steps]
        return *actions, *[operands for _, operands in self.steps], self.outputs, self.donated
