"""Takes back the changes of state that wait for work that has run out of memory, so that the program can go on.

The formula names the old value, as an operand, so this costs a step nothing and works in whichever flush fails. A
program's own optimizer writes with ordinary calls, which name none, so there `Optimizer` notes the old values.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from lazygrad.engine.flush import liveness
from lazygrad.engine.record.lazy import Lazy, materialize
from lazygrad.runtime.memory import OutOfMemoryError


def roll_back(failed: Sequence[Lazy], compute: Callable[[Lazy], None]) -> None:
    """Each revision among the failed work gets the value that it was to replace."""
    for value in sorted(liveness.take(failed, ())[0], key=lambda x: x.serial):
        if value.buffer is not None or (value.is_call and not value.action.single):
            continue
        call, position = (value, 0) if value.is_call else (value.inputs[0], value.action)
        if position in call.action.revises:
            old = call.inputs[call.action.revises[position]]
            with contextlib.suppress(OutOfMemoryError):
                compute(old)
            if value.buffer is None and old.buffer is not None:
                materialize([value], [old.buffer])
