"""Calls a module with other tensors in place of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lazygrad.nn.modules.tables import mark_as_state
from lazygrad.tensors.tensor import Tensor

if TYPE_CHECKING:
    from lazygrad.nn.modules.module import Module

_ABSENT = object()


def _with_ties(own: dict[str, Tensor], given: dict[str, Tensor]) -> dict[str, Tensor]:
    """`given`, extended so that all names of a tied tensor get the value that any of them was given."""
    chosen: dict[int, Tensor] = {}
    for name in own.keys() & given.keys():
        if chosen.setdefault(id(own[name]), given[name]) is not given[name]:
            raise ValueError(f"functional_call: '{name}' is tied to a tensor that was given another value")
    return given | {name: chosen[id(x)] for name, x in own.items() if id(x) in chosen}


def _swap(owner: Module, name: str, new: Any) -> Any:
    """Set an attribute with no check of its kind, and return what it was. `_ABSENT` stands for none."""
    for table in owner._parameters, owner._buffers:
        if name in table:
            old, table[name] = table[name], new
            return old
    old = getattr(owner, name, _ABSENT)
    if new is not _ABSENT:
        object.__setattr__(owner, name, new)  # which may be a property, such as a parametrized weight
    elif old is not _ABSENT:
        object.__delattr__(owner, name)
    return old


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
    mark_as_state(*(x for path, x in given.items() if path in own))
    swapped = []
    try:
        for path, x in given.items():
            prefix, _, name = path.rpartition(".")
            owner = module.get_submodule(prefix)
            swapped.append((path, owner, name, _swap(owner, name, x)))
        return module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **kwargs or {})
    finally:
        for path, owner, name, old in reversed(swapped):
            last = _swap(owner, name, old)
            if isinstance(parts, dict) and path in parts and last is not given[path] and last is not _ABSENT:
                parts[path] = last  # the call has assigned it anew
