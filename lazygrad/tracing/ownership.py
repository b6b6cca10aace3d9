"""Whether a replay may overwrite memory: only if nothing else, such as an earlier result or a clone, still shows it.

Reference counts tell. Each function is first run on objects that nothing else holds, to see what the counting adds.
"""

from __future__ import annotations

from collections.abc import Sequence
from sys import getrefcount
from types import SimpleNamespace
from typing import Any

from lazygrad.core.base import Storage
from lazygrad.engine.record.lazy import Lazy


def _lone_storage() -> Storage:
    return Storage(Lazy.holding(None, object()))  # type: ignore[arg-type]


def references_of(storages: Sequence[Storage]) -> list[int]:
    """The reference counts of each cell's value and of its buffer, in turn."""
    counts = []
    for storage in storages:
        counts.append(getrefcount(storage.value))
        counts.append(getrefcount(storage.value.buffer))
    return counts


def sole_owners(references: list[int]) -> list[bool]:
    """From those counts, whether each cell alone holds its value and its buffer."""
    return [references[start : start + 2] == _LONE_CELL for start in range(0, len(references), 2)]


def _gradient_references(x: Any) -> tuple[int, ...]:
    gradient = x._grad
    storage = gradient._storage
    return getrefcount(gradient), getrefcount(storage), getrefcount(storage.value), getrefcount(storage.value.buffer)


def owns_plain_gradient(x: Any) -> bool:
    """Whether only `x` can see its gradient, which has no state but a stored value. Then it can become the next one."""
    if x._grad is None or type(x._grad._storage) is not Storage:
        return False
    return _gradient_references(x) == _LONE_GRADIENT and x._grad.__dict__.keys() == _PLAIN


_PLAIN = {"_storage", "_spec"}
_LONE_CELL = references_of([_lone_storage()])
_LONE_GRADIENT = _gradient_references(SimpleNamespace(_grad=SimpleNamespace(_storage=_lone_storage())))
