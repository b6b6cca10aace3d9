"""Anomaly mode: stops the backward pass at the first NaN, and names the line of the program that made it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from lazygrad.core.base import mode, wrap
from lazygrad.core.composite import composite
from lazygrad.core.gradients.history import Node
from lazygrad.core.physical import physical, suspended
from lazygrad.engine.record.sites import user_line
from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.tensors.tensor import Tensor
from lazygrad.weak import WeakKeys


class _Note(NamedTuple):
    line: str
    has_nan: list[bool]  # for each result


_notes: WeakKeys[Node, _Note] = WeakKeys()


@composite
def _any_nan(x: Value) -> Value:
    return build.reduce(m.isnan(x), Op.MAX, range(x.ndim))


class _Observer:
    """`mode.observer` in anomaly mode. It notes the line of each node, and checks each gradient for NaN."""

    def __init__(self, check_nan: bool) -> None:
        self.check_nan = check_nan

    def _has_nan(self, x: Any) -> bool:
        if not (self.check_nan and isinstance(x, Tensor) and x.dtype.is_inexact):
            return False
        items = wrap(physical(x)._value())
        with suspended():
            return bool(_any_nan(items))

    def recorded(self, node: Node, results: Sequence[Any]) -> None:
        _notes[node] = _Note("{}:{}".format(*user_line()), list(map(self._has_nan, results)))

    def pulled(self, node: Node, gradients: Sequence[Tensor | None]) -> None:
        for position, gradient in enumerate(gradients):
            if self._has_nan(gradient):
                raise RuntimeError(
                    f"Function '{node.name()}' returned nan values in its {position}th output. {_blame(node)}"
                )


def _blame(node: Node) -> str:
    if node not in _notes:
        return "To learn the line, run the forward pass in anomaly mode too."
    source, text = node, f"It is the gradient of the call at {_notes[node].line}."
    while earlier := [edge[0] for edge in source.edges if isinstance(edge, tuple) and _gave_nan(*edge)]:
        source = min(earlier, key=lambda node: node.serial)
    if any(_notes[source].has_nan):
        text += f" In the forward pass, the first NaN came from the call at {_notes[source].line}."
    return text


def _gave_nan(node: Node, position: int) -> bool:
    return node in _notes and _notes[node].has_nan[position]


def is_anomaly_enabled() -> bool:
    return mode.observer is not None


def _switch(observer: _Observer | None) -> _Observer | None:
    before, mode.observer = mode.observer, observer
    return before


class set_detect_anomaly:
    """Takes effect at once. As a context manager, it restores the earlier state afterwards."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._before = _switch(_Observer(check_nan) if mode else None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _switch(self._before)


class detect_anomaly:
    """Anomaly mode for a block. It reads every result, so it is slow."""

    def __init__(self, check_nan: bool = True) -> None:
        self._check_nan = check_nan

    def __enter__(self) -> None:
        self._before = _switch(_Observer(self._check_nan))

    def __exit__(self, *exception: object) -> None:
        _switch(self._before)
