"""The tensors in nested arguments and results, and the names that they get in C."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lazygrad.engine.record.spec import Spec
from lazygrad.nn import Module
from lazygrad.tensors.tensor import Tensor

Route = tuple[Any, ...]  # the keys, fields and positions that lead to a tensor
MAX_NAME = 48


class Port(NamedTuple):
    """A tensor that the C function takes or gives."""

    name: str
    spec: Spec


def map_tensors(tree: Any, visit: Callable[[Route, Tensor], Any], route: Route) -> Any:
    """A copy of the tree with what `visit` gives in place of each tensor. The route starts with "in" or "out"."""
    if tree is None or isinstance(tree, Tensor):
        return None if tree is None else visit(route, tree)
    if isinstance(tree, tuple | list):
        keys = getattr(tree, "_fields", range(len(tree)))
        items = [map_tensors(x, visit, (*route, key)) for key, x in zip(keys, tree, strict=True)]
        return getattr(tree, "_make", list if isinstance(tree, list) else tuple)(items)
    if isinstance(tree, Mapping):
        return {key: map_tensors(x, visit, (*route, key)) for key, x in tree.items()}
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        record = copy.copy(tree)
        for key in (field.name for field in dataclasses.fields(tree)):
            object.__setattr__(record, key, map_tensors(getattr(tree, key), visit, (*route, key)))
        return record
    remedy = " Make it one, or fix its value with a lambda." * (route[0] == "in")
    raise TypeError(f"export: {_identifier(route)} must be a tensor, not {type(tree).__name__}.{remedy}")


def argument_names(fn: Callable[..., Any], count: int) -> list[Any]:
    """Those of the function's first arguments, or their positions where it has no names for them."""
    try:
        parameters = list(inspect.signature(fn.forward if isinstance(fn, Module) else fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return [*named, *range(len(named), count)][:count]


def name_ports(routes: Sequence[Route], specs: Sequence[Spec]) -> list[Port]:
    """The names differ even in capitals, which the header's macros have them in."""
    ports, taken = [], set[str]()
    for route, spec in zip(routes, specs, strict=True):
        name, copies = _identifier(route), 1
        while name.upper() in taken:
            copies += 1
            name = f"{_identifier(route)}_{copies}"
        taken.add(name.upper())
        ports.append(Port(name, spec))
    return ports


def _identifier(route: Route) -> str:
    """Names come from users' code, so only letters and digits reach the header. No keyword starts as a route does."""
    return "_".join(re.findall("[A-Za-z0-9]+", " ".join(map(str, route))))[:MAX_NAME].rstrip("_")
