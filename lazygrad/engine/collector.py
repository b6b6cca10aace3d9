"""Keeps Python's cycle collector away from a step's records, which have no cycles and die at its flush.

Left alone, it goes through them several times, takes them for old, and so starts a full collection every few steps.
"""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

MANY_CALLS = 256
_paused = False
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
        gc.enable()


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


def after_flush(calls: int) -> None:
    """If the next step would bring a collection of the middle generation, it is cheaper now, and promotes less."""
    resume()
    if calls > MANY_CALLS and gc.isenabled() and gc.get_count()[1] + 3 > gc.get_threshold()[1] > 0:
        gc.collect(1)


def _after_fork() -> None:
    """The threads that would have turned it on again are gone."""
    resume()
    if _stoppers:
        _stoppers.clear()
        gc.enable()


os.register_at_fork(after_in_child=_after_fork)
