"""The state of mixed precision, and the two casts that operations ask of it."""

from __future__ import annotations

import threading
from typing import Any

from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.value import Value
from lazygrad.tensors.composite import composite


class _State(threading.local):
    def __init__(self) -> None:
        self.dtypes: dict[str, DType] = {}  # for each type of device on which autocast is enabled


state = _State()


@composite
def _cast(x: Value, *, dtype: DType) -> Value:
    return x.to(dtype)


def _cast_all(operands: tuple[Any, ...], to: DType | None) -> tuple[Any, ...]:
    def cast(x: Any) -> Any:
        half = state.dtypes.get(x._spec.device.partition(":")[0]) if hasattr(x, "_spec") else None
        if half is None or not x.dtype.is_floating_point or x.dtype in (dtypes.float64, to or half):
            return x
        return _cast(x, dtype=to or half)

    return tuple(map(cast, operands))


def narrowed(*operands: Any) -> tuple[Any, ...]:
    """The operands of an operation that autocast runs in half precision."""
    return _cast_all(operands, None) if state.dtypes else operands


def widened(*operands: Any) -> tuple[Any, ...]:
    """The operands of an operation that autocast runs in float32."""
    return _cast_all(operands, dtypes.float32) if state.dtypes else operands
