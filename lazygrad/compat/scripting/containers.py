"""Walks the plain containers that scripted and traced code takes and returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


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


def leaves(x: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, x)
    return found
