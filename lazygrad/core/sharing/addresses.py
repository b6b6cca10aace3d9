"""Tells the callers of `data_ptr` that may keep an address from those that cannot.

No reference count shows where a number has gone, so memory whose address may be kept stays shared for good. That slows
each step that writes to it, and most programs ask for a weight's address only to find out whether it is tied.
"""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import sys
import warnings
from types import CodeType, FrameType

# They ask every weight for its address, to compare it or to copy the bytes there into a file.
_SAVERS = frozenset({"accelerate", "diffusers", "huggingface_hub", "peft", "safetensors", "transformers"})


def caller_may_keep_address() -> bool:
    """Whether the code that has called into lazygrad may use the address after its next use of the tensor."""
    return _caller()[0] not in _SAVERS and not caller_compares_address()


def caller_compares_address() -> bool:
    package, frame = _caller()
    return package not in _SAVERS and _is_compared(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


def _caller() -> tuple[str, FrameType]:
    """The innermost frame outside lazygrad, after the name of its package."""
    frame = sys._getframe(1)
    while (package := str(frame.f_globals.get("__name__")).partition(".")[0]) == "lazygrad" and frame.f_back:
        frame = frame.f_back
    return package, frame


@functools.lru_cache(maxsize=256)
def _is_compared(code: CodeType, filename: str, instruction: int) -> bool:
    position = next(itertools.islice(code.co_positions(), instruction // 2, None))
    return (position[1], position[3]) in _compared_calls("".join(linecache.getlines(filename)))


@functools.lru_cache(maxsize=16)
def _compared_calls(source: str) -> set[tuple[int | None, int | None]]:
    """The line and the column at which each call of `data_ptr` ends that is an operand of a comparison."""
    try:
        with warnings.catch_warnings(action="ignore"):  # they were given when it was imported
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return set()
    operands = [x for node in ast.walk(tree) if isinstance(node, ast.Compare) for x in (node.left, *node.comparators)]
    calls = [x for x in operands if isinstance(x, ast.Call) and getattr(x.func, "attr", None) == "data_ptr"]
    return {(x.end_lineno, x.end_col_offset) for x in calls}
