"""What a rule for the strides of a result is given, and the steps that rules are made of."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from lazygrad.core.layout import geometry
from lazygrad.core.layout.geometry import CHANNELS_LAST, Geometry, Strides
from lazygrad.engine.record.spec import Spec
from lazygrad.graph.value import broadcast_shapes

T = TypeVar("T")

NUMBER = Geometry((), ())


class Result(NamedTuple):
    """One result of a call."""

    spec: Spec
    operands: tuple[Geometry | None, ...]  # `NUMBER` for a Python number
    static: Mapping[str, Any]
    tracked: tuple[bool, ...]  # which tensors take a gradient. Only the rules in `DEPENDING_ON_HISTORY` are told.
    kinds: Sequence[Any]  # for each operand a `Spec`, the type of a number, or None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.spec.shape)

    @property
    def is_cuda(self) -> bool:
        return self.spec.device.startswith("cuda")

    @property
    def tensors(self) -> list[Geometry]:
        return [x for x in self.operands if x is not None and x is not NUMBER]

    @property
    def input(self) -> Geometry:
        return self.tensors[0]


Rule: TypeAlias = Callable[[Result], Strides | None]  # None is row-major


def each(names: str, rule: T) -> dict[str, T]:
    return dict.fromkeys(names.split(), rule)


def fresh(shape: tuple[int, ...]) -> Geometry:
    return Geometry(shape, geometry.row_major(shape))


def combined(*operands: Geometry) -> Geometry:
    """The result of an elementwise operation."""
    shape = tuple(broadcast_shapes(*(x.shape for x in operands)))
    return Geometry(shape, geometry.elementwise(shape, operands))


def like_input(y: Result) -> Strides | None:
    return y.input.preserved if y.input.shape == y.shape else None


def channels_last_if(condition: bool, shape: tuple[int, ...]) -> Geometry:
    order = CHANNELS_LAST.get(len(shape)) if condition else None
    return fresh(shape) if order is None else Geometry(shape, geometry.packed(shape, order))


def format_of_input(y: Result) -> Strides:
    return channels_last_if(y.input.looks_channels_last, y.shape).strides
