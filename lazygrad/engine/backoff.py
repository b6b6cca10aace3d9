"""Makes a lookup rare while it keeps failing, so that a program which never repeats itself pays little for it."""

from __future__ import annotations

FREE_MISSES, MAX_WAIT = 4, 64  # After more misses in a row, each doubles the turns that go by without a lookup.


class Backoff:
    __slots__ = ("_misses", "_wait")

    def __init__(self) -> None:
        self._misses = self._wait = 0

    def skips(self) -> bool:
        """Whether to let this turn go by."""
        self._wait -= 1
        return self._wait >= 0

    def note(self, is_hit: bool) -> None:
        self._misses = 0 if is_hit else self._misses + 1
        self._wait = min(1 << min(self._misses - FREE_MISSES, MAX_WAIT), MAX_WAIT) if self._misses > FREE_MISSES else 0
