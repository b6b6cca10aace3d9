"""Tells a test for a feature from a use of it, by the source of the code that asks.

`hasattr(torch, "x")`, `getattr(torch, "x", None)` and an import whose error is caught are probes, and must learn that
lazygrad lacks `x`. `torch.x` and a plain import are uses: the code counts on the name, though it may never call it.
"""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import sys
from types import CodeType, FrameType
from typing import Any

_PLUMBING = ("importlib", "_frozen_importlib", "lazygrad.compat.")
_LOOKUPS = frozenset({"hasattr", "getattr"})
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_CATCH_ALL = frozenset({"Exception", "BaseException"})


def is_probe(name: str) -> bool:
    """Whether the code that is looking up this attribute only tests for it."""
    frame = _asking()
    return _is_probe(frame.f_code, frame.f_code.co_filename, frame.f_lasti, name)


def is_optional_import() -> bool:
    """Whether the code that is importing a module goes on without it if that fails."""
    frame = _asking()
    code = frame.f_code
    return bool(code.co_exceptiontable) and _is_optional_import(code, code.co_filename, frame.f_lasti)


def recovers(frame: FrameType, error: type[Exception]) -> bool:
    """Whether the frame is in a `try` or a `suppress` that catches the error and goes on."""
    return _recovers(frame.f_code, frame.f_code.co_filename, frame.f_lasti, _names_of(error))


def decorator() -> ast.expr | None:
    """The decorator that the calling code is evaluating or applying, if any."""
    frame = _asking()
    return _decorator(frame.f_code, frame.f_code.co_filename, frame.f_lasti)


def _asking() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith(_PLUMBING):
        frame = frame.f_back
    return frame


# Libraries probe in every forward pass, so each answer is kept. The file's name is in the keys, since equal code from
# two files compares equal.
@functools.lru_cache(4096)
def _is_optional_import(code: CodeType, filename: str, offset: int) -> bool:
    path = _path(code, offset)
    return bool(path) and not isinstance(path[-1], ast.Attribute) and _catches(path, _names_of(ModuleNotFoundError))


@functools.lru_cache(4096)
def _recovers(code: CodeType, filename: str, offset: int, errors: frozenset[str]) -> bool:
    return _catches(_path(code, offset), errors)


@functools.lru_cache(4096)
def _decorator(code: CodeType, filename: str, offset: int) -> ast.expr | None:
    path = _path(code, offset)
    return path[-1] if len(path) > 1 and path[-1] in getattr(path[-2], "decorator_list", ()) else None


@functools.lru_cache(4096)
def _is_probe(code: CodeType, filename: str, offset: int, name: str) -> bool:
    is_spelled = name in code.co_names or ("*",) in code.co_consts
    is_surely_use = is_spelled and _LOOKUPS.isdisjoint(code.co_names)
    if is_surely_use and not code.co_exceptiontable:  # most lookups end here, and parse nothing
        return False
    if not is_spelled and "getattr" not in code.co_names:
        return True
    path = _path(code, offset)
    match path[-1] if path else None:
        case ast.Import() | ast.ImportFrom():
            return _catches(path, _names_of(ImportError))
        case ast.Attribute() | ast.Call(func=ast.Name(id="getattr"), args=[_, _]):
            # A handler of everything is there for the name only if its statement does no more than read the name.
            statement = next(x for x in reversed(path) if isinstance(x, ast.stmt))
            only_reads = _is_lookup(getattr(statement, "value", None))
            return _catches(path, _names_of(AttributeError) - (frozenset() if only_reads else _CATCH_ALL))
        case ast.Call():
            return True
    return not is_surely_use  # there is no source, as under `python -c`


def _is_lookup(node: Any) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Name) and node.func.id == "getattr"
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_lookup(node.value))


def _names_of(error: type[Exception]) -> frozenset[str]:
    return frozenset(kind.__name__ for kind in error.__mro__)


def _catches(path: list[Any], errors: frozenset[str]) -> bool:
    """Whether the innermost handler around the end of the path that names one of the errors goes on."""

    def names_one(kinds: ast.expr | None) -> bool:
        if kinds is None:
            return "BaseException" in errors
        return any(isinstance(x, ast.Name) and x.id in errors for x in ast.walk(kinds))

    for inner, outer in itertools.pairwise(reversed(path)):
        body = getattr(outer, "body", None)
        if inner is not body and not (isinstance(body, list) and inner in body):
            continue
        if isinstance(outer, _SCOPES):
            return False
        if isinstance(outer, ast.With):
            managers = [item.context_expr for item in outer.items]
            if any("suppress(" in ast.unparse(x) and names_one(x) for x in managers):
                return True
        elif isinstance(outer, ast.Try):
            handler = next((x for x in outer.handlers if names_one(x.type)), None)
            if handler is not None and not isinstance(handler.body[-1], ast.Raise):
                return True
    return False


@functools.lru_cache(4)
def _tree(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # the file has changed since it was compiled
        return ast.parse("")


def _path(code: CodeType, offset: int) -> list[Any]:
    """The nodes of the syntax tree around an instruction, outermost first. There are none if it has no source."""
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    if line is None or end_line is None:
        return []
    start, end = (line, sys.maxsize if column is None else column), (end_line, end_column or 0)

    def around(parent: ast.AST) -> list[Any]:
        node: Any
        for node in ast.iter_child_nodes(parent):
            if not hasattr(node, "lineno"):  # such as a `with` item, whose parts have positions
                if inner := around(node):
                    return inner
                continue
            first = next(iter(getattr(node, "decorator_list", ())), node)
            if (first.lineno, first.col_offset) <= start and end <= (node.end_lineno, node.end_col_offset):
                return [node, *around(node)]
        return []

    return around(_tree("".join(linecache.getlines(code.co_filename))))
