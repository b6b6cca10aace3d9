"""A profile of the statement `model(x)` is meant to time the model, though nothing ever reads its output."""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType
from typing import Any

from lazygrad import execution
from lazygrad.tensors.state import tensors_in


def run_if_discarded(output: Any) -> None:
    """`Module.__call__` calls it. To hold every output until it is known to be unused would change the plans."""
    caller = sys._getframe(1).f_back
    if caller is not None and _discards(caller.f_code, caller.f_lasti):
        execution.realize(*tensors_in(output))


@functools.lru_cache(1024)
def _discards(code: CodeType, call: int) -> bool:
    """Whether the call at that offset is a statement, or is assigned to `_`."""
    after = next((x for x in dis.get_instructions(code) if x.offset > call and x.opname != "EXTENDED_ARG"), None)
    if after is None:
        return False
    is_assignment = after.opname.startswith("STORE_") and after.opname != "STORE_ATTR"
    return after.opname == "POP_TOP" or (is_assignment and after.argval == "_")
