"""The dictionaries in which a module keeps its members and its hooks.

They are plain, and have PyTorch's names and order, since programs edit, replace and share them.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from lazygrad.core.aliasing.writes import keep_as_state
from lazygrad.tensors.tensor import Tensor

REGISTRIES = ("_parameters", "_buffers", "_modules")  # in the order in which a name is sought
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The keys of the hooks that were registered with an option.
HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
OWN_FORM = "_lazygrad_form"  # a key of a pickled state that lazygrad has made, and so need not convert

_MAKERS: dict[str, Callable[[], Any]] = {
    "_parameters": dict,
    "_buffers": dict,
    "_non_persistent_buffers_set": set,
    "_backward_pre_hooks": OrderedDict,
    "_backward_hooks": OrderedDict,
    "_is_full_backward_hook": lambda: None,
    "_forward_hooks": OrderedDict,
    "_forward_hooks_with_kwargs": OrderedDict,
    "_forward_hooks_always_called": OrderedDict,
    "_forward_pre_hooks": OrderedDict,
    "_forward_pre_hooks_with_kwargs": OrderedDict,
    "_state_dict_hooks": OrderedDict,
    "_state_dict_pre_hooks": OrderedDict,
    "_load_state_dict_pre_hooks": OrderedDict,
    "_load_state_dict_post_hooks": OrderedDict,
    "_modules": dict,
}


def new_tables() -> dict[str, Any]:
    return {name: make() for name, make in _MAKERS.items()}


def attributes_of(module: Any) -> dict[str, Any]:
    """The items of its `__dict__`, and its members."""
    own = vars(module)
    return {**own.get("_modules", {}), **own.get("_buffers", {}), **own.get("_parameters", {}), **own}


def mark_as_state(*members: Any) -> None:
    for x in members:
        if isinstance(x, Tensor):
            keep_as_state(x)


def complete_tables(module: Any) -> None:
    """For a module whose `__dict__` has just been restored: add the tables that it lacks, and mark its tensors."""
    own = vars(module)
    own.update({name: make() for name, make in _MAKERS.items() if name not in own})
    mark_as_state(*own["_parameters"].values(), *own["_buffers"].values())
