"""Each view as a map from the coordinates of its result to those of its operand."""

from __future__ import annotations

from collections.abc import Callable

from lazygrad.graph import index
from lazygrad.graph.build import inverse, replaced
from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value

Coordinates = tuple[Index, ...]


def _reshape(node: Value, at: Coordinates) -> Coordinates:
    """Axes are regrouped in the shortest runs of equal size, so that the others pass through untouched."""
    old, new = node.inputs[0].shape, node.shape
    result: list[Index] = []
    i = j = 0
    while i < len(old):
        runs = ((a, b) for a in range(i + 1, len(old)) for b in range(j, len(new) + 1))
        equal = ((a, b) for a, b in runs if index.product(old[i:a]) == index.product(new[j:b]))
        a, b = next(equal, (len(old), len(new)))
        result += index.unflatten(index.flatten(at[j:b], new[j:b]), old[i:a])
        i, j = a, b
    return tuple(result)


def _broadcast(node: Value, at: Coordinates) -> Coordinates:
    # Two run-time sizes that differ in form are equal, or else the first is 1. A remainder serves for both.
    old = node.inputs[0].shape
    lead = node.ndim - len(old)
    return tuple(
        i if have == want else i % have for i, have, want in zip(at[lead:], old, node.shape[lead:], strict=True)
    )


def _flip(node: Value, at: Coordinates) -> Coordinates:
    return tuple(node.shape[axis] - 1 - i if axis in node.attrs[0] else i for axis, i in enumerate(at))


def _window(node: Value, at: Coordinates) -> Coordinates:
    axis, step, dilation = node.attrs
    return replaced(at[:-1], axis, at[axis] * step + at[-1] * dilation)


SOURCES: dict[Op, Callable[[Value, Coordinates], Coordinates]] = {
    Op.RESHAPE: _reshape,
    Op.BROADCAST: _broadcast,
    Op.PERMUTE: lambda node, at: tuple(at[axis] for axis in inverse(node.attrs[0])),
    Op.FLIP: _flip,
    Op.DIAGONAL: lambda node, at: (*at, at[-1]),
    Op.WINDOW: _window,
    Op.COPY: lambda node, at: at,
}


def landing(distance: Index, step: int, extent: Index) -> tuple[Index, tuple[Index, ...]]:
    """Which of `extent` elements, laid `step` apart, lies at a distance; and the conditions that one does."""
    return distance // step, (distance, (extent - 1) * step - distance, -(distance % step))


def unwindow(node: Value, at: Coordinates) -> tuple[Coordinates, tuple[Index, ...]]:
    axis, step, dilation = node.attrs
    source = node.inputs[0].shape
    window = at[axis] // step - at[-1]
    tap, conditions = landing(at[axis] % step + at[-1] * step, dilation, source[-1])
    return (*replaced(at[:-1], axis, window), tap), (*conditions, window, source[axis] - 1 - window)
