"""Keeps collectives in the order of their calls, and makes sure that each runs.

A collective takes the *effect token* that the one before it gave: a value with no contents. The tape holds the last
token, so all collectives stay alive, computing one computes those before it, and a flush takes them all along.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from lazygrad.engine import recorder
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.tape import Tape

tapes: list[Tape] = []  # the one that recorded the last collective, if any has


def ordered(device: str, record: Callable[[Lazy | None], Sequence[Lazy]]) -> Sequence[Lazy]:
    """The results of a collective. `record` takes the pending token, and gives the results and the next token."""
    tape = recorder.thread.tape
    with recorder.lock:
        if tapes != [tape] or (tape.effect_token is not None and tape.effect_token.spec.device != device):
            launch_pending()  # a plan has the work of one thread on one device
            tapes[:] = [tape]
        is_pending = tape.effect_token is not None and tape.effect_token.buffer is None
        *results, tape.effect_token = record(tape.effect_token if is_pending else None)
        tape.effect_token.checks = None  # or an error would spread to every later collective
    return results


def launch_pending() -> None:
    """Launch the collectives that any thread has recorded."""
    with recorder.lock:
        for tape in tapes:
            if tape.effect_token is None:
                continue
            if tape.trace is not None:
                raise RuntimeError(
                    "jit: a jitted function is one plan, so its collectives must all be on one device, and none can "
                    "block or come from another thread meanwhile."
                )
            recorder.compute([tape.effect_token], extra_outputs=tape is recorder.thread.tape)
            tape.effect_token = None


def abandon_pending() -> None:
    """Drop the collectives that have not been launched, as after a process group has failed."""
    for tape in tapes:
        tape.effect_token = None


# A child, such as a DataLoader's worker, may need their results, and cannot take part in them.
os.register_at_fork(before=launch_pending, after_in_child=abandon_pending)
