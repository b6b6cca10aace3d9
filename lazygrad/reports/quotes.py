"""The text of users' lines. A file may have been edited since it ran, and then its lines are those of other code."""

from __future__ import annotations

import contextlib
import functools
import linecache
import time
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from lazygrad.engine.record.sites import Site, line_of

MAX_LINE = 400  # characters

_IMPORTED = time.time()


def quote(site: Site) -> str:
    """The text of a site's line, or nothing if the source is gone."""
    lines, number = _source(site[0], site[0].co_filename), line_of(site)[1]
    return "".join(lines[number - 1 : number]).strip()[:MAX_LINE]


@functools.lru_cache(4096)
def _source(code: CodeType, file: str) -> list[str]:
    """The lines that `code` was compiled from. `file` is in the cache's key, as code compares equal across files."""
    linecache.checkcache(file)
    lines = linecache.getlines(file)
    entry: tuple[Any, ...] = linecache.cache.get(file, ())
    modified = entry[1] if len(entry) > 1 else None  # a notebook's cell has no time
    if modified is None or modified < _IMPORTED:
        return lines
    return lines if code in _compiled("".join(lines), code.co_flags & annotations.compiler_flag) else []


@functools.lru_cache(8)
def _compiled(source: str, flags: int) -> frozenset[CodeType]:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return frozenset(_within(compile(source, "", "exec", flags, dont_inherit=True)))
    return frozenset()


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)
