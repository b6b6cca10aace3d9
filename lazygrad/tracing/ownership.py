"""Whether a replay may overwrite memory: only if nothing else, such as an earlier result or a clone, still shows it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.base import Storage
from lazygrad.cpython import ALONE, reference_count

_PLAIN = {"_storage", "_spec"}


def references_of(storages: Sequence[Storage]) -> list[int]:
    """The reference counts of each storage's value and of its buffer, alternating."""
    counts = []
    for storage in storages:
        counts.append(reference_count(storage.value))
        counts.append(reference_count(storage.value.buffer))
    return counts


def sole_owners(references: list[int]) -> list[bool]:
    """From those counts, whether each storage alone holds its value and its buffer."""
    return [references[start : start + 2] == [ALONE, ALONE] for start in range(0, len(references), 2)]


def owns_plain_gradient(x: Any) -> bool:
    """Whether only `x` can see its gradient, which has no state but a stored value. Then it can become the next one."""
    return (
        x._grad is not None
        and type(x._grad._storage) is Storage
        and reference_count(x._grad) == reference_count(x._grad._storage) == ALONE
        and reference_count(x._grad._storage.value) == reference_count(x._grad._storage.value.buffer) == ALONE
        and x._grad._instance_dict.keys() == _PLAIN
    )
