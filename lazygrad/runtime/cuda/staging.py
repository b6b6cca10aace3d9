"""Uploads that do not wait for the GPU, through a ring of pinned memory."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from lazygrad.runtime.cuda.driver import Driver

SEGMENTS = 8
SEGMENT_BYTES = 8 << 20


class StagingRing:
    """Data is copied to a pinned segment, and from there by the stream. The host waits only if all are in use."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._segments: deque[tuple[np.ndarray, Any]] = deque()  # memory and event; the last is being filled
        self._used, self._is_busy = SEGMENT_BYTES, False

    def upload(self, address: int, data: np.ndarray) -> None:
        if self._is_busy:  # so this is a signal handler, which must leave the ring as the upload below it has it
            self._driver.copy_in(address, data)
            self._driver.synchronize()
            return
        try:
            self._is_busy = True
            for start in range(0, data.size, SEGMENT_BYTES):
                piece = data[start : start + SEGMENT_BYTES]
                staged = self._take(piece.size)
                staged[:] = piece
                self._driver.copy_in(address + start, staged)
        finally:
            self._is_busy = False

    def _take(self, nbytes: int) -> np.ndarray:
        if self._used + nbytes > SEGMENT_BYTES:
            self._next_segment()
        start = self._used
        self._used += nbytes + -nbytes % 64
        return self._segments[-1][0][start : start + nbytes]

    def _next_segment(self) -> None:
        if self._segments:
            self._driver.record(self._segments[-1][1])
        else:  # two are all that a loop needs if the GPU keeps up, so its memory stays as it starts
            self._segments += self._new_segment(), self._new_segment()
        if len(self._segments) < SEGMENTS and not self._driver.has_happened(self._segments[0][1]):
            self._segments.append(self._new_segment())
        else:
            self._driver.wait(self._segments[0][1])
            self._segments.rotate(-1)
        self._used = 0

    def _new_segment(self) -> tuple[np.ndarray, Any]:
        return self._driver.allocate_pinned(SEGMENT_BYTES), self._driver.new_event()
