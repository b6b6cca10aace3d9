"""The tensors in nested arguments and results, and the names that they get in C."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lazygrad.engine.record.spec import Spec
from lazygrad.nn import Module
from lazygrad.tensors.tensor import Tensor
from lazygrad.trees import KeyPath, map_leaves

MAX_NAME = 48


class Port(NamedTuple):
    """A tensor that the C function takes or gives."""

    name: str
    spec: Spec


def map_tensors(tree: Any, visit: Callable[[KeyPath, Tensor], Any], path: KeyPath) -> Any:
    """A copy of the tree with what `visit` gives in place of each tensor. The path starts with "in" or "out"."""

    def replaced(path: KeyPath, x: Any) -> Any:
        if x is not None and not isinstance(x, Tensor):
            remedy = " Make it one, or fix its value with a lambda." * (path[0] == "in")
            raise TypeError(f"export: {_identifier(path)} must be a tensor, not {type(x).__name__}.{remedy}")
        return None if x is None else visit(path, x)

    return map_leaves(replaced, tree, path=path)


def argument_names(fn: Callable[..., Any], count: int) -> list[Any]:
    """The names of the function's first arguments, or their positions where it has no names for them."""
    try:
        parameters = list(inspect.signature(fn.forward if isinstance(fn, Module) else fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return [*named, *range(len(named), count)][:count]


def name_ports(paths: Sequence[KeyPath], specs: Sequence[Spec]) -> list[Port]:
    """Name each tensor by its path. The names differ even in upper case, as the header's macros have them."""
    ports, taken = [], set[str]()
    for path, spec in zip(paths, specs, strict=True):
        name, copies = _identifier(path), 1
        while name.upper() in taken:
            copies += 1
            name = f"{_identifier(path)}_{copies}"
        taken.add(name.upper())
        ports.append(Port(name, spec))
    return ports


def _identifier(path: KeyPath) -> str:
    """A C identifier. Only letters and digits of the user's names are kept, and no keyword starts as a path does."""
    return "_".join(re.findall("[A-Za-z0-9]+", " ".join(map(str, path))))[:MAX_NAME].rstrip("_")
