"""The contraction of two operands with labelled axes, from which every other product is built."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from lazygrad.graph import build, dtypes, heavy
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value


class Term(NamedTuple):
    """An operand of a contraction: a value, and a distinct label for each of its axes, as in `einsum`."""

    value: Value
    labels: Sequence[Hashable]

    @property
    def extents(self) -> dict[Hashable, int]:
        return dict(zip(self.labels, self.value.shape, strict=True))

    def summed_to(self, wanted: Sequence[Hashable]) -> Term:
        """Summed over the axes whose labels are not wanted."""
        over = [at for at, label in enumerate(self.labels) if label not in wanted]
        kept = [label for label in self.labels if label in wanted]
        return Term(build.reduce(self.value, Op.ADD, over), kept) if over else self

    def arranged(self, labels: Sequence[Hashable]) -> Value:
        """With its axes in the order of `labels`, and an axis of size 1 for each label that it lacks."""
        ordered = build.permute(self.value, [self.labels.index(label) for label in labels if label in self.labels])
        return build.reshape(ordered, [self.extents.get(label, 1) for label in labels])

    def unbroadcast(self, other: Term) -> Term:
        """Without the axes of size 1 that `other` has at another size."""
        kept = {label: n for label, n in self.extents.items() if n != 1 or other.extents.get(label, 1) == 1}
        return self if len(kept) == len(self.labels) else Term(build.reshape(self.value, [*kept.values()]), [*kept])


def check_dtypes(*operands: Value) -> None:
    if any(x is None or x.weak for x in operands):
        raise TypeError("the operands must be tensors")
    if len({x.dtype for x in operands}) > 1:
        raise RuntimeError(f"the operands must have the same dtype, but got {[x.dtype.name for x in operands]}")
    if operands[0].dtype is dtypes.bool:
        raise NotImplementedError("bool operands are not supported")


def contract(a: Term, b: Term, labels: Sequence[Hashable]) -> Value:
    """The sum of products over the labels that the result lacks. It is float32 for half-precision operands."""
    a, b = a.unbroadcast(b), b.unbroadcast(a)
    a, b = a.summed_to([*b.labels, *labels]), b.summed_to([*a.labels, *labels])
    if all(label in labels for label in a.labels):
        return a.arranged(labels).wide() * b.arranged(labels).wide()
    if not a.value.dtype.is_floating_point and a.value.dtype.itemsize < 4:  # tiles take no narrower integers
        wide = heavy.contract(a.value.to(dtypes.int32), a.labels, b.value.to(dtypes.int32), b.labels, labels)
        return wide.to(a.value.dtype)
    return heavy.contract(a.value, a.labels, b.value, b.labels, labels)
