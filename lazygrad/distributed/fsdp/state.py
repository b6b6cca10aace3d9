"""Checkpoints of a sharded model and its optimizer. They hold whole tensors, so they load with any number of ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lazygrad.core.gradients.shards import is_shard, whole_shapes
from lazygrad.distributed.fsdp.options import FullOptimStateDictConfig, FullStateDictConfig
from lazygrad.distributed.fsdp.pieces import gathered, own_piece
from lazygrad.engine import recorder
from lazygrad.engine.record import effects
from lazygrad.nn.modules.module import Module
from lazygrad.optim.optimizer import Optimizer
from lazygrad.runtime.distributed.group import job
from lazygrad.tensors.tensor import Tensor

Config = FullStateDictConfig | FullOptimStateDictConfig
INNER = "_fsdp_wrapped_module"  # the wrapper's name for its module, which checkpoints leave out


def is_kept(config: Config) -> bool:
    return not config.rank0_only or job.group().rank() == 0


def exported(x: Any, shape: tuple[int, ...] | None, config: Config, purpose: str) -> Any:
    """One entry of a checkpoint. If `shape` is given, `x` is a piece, and is gathered into that shape."""
    if shape is not None:
        (x,) = gathered([x], [shape], purpose)
    if not is_kept(config):
        return None
    return x.cpu() if config.offload_to_cpu and isinstance(x, Tensor) else x


def export_model(state: dict[str, Any], keys: Iterable[str], config: Config, keep_vars: bool) -> None:
    """Replace the model's own tensors under `keys` by their checkpoint entries. Tied ones stay tied."""
    done: dict[int, Any] = {}
    for key, x in [(key, state[key]) for key in keys]:
        if id(x) not in done:
            plain = x.detach() if isinstance(x, Tensor) and not keep_vars else x
            done[id(x)] = exported(plain, whole_shapes.get(id(x)), config, f"{key} in a state_dict")
        state[key] = done[id(x)]
        if not is_kept(config):
            del state[key]
    effects.launch_pending()


def import_model(model: Module, state: dict[str, Any], prefix: str, errors: list[str]) -> None:
    """Replace the whole weights in `state` by this rank's pieces."""
    for name, x in model.named_parameters(remove_duplicate=False):
        whole = state.get(prefix + name)
        if is_shard(x) and isinstance(whole, Tensor):
            have, want = tuple(whole.shape), whole_shapes[id(x)]
            if have != want:
                errors.append(f"size mismatch for {prefix}{name}: {have} in the checkpoint, {want} in the model.")
            state[prefix + name] = own_piece(whole, x.ndim) if have == want else x


def export_optimizer(model: Module, optimizer: Optimizer, local: dict[str, Any], config: Config) -> dict[str, Any]:
    """The optimizer's whole state, by parameter name. `Optimizer.load_state_dict` takes it too, as it goes by order."""
    owners = _owners(model, optimizer, local)
    state = {}
    for key, (name, x) in owners.items():
        if key in local["state"]:
            state[name] = {
                slot: exported(entry, _whole_shape(entry, x), config, f"{slot} of {name} in an optim_state_dict")
                for slot, entry in local["state"][key].items()
            }
    effects.launch_pending()
    state |= {key: entry for key, entry in local["state"].items() if key not in owners}
    groups = [group | {"params": [owners[key][0] for key in group["params"]]} for group in local["param_groups"]]
    return {"state": state, "param_groups": groups} if is_kept(config) else {}


def import_optimizer(model: Module, optimizer: Optimizer, whole: dict[str, Any]) -> dict[str, Any]:
    """This rank's share of an optimizer's checkpoint, whose keys are names or, from a single process, positions."""
    if not {"state", "param_groups"} <= whole.keys():
        raise ValueError("optim_state_dict_to_load: every rank needs the whole checkpoint, with state and param_groups")
    owners = _owners(model, optimizer, whole)
    if all(isinstance(key, str) for key in owners):
        named = dict(owners.values())
        if unknown := [key for key in owners if key not in named]:
            raise ValueError(f"the checkpoint has state for {unknown[0]}, which the optimizer does not train")
        order = {key: name for key, (name, _) in owners.items()}
        groups = [group | {"params": [order[key] for key in group["params"]]} for group in whole["param_groups"]]
        whole, owners = whole | {"param_groups": groups}, {name: (name, x) for name, x in named.items()}
    state = {
        key: {slot: _imported(slot, x, *owners[key]) for slot, x in entry.items()} if key in owners else entry
        for key, entry in whole["state"].items()
    }
    entries = [x for key in owners for x in state.get(key, {}).values() if isinstance(x, Tensor)]
    recorder.flush([x._value() for x in entries])  # or they would hold the whole checkpoint
    return whole | {"state": state}


def _owners(model: Module, optimizer: Optimizer, saved: dict[str, Any]) -> dict[Any, tuple[str, Tensor]]:
    """For each key in the groups of a state dict, the name of its parameter and the parameter."""
    have, want = ([len(group["params"]) for group in x] for x in (saved["param_groups"], optimizer.param_groups))
    if have != want:
        raise ValueError(f"the state dict has parameter groups of sizes {have}, and the optimizer has {want}")
    names = {id(x): name.replace(f"{INNER}.", "") for name, x in model.named_parameters()}
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    if not names.keys() >= set(map(id, parameters)):
        raise ValueError("the optimizer has a parameter that is not the model's")
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    return {key: (names[id(x)], x) for key, x in zip(keys, parameters, strict=True)}


def _whole_shape(entry: Any, parameter: Tensor) -> tuple[int, ...] | None:
    """The whole shape of optimizer state that is sharded like its parameter, or None, as for a step count."""
    is_sharded = isinstance(entry, Tensor) and entry.shape == parameter.shape
    return whole_shapes.get(id(parameter)) if is_sharded else None


def _imported(slot: str, entry: Any, name: str, parameter: Tensor) -> Any:
    if not (is_shard(parameter) and isinstance(entry, Tensor)) or slot == "step":
        return entry
    have, want = tuple(entry.shape), whole_shapes[id(parameter)]
    if have and have != want:
        raise ValueError(f"size mismatch for {slot} of {name}: {have} in the checkpoint, {want} in the model")
    return own_piece(entry, parameter.ndim) if have == want else entry
