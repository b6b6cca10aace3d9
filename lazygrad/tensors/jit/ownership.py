"""Whether a replay may overwrite memory: only if nothing else, such as an earlier result or a clone, still shows it.

Reference counts tell. Each function is first run on objects that nothing else holds, to see what the counting adds.
"""

from __future__ import annotations

from collections.abc import Sequence
from sys import getrefcount
from types import SimpleNamespace
from typing import Any

from lazygrad.engine.lazy import Lazy
from lazygrad.tensors.base import Cell


def _lone_cell() -> Cell:
    return Cell(Lazy.holding(None, object()))  # type: ignore[arg-type]


def references_of(cells: Sequence[Cell]) -> list[int]:
    """The reference counts of each cell's value and of its buffer, in turn."""
    counts = []
    for cell in cells:
        counts.append(getrefcount(cell.value))
        counts.append(getrefcount(cell.value.buffer))
    return counts


def sole_owners(references: list[int]) -> list[bool]:
    """From those counts, whether each cell alone holds its value and its buffer."""
    return [references[start : start + 2] == _LONE_CELL for start in range(0, len(references), 2)]


def _gradient_references(x: Any) -> tuple[int, ...]:
    gradient = x._grad
    cell = gradient._cell
    return getrefcount(gradient), getrefcount(cell), getrefcount(cell.value), getrefcount(cell.value.buffer)


def owns_plain_gradient(x: Any) -> bool:
    """Whether only `x` can see its gradient, which has no state but a stored value. Then it can become the next one."""
    if x._grad is None or type(x._grad._cell) is not Cell:
        return False
    return _gradient_references(x) == _LONE_GRADIENT and x._grad.__dict__.keys() == _PLAIN


_PLAIN = {"_cell", "_spec"}
_LONE_CELL = references_of([_lone_cell()])
_LONE_GRADIENT = _gradient_references(SimpleNamespace(_grad=SimpleNamespace(_cell=_lone_cell())))
