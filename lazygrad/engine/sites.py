"""Where in the user's program a call was made."""

from __future__ import annotations

import os
from sys import _getframe
from types import CodeType
from typing import Any, TypeAlias

# A function and an instruction in it. To find the line takes longer than to record a call, so that waits.
Site: TypeAlias = tuple[CodeType, int]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_PROGRAMS = (os.path.join(_PACKAGE, "models", ""),)  # their lines say more than the one line that calls them
_library_files: set[str] = set()


def here(skip: int = 1) -> Site:
    """The innermost call from a program. The `skip` innermost functions around this call are known to be ours."""
    frame: Any = _getframe(skip)
    while True:
        code = frame.f_code
        if code.co_filename not in _library_files and not _is_library(code.co_filename):
            return code, frame.f_lasti
        if (frame := frame.f_back) is None:
            return code, 0


def _is_library(file: str) -> bool:
    if not file.startswith(_PACKAGE) or file.startswith(_PROGRAMS):
        return False
    _library_files.add(file)
    return True


def line_of(site: Site) -> tuple[str, int]:
    code, instruction = site
    lines = (line for start, end, line in code.co_lines() if start <= instruction < end)
    return code.co_filename, next(lines, None) or code.co_firstlineno


def user_line() -> tuple[str, int]:
    """The file and line that an error should name, which are outside all of lazygrad."""
    frame: Any = _getframe(1)
    while frame.f_code.co_filename.startswith(_PACKAGE) and (caller := frame.f_back) is not None:
        frame = caller
    return frame.f_code.co_filename, frame.f_lineno
