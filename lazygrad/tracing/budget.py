"""Stops the tracing of a function whose traces are not replayed often enough to pay."""

from __future__ import annotations

REPLAYS_PER_TRACE = 16  # about so many make up for the time that a trace takes beyond a plain call
FIRST_RETRY = 64  # plain calls


class Budget:
    """Traces spend it and replays earn it back. Once it is spent, a trace is tried at intervals that double."""

    def __init__(self, traces: int) -> None:
        self.limit = self.credit = traces * REPLAYS_PER_TRACE
        self._plain_calls, self._retry = 0, FIRST_RETRY

    def allows_trace(self) -> bool:
        """Whether to trace a call that found no replay. Ask once for each such call."""
        self.credit = min(self.credit, self.limit)
        if self.credit >= REPLAYS_PER_TRACE:
            return True
        self._plain_calls += 1
        if self._plain_calls < self._retry:
            return False
        self._plain_calls, self._retry = 0, 2 * self._retry
        return True

    def spend(self, traces: int) -> bool:
        """Pay for so many traces. Returns whether this used the budget up."""
        had = self.credit >= REPLAYS_PER_TRACE
        self.credit = max(self.credit - traces * REPLAYS_PER_TRACE, 0)
        return had and self.credit < REPLAYS_PER_TRACE
