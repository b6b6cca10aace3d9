"""What a rule for the strides of a gradient is given."""

from __future__ import annotations

from typing import NamedTuple

from lazygrad.core.layout.geometry import Geometry
from lazygrad.core.layout.rules.common import NUMBER, Result, fresh
from lazygrad.core.layout.unknown import guessed
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.ops import Op


class Pull(NamedTuple):
    """The gradient of one operand of a call."""

    forward: TracedOp
    call: Result  # its first result. It has no static arguments unless the operation has a rule for its results.
    place: int  # among the tensors
    g: Geometry  # of the first result's gradient

    @property
    def tensors(self) -> list[Geometry]:
        return self.call.tensors

    @property
    def x(self) -> Geometry:
        return self.tensors[self.place]

    @property
    def other(self) -> Geometry:
        return self.tensors[1 - self.place] if len(self.tensors) > 1 else NUMBER

    @property
    def y(self) -> Geometry:
        layout = self.forward.layout
        steps = layout.rule(self.call) if layout is not None and self.call.shape else None
        return fresh(self.call.shape) if steps is None else Geometry(self.call.shape, steps)

    @property
    def kept(self) -> Geometry:
        """For a reduction: `g`, with an axis of one element for each that was reduced."""
        reduced = (x for x in self.forward.body.nodes if x.op is Op.REDUCE and x.inputs[0].shape == self.x.shape)
        g = self.g
        for axis in sorted(next((x.attrs[1] for x in reduced), ())) if 0 < len(g.shape) < len(self.x.shape) else ():
            g = g.unsqueezed(axis)
        return g

    @property
    def totals(self) -> Geometry:
        """For a reduction: a new tensor with the shape of `kept`, such as a mean that the formula subtracts."""
        return fresh(self.kept.shape)

    def unknown(self, guess: Geometry | None = None) -> Geometry:
        """A result for the calls that a rule does not cover. The guess is row-major by default."""
        return Geometry(self.x.shape, guessed((guess or fresh(self.x.shape)).strides))
