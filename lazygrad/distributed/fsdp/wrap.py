"""Policies that choose the modules whose parameters are gathered together."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from lazygrad.nn.modules.container import ModuleDict, ModuleList
from lazygrad.nn.modules.module import Module

__all__ = ["ModuleWrapPolicy", "size_based_auto_wrap_policy", "transformer_auto_wrap_policy"]


def transformer_auto_wrap_policy(
    module: Module, recurse: bool, nonwrapped_numel: int, transformer_layer_cls: Iterable[type[Module]]
) -> bool:
    """Chooses the modules of these classes. Bind the last argument with `functools.partial`."""
    return recurse or isinstance(module, tuple(transformer_layer_cls))


def size_based_auto_wrap_policy(
    module: Module,
    recurse: bool,
    nonwrapped_numel: int,
    min_num_params: int = 100_000_000,
    force_leaf_modules: Collection[type[Module]] | None = None,
    exclude_wrap_modules: Collection[type[Module]] | None = None,
) -> bool:
    """Chooses the modules with at least `min_num_params` elements beside those of the chosen ones inside them."""
    # Nothing calls a list or a dict.
    not_chosen: list[type[Module]] = [ModuleList, ModuleDict, *(exclude_wrap_modules or ())]
    passed_over: Iterable[type[Module]] = (force_leaf_modules or ()) if recurse else not_chosen
    return nonwrapped_numel >= min_num_params and not isinstance(module, tuple(passed_over))


class ModuleWrapPolicy:
    """Chooses the modules of these classes."""

    def __init__(self, module_classes: Iterable[type[Module]]) -> None:
        self._classes = tuple(module_classes)

    def __call__(self, module: Module, recurse: bool, nonwrapped_numel: int = 0) -> bool:
        return transformer_auto_wrap_policy(module, recurse, nonwrapped_numel, self._classes)
