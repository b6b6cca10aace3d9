"""`fully_shard`, which shards a module without wrapping it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from lazygrad.core.gradients.shards import is_shard
from lazygrad.distributed.fsdp import state
from lazygrad.distributed.fsdp.division import divide
from lazygrad.distributed.fsdp.options import FullStateDictConfig
from lazygrad.distributed.fsdp.units import holders, joined
from lazygrad.engine import recorder
from lazygrad.nn.modules.module import Module
from lazygrad.ops.collectives import refuse_arguments
from lazygrad.ops.replicas import check_same_model
from lazygrad.runtime.distributed.group import job

NAME = "fully_shard"


class FSDPModule:
    """A base class that `fully_shard` adds to a module. Its methods are hints, which change no result."""

    def reshard(self) -> None:
        """Outside a forward pass, the parameters are sharded already."""

    def set_requires_gradient_sync(self, requires_gradient_sync: bool, *, recurse: bool = True) -> None:
        """Gradients accumulate in their shards either way, to the same totals."""

    def set_is_last_backward(self, is_last_backward: bool) -> None:
        """Each backward pass finishes its own gradients."""

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """Whole weights are always dropped after their use."""

    def set_reshard_after_backward(self, reshard_after_backward: bool, *, recurse: bool = True) -> None:
        """Whole weights are always dropped after their use."""

    def set_modules_to_forward_prefetch(self, modules: Sequence[FSDPModule]) -> None:
        """Weights are gathered when their module runs."""

    def set_modules_to_backward_prefetch(self, modules: Sequence[FSDPModule]) -> None:
        """Weights are gathered when their module runs."""


def fully_shard(
    module: Any,
    *,
    mesh: Any = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Any = None,
    mp_policy: Any = None,
    offload_policy: Any = None,
    ignored_params: Any = None,
) -> Any:
    """Shard those parameters of a module, or of a list of modules, that no earlier call has. Returns its argument.

    Call it on the layers first and on the whole model last. The parameters of one module are gathered together.
    """
    refuse_arguments(
        NAME,
        mesh=mesh,
        shard_placement_fn=shard_placement_fn,
        mp_policy=mp_policy,
        offload_policy=offload_policy,
        ignored_params=ignored_params or None,
    )
    modules = module if isinstance(module, list) else [module]
    for x in modules:
        _check(x)
    sharding = joined(modules)
    for x in modules:
        check_same_model(NAME, [(name, p) for name, p in x.named_parameters() if not is_shard(p)])
        known = {slot.module for unit in sharding.units for slot in unit.slots}
        divide(x, lambda **_: False, sharding, f"{NAME} {job.group()._count_model()}", flattens=False)
        for owner in {slot.module for unit in sharding.units for slot in unit.slots} - known:
            _keep_checkpoints_whole(owner)
        x.__class__ = _sharded_class(x.__class__)
        x._sharding, holders[x] = sharding, None
    return module


def _check(module: Any) -> None:
    if not isinstance(module, Module):
        raise TypeError(f"{NAME} takes a Module or a list of them, not {type(module).__name__}")
    if type(module).forward is Module.forward:
        raise ValueError(f"{NAME}: a {type(module).__name__} has no forward, so nothing would gather its weights")
    if module in holders:
        raise ValueError(f"{NAME}: this {type(module).__name__} has been sharded already")
    if any(x.is_meta for x in module.parameters()):
        raise NotImplementedError(f"{NAME}: parameters on the meta device are not supported. Initialize them first.")


@functools.cache
def _sharded_class(kind: type[Module]) -> type[Module]:
    return type(f"FSDP{kind.__name__}", (FSDPModule, kind), {})


def _keep_checkpoints_whole(module: Module) -> None:
    module.register_state_dict_post_hook(_gather_entries)
    module.register_load_state_dict_pre_hook(_shard_entries)
    module.register_load_state_dict_post_hook(_store_parameters)


def _gather_entries(module: Module, entries: dict[str, Any], prefix: str, metadata: Any) -> None:
    own = {prefix + name: x for name, x in module._parameters.items() if is_shard(x) and prefix + name in entries}
    state.export_model(own, list(own), FullStateDictConfig(), keep_vars=False)
    entries.update(own)


def _shard_entries(module: Module, entries: dict[str, Any], prefix: str, metadata: Any, *reports: Any) -> None:
    refuse_arguments(f"load_state_dict after {NAME}", assign=metadata.get("assign_to_params_buffers"))
    state.import_model(module, entries, prefix, errors=reports[-1], recurse=False)


def _store_parameters(module: Module, keys: Any) -> None:
    """Compute the loaded pieces, which would otherwise hold the whole checkpoint."""
    recorder.flush([x._value() for x in module.parameters(recurse=False)])
