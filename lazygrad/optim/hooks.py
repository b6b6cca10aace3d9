"""Hooks that run around an optimizer's steps and state dicts, in PyTorch's tables."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from lazygrad.core.gradients.hooks import RemovableHandle, add_hook

Hook = Callable[..., Any]
STEP_TABLES = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_STATE_TABLES = [f"_optimizer_{x}_{when}_hooks" for x in ("state_dict", "load_state_dict") for when in ("pre", "post")]

# The hooks for all optimizers. They run outside each optimizer's own.
before_every_step: OrderedDict[Any, Hook] = OrderedDict()
after_every_step: OrderedDict[Any, Hook] = OrderedDict()


def register_optimizer_step_pre_hook(hook: Hook) -> RemovableHandle:
    return add_hook(before_every_step, hook)


def register_optimizer_step_post_hook(hook: Hook) -> RemovableHandle:
    return add_hook(after_every_step, hook)


def table(optimizer: Any, name: str) -> dict[Any, Hook]:
    """A table of hooks. It is made on demand, because optimizers that wrap another often skip `__init__`."""
    own = vars(optimizer)
    return own[name] if name in own else own.setdefault(name, OrderedDict())


def add_tables(optimizer: Any) -> None:
    for name in (*STEP_TABLES, *_STATE_TABLES):
        table(optimizer, name)


def step_hooks(optimizer: Any) -> tuple[list[Hook], list[Hook]]:
    """The hooks to run before a step, and those to run after it.

    A wrapper that has skipped `__init__` leaves the hooks for all optimizers to the one that it wraps.
    """
    own = vars(optimizer)
    before, after = own.get("_optimizer_step_pre_hooks", {}), own.get("_optimizer_step_post_hooks", {})
    if "param_groups" not in own or not (before_every_step or after_every_step):
        return [*before.values()], [*after.values()]
    return [*before_every_step.values(), *before.values()], [*after.values(), *after_every_step.values()]


def add(optimizer: Any, name: str, hook: Hook, prepend: bool = False) -> RemovableHandle:
    return add_hook(table(optimizer, name), hook, prepend)


def passed_through(optimizer: Any, name: str, state_dict: dict[str, Any]) -> dict[str, Any]:
    """The state dict after each hook of the table has had the chance to replace it."""
    for hook in list(table(optimizer, name).values()):
        state_dict = state_dict if (other := hook(optimizer, state_dict)) is None else other
    return state_dict
