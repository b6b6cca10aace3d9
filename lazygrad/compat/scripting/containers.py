"""Walks the plain containers that scripted and traced code takes and returns."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from lazygrad.engine.record.spec import Size


def mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """New lists, tuples, dicts and slices like those in `x`, with the function's result for everything else."""
    if isinstance(x, list):
        return [mapped(function, item) for item in x]
    if isinstance(x, tuple):
        return tuple.__new__(type(x), [mapped(function, item) for item in x])
    if isinstance(x, dict):
        return {key: mapped(function, item) for key, item in x.items()}
    if isinstance(x, slice):
        return slice(*mapped(function, (x.start, x.stop, x.step)))
    return function(x)


def exported(x: Any, size_type: type = list) -> Any:
    """A value as it passes between scripted code and Python: in new, plain containers."""
    if type(x) in (dict, OrderedDict):
        return {key: exported(item, size_type) for key, item in x.items()}
    if type(x) in (list, tuple):
        return type(x)(exported(item, size_type) for item in x)
    return size_type(x) if isinstance(x, Size) else x


def leaves(x: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, x)
    return found
