"""The type of `torch.__version__`, which checkpoints hold too."""

from __future__ import annotations

import re
from typing import Any


def _release(version: Any) -> tuple[Any, ...] | None:
    """A version's sort key, or None if it has no number: 2.1rc1 < 2.1 < 2.1+cpu < 2.1.post1."""
    text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
    if not (match := re.match(r"(\d+(?:\.\d+)*)(.*)", text)):
        return None
    stage = 2 if "post" in match[2] else 1 if match[2].startswith("+") else -1 if match[2] else 0
    return (*map(int, match[1].split(".")), 0, 0)[:3], stage, match[2]


class TorchVersion(str):
    """A string that compares by release, with strings, tuples and `packaging`'s versions."""

    def _order(self, other: Any) -> int:
        ours, theirs = _release(self), _release(other)
        a, b = (ours, theirs) if ours and theirs else (str(self), str(other))
        return (a > b) - (a < b)  # type: ignore[operator]

    def __lt__(self, other: Any) -> bool:
        return self._order(other) < 0

    def __le__(self, other: Any) -> bool:
        return self._order(other) <= 0

    def __gt__(self, other: Any) -> bool:
        return self._order(other) > 0

    def __ge__(self, other: Any) -> bool:
        return self._order(other) >= 0

    def __eq__(self, other: Any) -> bool:
        return self._order(other) == 0

    def __ne__(self, other: Any) -> bool:
        return self._order(other) != 0

    __hash__ = str.__hash__
