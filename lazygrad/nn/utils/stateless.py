"""Calls a module with other tensors in place of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lazygrad.nn.modules.tables import mark_as_state
from lazygrad.tensors.tensor import Tensor

if TYPE_CHECKING:
    from lazygrad.nn.modules.module import Module


def _with_ties(own: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    """`given`, extended so that all names of a tied tensor get the value that any of them was given."""
    chosen: dict[int, Tensor] = {}
    for name in own.keys() & given.keys():
        if chosen.setdefault(id(own[name]), given[name]) is not given[name]:
            raise ValueError(f"functional_call: '{name}' is tied to a tensor that was given another value")
    return given | {name: chosen[id(x)] for name, x in own.items() if id(x) in chosen}


def _table_of(module: Module, path: str) -> tuple[dict[str, Any], str]:
    prefix, _, name = path.rpartition(".")
    owner = module.get_submodule(prefix)
    return next((table for table in (owner._parameters, owner._buffers) if name in table), vars(owner)), name


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    parts: Any = parameter_and_buffer_dicts
    items = [item for part in ([parts] if isinstance(parts, Mapping) else parts) for item in part.items()]
    if len(given := dict(items)) < len(items):
        raise ValueError("functional_call: a name stands in more than one of the dictionaries")
    own: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    own.update(module.named_buffers(remove_duplicate=False))
    given = _with_ties(own, given) if tie_weights else given
    if strict and (odd := own.keys() ^ given.keys()):
        raise RuntimeError(f"functional_call: missing or unexpected keys: {', '.join(sorted(odd))}")
    places = [(*_table_of(module, path), x) for path, x in given.items()]
    before = [(table, name, name in table, table.get(name)) for table, name, _ in places]
    mark_as_state(*(x for path, x in given.items() if path in own))
    try:
        for table, name, x in places:
            table[name] = x
        return module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **kwargs or {})
    finally:
        for path, (table, name, x) in zip(given, places, strict=True):
            if isinstance(parts, dict) and path in parts and table.get(name, x) is not x:
                parts[path] = table[name]  # the call has assigned it anew
        for table, name, was_there, old in before:
            table[name] = old
            if not was_there:
                del table[name]
