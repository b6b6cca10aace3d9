"""Gets and sets the state of a model and its optimizers under the plain model's names, whole or as `DTensor`s."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lazygrad.distributed.fsdp.module import FullyShardedDataParallel
from lazygrad.distributed.objects import broadcast_object_list
from lazygrad.distributed.tensor.dtensor import DTensor, distribute_tensor, from_rank
from lazygrad.graph.dtypes import DType
from lazygrad.nn.modules.module import Module
from lazygrad.nn.modules.state_dict import IncompatibleKeys
from lazygrad.nn.parallel import DistributedDataParallel
from lazygrad.ops import creation
from lazygrad.ops.collectives import refuse_arguments
from lazygrad.optim.optimizer import SCALARS, Optimizer
from lazygrad.runtime.distributed.group import job
from lazygrad.tensors.state import replace_tensors
from lazygrad.tensors.tensor import Tensor
from lazygrad.trees import map_leaves

__all__ = [
    "StateDictOptions", "get_model_state_dict", "get_optimizer_state_dict", "get_state_dict", "set_model_state_dict",
    "set_optimizer_state_dict", "set_state_dict",
]  # fmt: skip

State = dict[str, Any]
Optimizers = Optimizer | Iterable[Optimizer]


@dataclass
class StateDictOptions:
    """`full_state_dict` gathers whole tensors, and with `cpu_offload` only rank 0 gets them.

    With `broadcast_from_rank0`, only rank 0 needs the whole state that is to be set.
    """

    full_state_dict: bool = False
    cpu_offload: bool = False
    ignore_frozen_params: bool = False
    keep_submodule_prefixes: bool = True
    strict: bool = True
    broadcast_from_rank0: bool = False
    flatten_optimizer_state_dict: bool = False


def _checked(model: Module, options: StateDictOptions | None, submodules: Any = None) -> StateDictOptions:
    options = options or StateDictOptions()
    refuse_arguments(
        "distributed.checkpoint.state_dict",
        submodules=submodules or None,
        flatten_optimizer_state_dict=options.flatten_optimizer_state_dict,
    )
    if any(isinstance(x, FullyShardedDataParallel) for x in model.modules()):
        raise NotImplementedError(
            "distributed.checkpoint.state_dict does not support FullyShardedDataParallel: use its state_dict and "
            "optim_state_dict, or fully_shard"
        )
    if options.broadcast_from_rank0 and not options.full_state_dict:
        raise ValueError("broadcast_from_rank0 needs full_state_dict=True")
    return options


def _plain_name(model: Any, key: str) -> str:
    """A key without the steps into the wrappers of `DistributedDataParallel` and `compile`."""
    kept = []
    for step in key.split("."):
        if not (step == "_orig_mod" or (step == "module" and isinstance(model, DistributedDataParallel))):
            kept.append(step)
        model = getattr(model, "_modules", {}).get(step)
    return ".".join(kept)


def _is_first_rank() -> bool:
    return job.current is None or job.current.rank() == 0


def _exported(state: State, options: StateDictOptions) -> State:
    """The state as the options want it. With `cpu_offload`, the device holds one whole tensor at a time."""
    is_kept = _is_first_rank() or not (options.full_state_dict and options.cpu_offload)

    def exported(path: Any, x: Tensor) -> Tensor | None:
        x = x.full_tensor() if options.full_state_dict and isinstance(x, DTensor) else x
        return (x.cpu() if options.cpu_offload else x) if is_kept else None

    state = replace_tensors(exported, state)
    return state if is_kept else {}


class _Absent(NamedTuple):
    """Describes a tensor that only rank 0 has."""

    shape: tuple[int, ...]
    dtype: DType


def _outline_from_rank0(state: State) -> State:
    """Rank 0's state. In place of its tensors, the other ranks get ones on the meta device."""
    outline = [replace_tensors(lambda _, x: _Absent(tuple(x.shape), x.dtype), state) if _is_first_rank() else None]
    broadcast_object_list(outline, 0)
    if _is_first_rank():
        return state
    return map_leaves(
        lambda _, x: creation.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, _Absent) else x,
        outline[0],
        lambda x: isinstance(x, _Absent) or not isinstance(x, dict | list | tuple),
    )


def _imported(x: Tensor, model: Tensor | None, device: Any, broadcasts: bool) -> Tensor:
    """An entry of a whole state, on the device, and distributed as `model` is if it has that shape."""
    if isinstance(x, DTensor):
        return x
    x = creation.empty_like(x, device=device) if broadcasts and not _is_first_rank() else x.detach().to(device)
    x = from_rank(x, 0) if broadcasts else x
    if isinstance(model, DTensor) and model.shape == x.shape:
        return distribute_tensor(x, model.device_mesh, model.placements, src_data_rank=None)
    return x.realize()


def _device_of(tensors: Iterable[Tensor]) -> Any:
    """Where a model with these tensors lives, or will once it leaves the meta device."""
    for x in tensors:
        if not x.is_meta or isinstance(x, DTensor):
            return x.device_mesh.device_type if isinstance(x, DTensor) and x.is_meta else x.device
    return "cpu"


def get_model_state_dict(model: Module, *, submodules: Any = None, options: StateDictOptions | None = None) -> State:
    """The model's `state_dict`. With `full_state_dict`, all ranks must call it."""
    options, state = _checked(model, options, submodules), model.state_dict()
    frozen = {name for name, x in model.named_parameters() if options.ignore_frozen_params and not x.requires_grad}
    return _exported({_plain_name(model, key): x for key, x in state.items() if key not in frozen}, options)


def set_model_state_dict(
    model: Module, model_state_dict: State, *, options: StateDictOptions | None = None
) -> IncompatibleKeys:
    """As `load_state_dict`. With `full_state_dict` it takes whole tensors, also for a model on the meta device."""
    options, own = _checked(model, options), model.state_dict()
    broadcasts = options.broadcast_from_rank0 and job.current is not None
    keys = {_plain_name(model, key): key for key in own}
    given = _outline_from_rank0(model_state_dict) if broadcasts else model_state_dict
    state = {keys.get(name, name): x for name, x in given.items()}
    tensors = [x for x in own.values() if isinstance(x, Tensor)]
    if options.full_state_dict:
        device = _device_of(tensors)
        state = replace_tensors(lambda path, x: _imported(x, own.get(path[0]), device, broadcasts), state)
    return model.load_state_dict(state, options.strict, assign=any(x.is_meta for x in tensors))


def _with_names(model: Module, optimizers: Optimizers) -> Iterator[tuple[Optimizer, list[list[str]]]]:
    """Each optimizer, with the names of the parameters in each of its groups."""
    names = {id(x): _plain_name(model, name) for name, x in model.named_parameters()}
    for optimizer in [optimizers] if isinstance(optimizers, Optimizer) else optimizers:
        if not names.keys() >= set(map(id, optimizer._all_parameters())):
            raise ValueError("the optimizer has a parameter that is not the model's")
        yield optimizer, [[names[id(x)] for x in group["params"]] for group in optimizer.param_groups]


def _start(optimizer: Optimizer) -> None:
    """Give a new optimizer its state as PyTorch does: by a step that counts, with zero gradients and a rate of 0."""
    parameters = list(optimizer._all_parameters())
    if optimizer.state or any(x.grad is not None for x in parameters):
        return
    for x in parameters:
        x.grad = x.detach().clone().zero_() if x.requires_grad else None
    rates = [(group, group["lr"]) for group in optimizer.param_groups if "lr" in group]
    try:
        for group, rate in rates:
            group["lr"] = rate * 0
        optimizer.step()
    finally:
        for group, rate in rates:
            group["lr"] = rate
        optimizer.zero_grad()


def get_optimizer_state_dict(
    model: Module, optimizers: Optimizers, *, submodules: Any = None, options: StateDictOptions | None = None
) -> State:
    """The state and the groups of all the optimizers, by the names of the parameters."""
    options, state, groups = _checked(model, options, submodules), State(), []
    for optimizer, names in _with_names(model, optimizers):
        _start(optimizer)
        own, flat = optimizer.state_dict(), [name for group in names for name in group]
        state |= {flat[key] if isinstance(key, int) else key: entry for key, entry in own["state"].items()}
        groups += [group | {"params": params} for group, params in zip(own["param_groups"], names, strict=True)]
    return _exported({"state": state, "param_groups": groups}, options)


def set_optimizer_state_dict(
    model: Module, optimizers: Optimizers, optim_state_dict: State, *, options: StateDictOptions | None = None
) -> None:
    """Load what `get_optimizer_state_dict` gave. A whole state may come from any number of ranks."""
    options = _checked(model, options)
    broadcasts = options.broadcast_from_rank0 and job.current is not None
    given = _outline_from_rank0(optim_state_dict) if broadcasts else optim_state_dict
    saved_groups = {name: group for group in given["param_groups"] for name in group["params"]}
    for optimizer, names in _with_names(model, optimizers):
        owners = dict(zip((name for group in names for name in group), optimizer._all_parameters(), strict=True))
        if options.strict and (missing := [x for x, p in owners.items() if p.requires_grad and x not in saved_groups]):
            raise RuntimeError(f"the optimizer's state dict lacks the parameter {missing[0]}")

        def imported(path: Any, x: Tensor, owners: dict[str, Tensor] = owners) -> Tensor:
            owner = owners[path[0]]
            return _imported(x, None if path[-1] in SCALARS else owner, owner.device, broadcasts)

        state = {name: given["state"][name] for name in owners if name in given["state"]}
        groups = [
            next((saved_groups[x] for x in group if x in saved_groups), own) | {"params": group}
            for group, own in zip(names, optimizer.param_groups, strict=True)
        ]
        if options.full_state_dict:
            state = replace_tensors(imported, state)
        optimizer.load_state_dict({"state": state, "param_groups": groups})


def get_state_dict(
    model: Module, optimizers: Optimizers, *, submodules: Any = None, options: StateDictOptions | None = None
) -> tuple[State, State]:
    return (
        get_model_state_dict(model, submodules=submodules, options=options),
        get_optimizer_state_dict(model, optimizers, submodules=submodules, options=options),
    )


def set_state_dict(
    model: Module,
    optimizers: Optimizers,
    *,
    model_state_dict: State,
    optim_state_dict: State,
    options: StateDictOptions | None = None,
) -> IncompatibleKeys:
    set_optimizer_state_dict(model, optimizers, optim_state_dict, options=options)
    return set_model_state_dict(model, model_state_dict, options=options)
