"""Where in the user's program a call was made."""

from __future__ import annotations

import os
from pathlib import Path
from sys import _getframe
from types import CodeType
from typing import Any, TypeAlias

# A function and an instruction in it. To find the line takes longer than to record a call, so that waits.
Site: TypeAlias = tuple[CodeType, int]

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_PROGRAMS = (os.path.join(_PACKAGE, "models", ""),)  # their lines say more than the one line that calls them


class _LibraryFiles(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        return self.setdefault(file, file.startswith(_PACKAGE) and not file.startswith(_PROGRAMS))


_is_library = _LibraryFiles()


def here(skip: int) -> Site | None:
    """The innermost frame outside the library, if any. To save time, it skips `skip` frames unseen."""
    try:
        frame: Any = _getframe(skip)
        while _is_library[frame.f_code.co_filename]:
            frame = frame.f_back
    except (AttributeError, ValueError):  # the stack has ended, as in a handler that runs at exit
        return None
    return frame.f_code, frame.f_lasti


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
