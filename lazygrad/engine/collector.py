"""Keeps Python's cycle collector away from a step's records, which have no cycles and die at its flush.

Left alone, it goes through them several times, takes them for old, and so starts a full collection every few steps.
So it is paused while they are made. Between pauses it is on, but with its threshold raised by as many objects as the
records may have, until the flush that frees them.
"""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

from lazygrad.runtime.counters import counters

MAX_ALLOWANCE = 400_000  # objects
# A history that spans several reads keeps its allowance, but only within these limits, since cycles may hold tensors.
MAX_READS, MAX_GROWTH_BYTES = 1024, 64 << 20

expects_backward = False  # a module has been called with history on, since the last backward pass
_paused = False
_own_threshold = _raised_threshold = 0  # the program's, and the one in force if that is ours
_reads = _fewest_bytes = 0  # since the allowance began
_stoppers: set[object] = set()


def pause() -> None:
    """Until `resume`, which every flush calls too, so that a long call that reads values still collects."""
    global _paused
    if gc.isenabled():
        _paused = True
        gc.disable()


def resume() -> None:
    global _paused
    if _paused:
        _paused = False
        _allow(min(2 * gc.get_count()[0], MAX_ALLOWANCE))
        gc.enable()


def _allow(objects: int) -> None:
    global _own_threshold, _raised_threshold
    if (threshold := gc.get_threshold()[0]) != _raised_threshold:
        _own_threshold = threshold
    _raised_threshold = _own_threshold and _own_threshold + objects  # 0 means never
    if _raised_threshold != threshold:
        gc.set_threshold(_raised_threshold)


@contextlib.contextmanager
def stopped() -> Iterator[None]:
    """For the whole of a block, whatever it flushes. Where blocks of several threads overlap, until the last ends."""
    block = object()
    resume()
    if _stoppers or gc.isenabled():
        _stoppers.add(block)
        gc.disable()
    try:
        yield
    finally:
        if block in _stoppers:
            _stoppers.remove(block)
            if not _stoppers:
                gc.enable()


def after_flush() -> None:
    """Ends the pause, and the allowance too unless a history is still growing."""
    global _paused, _reads, _fewest_bytes
    if not _reads or counters.taken_bytes < _fewest_bytes:
        _fewest_bytes = counters.taken_bytes
    if expects_backward and _reads < MAX_READS and counters.taken_bytes < _fewest_bytes + MAX_GROWTH_BYTES:
        _reads += 1
        resume()
        return
    _reads = 0
    _allow(0)
    if _paused:
        _paused = False
        gc.enable()


def _after_fork() -> None:
    """The threads that would have turned it on again are gone."""
    resume()
    if _stoppers:
        _stoppers.clear()
        gc.enable()


os.register_at_fork(after_in_child=_after_fork)
