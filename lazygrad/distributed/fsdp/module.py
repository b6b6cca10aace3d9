"""The wrapper that shards a model."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

from lazygrad.core.device import DeviceLike
from lazygrad.core.gradients.shards import is_shard
from lazygrad.distributed.fsdp import state
from lazygrad.distributed.fsdp.division import Policy, divide
from lazygrad.distributed.fsdp.options import (
    BackwardPrefetch,
    FullOptimStateDictConfig,
    FullStateDictConfig,
    ShardingStrategy,
    StateDictType,
)
from lazygrad.distributed.fsdp.summon import summoned
from lazygrad.distributed.fsdp.units import Sharding
from lazygrad.engine import recorder
from lazygrad.nn.modules.data_parallel import moved
from lazygrad.nn.modules.module import Module
from lazygrad.nn.modules.state_dict import IncompatibleKeys, new_state_dict, run_hooks
from lazygrad.nn.utils.clip_grad import clip_grad_norm_
from lazygrad.ops.collectives import refuse_arguments
from lazygrad.ops.replicas import check_same_model, copy_from_rank
from lazygrad.optim.optimizer import Optimizer
from lazygrad.runtime.distributed.group import ProcessGroup, job
from lazygrad.settings import settings
from lazygrad.tensors.state import tensors_in
from lazygrad.tensors.tensor import Tensor

NAME = "FullyShardedDataParallel"
_all_wrappers: WeakKeyDictionary[FullyShardedDataParallel, None] = WeakKeyDictionary()  # as an ordered set


class _Configs(NamedTuple):
    model: FullStateDictConfig
    optimizer: FullOptimStateDictConfig


class FullyShardedDataParallel(Module):
    """Keeps a piece of each parameter on each rank, and gathers a layer's weights only while it runs.

    `parameters()` gives the pieces, so gradients and optimizer state are sharded too. `state_dict()` gives whole
    tensors under the keys of the module itself, and every rank must call it.
    """

    def __init__(
        self,
        module: Module,
        process_group: ProcessGroup | None = None,
        sharding_strategy: ShardingStrategy | None = None,
        cpu_offload: Any = None,
        auto_wrap_policy: Policy | None = None,
        backward_prefetch: BackwardPrefetch | None = BackwardPrefetch.BACKWARD_PRE,
        mixed_precision: Any = None,
        ignored_modules: Any = None,
        param_init_fn: Any = None,
        device_id: DeviceLike = None,
        sync_module_states: bool = False,
        forward_prefetch: bool = False,
        limit_all_gathers: bool = True,
        use_orig_params: bool = False,
        ignored_states: Any = None,
        device_mesh: Any = None,
    ) -> None:
        super().__init__()
        refuse_arguments(
            NAME,
            sharding_strategy=None if sharding_strategy is ShardingStrategy.FULL_SHARD else sharding_strategy,
            cpu_offload=cpu_offload,
            mixed_precision=mixed_precision,
            ignored_modules=ignored_modules,
            param_init_fn=param_init_fn,
            ignored_states=ignored_states,
            device_mesh=device_mesh,
        )
        group = job.whole(NAME, process_group)
        if not isinstance(module, Module):
            raise TypeError(f"{NAME} takes a Module, not {type(module).__name__}")
        if not (auto_wrap_policy is None or callable(auto_wrap_policy)):
            raise TypeError(f"{NAME}: auto_wrap_policy must be callable, not {type(auto_wrap_policy).__name__}")
        self._fsdp_wrapped_module = module if device_id is None else module.to(device_id)
        self._configs = _Configs(FullStateDictConfig(), FullOptimStateDictConfig())
        label = f"{NAME} {group._count_model()}"
        members = [(name, x) for name, x in (*module.named_parameters(), *module.named_buffers()) if not is_shard(x)]
        check_same_model(NAME, members)
        if sync_module_states:
            copy_from_rank([x for _, x in members], f"the start of {label}", 0)
        self._sharding: Sharding = Sharding.joining(x._sharding for x in _wrappers(module))
        self._sharding.allows_prefetch = backward_prefetch is not None
        for wrapper in _wrappers(module):
            wrapper._sharding = self._sharding
        # Programs choose what gets weight decay by the number of dimensions, and PyTorch's shards have one.
        divide(module, auto_wrap_policy, self._sharding, label, flattens=use_orig_params or settings.as_torch)
        _all_wrappers[self] = None

    @property
    def module(self) -> Module:
        return self._fsdp_wrapped_module

    def __getattr__(self, name: str) -> Any:
        """The attributes of the module show through."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or name in ("module", state.INNER):
                raise
        return getattr(self.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first = next(self.module.parameters(), None)
        if first is not None and any(x._spec.device != first._spec.device for x in tensors_in([args, kwargs])):
            args, kwargs = moved((args, kwargs), first._spec.device)  # only then, since it copies lists and dicts
        return self.module(*args, **kwargs)

    def clip_grad_norm_(self, max_norm: float, norm_type: float | str = 2.0) -> Tensor:
        """Clip by the norm of the whole gradients of all ranks, and return it. `nn.utils.clip_grad_norm_` does too."""
        return clip_grad_norm_(self.parameters(), max_norm, norm_type)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A hint: gradients accumulate in their shards either way, to the same totals."""
        yield

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """As `Module.apply`, on whole parameters."""
        with self.summon_full_params(self):
            return super().apply(fn)

    @staticmethod
    def summon_full_params(
        module: Module,
        recurse: bool = True,
        writeback: bool = True,
        rank0_only: bool = False,
        offload_to_cpu: bool = False,
        with_grads: bool = False,
    ) -> contextlib.AbstractContextManager[None]:
        """Inside it the parameters are whole on every rank, to be read or written. The model cannot run meanwhile."""
        refuse_arguments(
            "summon_full_params", recurse=not recurse, rank0_only=rank0_only, offload_to_cpu=offload_to_cpu
        )
        return summoned(_shardings(module), writeback, with_grads)

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        destination = new_state_dict() if destination is None else destination
        run_hooks(self._state_dict_pre_hooks, self, prefix, keep_vars)
        own = self.module.state_dict(prefix=prefix, keep_vars=True)
        state.export_model(own, list(own), self._configs.model, keep_vars)
        destination.update(own)
        if hasattr(destination, "_metadata"):
            destination._metadata.update(own._metadata)  # type: ignore[attr-defined]
        run_hooks(self._state_dict_hooks, self, destination, prefix, {})
        return destination

    def _lazygrad_load(
        self, state_dict: dict[str, Any], prefix: str, assign: bool, keys: IncompatibleKeys, errors: list[str]
    ) -> None:
        refuse_arguments(f"{NAME}.load_state_dict", assign=assign)
        state.import_model(self.module, state_dict, prefix, errors)
        self.module._lazygrad_load(state_dict, prefix, assign, keys, errors)
        state_dict.clear()  # a copy, whose pieces would be stored beside the parameters
        recorder.flush([x._value() for x in self.module.parameters()])  # or they would hold the whole checkpoint
        run_hooks(self._load_state_dict_post_hooks, self, keys)

    @staticmethod
    @contextlib.contextmanager
    def state_dict_type(
        module: Module,
        state_dict_type: StateDictType,
        state_dict_config: FullStateDictConfig | None = None,
        optim_state_dict_config: FullOptimStateDictConfig | None = None,
    ) -> Iterator[None]:
        """Choose where `state_dict` and `optim_state_dict` put their tensors."""
        other = None if state_dict_type is StateDictType.FULL_STATE_DICT else state_dict_type
        refuse_arguments(f"{NAME}.state_dict_type", state_dict_type=other)
        before = {wrapper: wrapper._configs for wrapper in _wrappers(module)}
        for wrapper in before:
            wrapper._configs = _Configs(
                state_dict_config or FullStateDictConfig(), optim_state_dict_config or FullOptimStateDictConfig()
            )
        try:
            yield
        finally:
            for wrapper, configs in before.items():
                wrapper._configs = configs

    @staticmethod
    def optim_state_dict(
        model: Module,
        optim: Optimizer,
        optim_state_dict: dict[str, Any] | None = None,
        group: ProcessGroup | None = None,
    ) -> dict[str, Any]:
        """The optimizer's whole state, by the names of the parameters. Every rank must call it."""
        job.whole(NAME, group)
        config = next((x._configs.optimizer for x in _wrappers(model)), FullOptimStateDictConfig())
        return state.export_optimizer(model, optim, optim_state_dict or optim.state_dict(), config)

    @staticmethod
    def optim_state_dict_to_load(
        model: Module,
        optim: Optimizer,
        optim_state_dict: dict[str, Any],
        is_named_optimizer: bool = False,
        load_directly: bool = False,
        group: ProcessGroup | None = None,
    ) -> dict[str, Any]:
        """This rank's share of a whole state, from any number of ranks or one process, for `optim.load_state_dict`."""
        job.whole(NAME, group)
        refuse_arguments(f"{NAME}.optim_state_dict_to_load", is_named_optimizer=is_named_optimizer)
        own = state.import_optimizer(model, optim, optim_state_dict)
        if load_directly:
            optim.load_state_dict(own)
        return own


def _wrappers(module: Module) -> list[FullyShardedDataParallel]:
    return [x for x in module.modules() if isinstance(x, FullyShardedDataParallel)]


def _shardings(module: Module) -> list[Sharding]:
    """The shardings that own any of the module's parameters, in an order that all ranks share."""
    own = set(module.modules())
    found = (wrapper._sharding for wrapper in _all_wrappers)
    return [x for x in found if any(slot.module in own for unit in x.units for slot in unit.slots)]
