"""Translates the private attributes of modules, hooks and the like between PyTorch's form and lazygrad's.

A file always has PyTorch's form. `exported` rewrites a copy of an object's state, and `adopt` a loaded object.
"""

from __future__ import annotations

import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from lazygrad import nn, optim
from lazygrad.amp import GradScaler
from lazygrad.nn import functional as F
from lazygrad.nn.modules.conv import _ConvNd
from lazygrad.nn.modules.hooks import _Hook
from lazygrad.nn.modules.members import _REGISTRIES
from lazygrad.nn.modules.state_dict import _without_module
from lazygrad.nn.utils.normalized_weights import _Recomputed, _SpectralNorm, _WeightNorm
from lazygrad.tensors.device import device
from lazygrad.tensors.hooks import RemovableHandle
from lazygrad.tensors.ops.random.generator import Generator

State = dict[str, Any]
Tables = dict[int, Any]  # the exported form of each table of hooks, by its id, so that a handle keeps its table

_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The sets of hooks that have an option, and the table and the option of each.
_HOOK_OPTIONS = {
    "_forward_pre_hooks_with_kwargs": ("_forward_pre_hooks", "with_kwargs"),
    "_forward_hooks_with_kwargs": ("_forward_hooks", "with_kwargs"),
    "_forward_hooks_always_called": ("_forward_hooks", "always_call"),
}
_STATE_HOOKS = {
    "before save": "_state_dict_pre_hooks",
    "after save": "_state_dict_hooks",
    "before load": "_load_state_dict_pre_hooks",
    "after load": "_load_state_dict_post_hooks",
}


class Unneeded:
    """Stands for a helper of PyTorch's that has no work to do here."""


class WrappedHook:
    """PyTorch's form of a hook that runs before a state dict is loaded."""

    hook: Any
    with_module: bool

    def __init__(self, hook: Callable[..., Any], module: nn.Module) -> None:
        is_bare = isinstance(hook, functools.partial) and hook.func is _without_module
        self.hook, self.with_module = hook.args[0] if is_bare else hook, not is_bare  # type: ignore[attr-defined]
        self.module = module


def _exported_table(hooks: dict[Any, Any], tables: Tables) -> Any:
    plain = OrderedDict((key, hook.function if isinstance(hook, _Hook) else hook) for key, hook in hooks.items())
    return tables.setdefault(id(hooks), plain)


def _export_module(module: nn.Module, state: State, tables: Tables) -> None:
    for registry in _REGISTRIES:
        for name in state[registry]:
            state.pop(name, None)
        state[registry] = dict(state[registry])
    for name, (table, option) in _HOOK_OPTIONS.items():
        state[name] = OrderedDict((key, True) for key, hook in state[table].items() if getattr(hook, option))
    for hook in state["_forward_pre_hooks"].values():
        if isinstance(hook.function, _Recomputed):
            state.pop(f"_{hook.function.name}_hook", None)
    for name in _CALL_HOOKS:
        state[name] = _exported_table(state[name], tables)
    state["_is_full_backward_hook"] = True if state["_backward_hooks"] else None
    state.pop("_has_hooks", None)
    by_moment = state.pop("_state_hooks", {})
    for moment, name in _STATE_HOOKS.items():
        state[name] = _exported_table(by_moment[moment], tables) if moment in by_moment else OrderedDict()
    loading = state["_load_state_dict_pre_hooks"]
    loading.update({key: WrappedHook(hook, module) for key, hook in loading.items()})


def _adopt_module(module: nn.Module, own: State) -> None:
    if "_parameters" not in own:
        return
    for registry in _REGISTRIES:  # a `__setstate__` of the program's may have filled `__dict__` itself
        setattr(module, registry, own[registry])
    if "_state_hooks" in own and "_is_full_backward_hook" not in own:
        return
    if own.pop("_is_full_backward_hook", None) is not True and own.get("_backward_hooks"):
        raise ValueError("a module has a hook from register_backward_hook, which lazygrad does not support")
    own.setdefault("_non_persistent_buffers_set", set())
    options = {place: own.pop(name, ()) for name, place in _HOOK_OPTIONS.items()}
    for name in _CALL_HOOKS:
        table = own.setdefault(name, {})  # changed in place, since handles refer to it
        for key, hook in table.items():
            if not isinstance(hook, _Hook):
                flags = (key in options.get((name, option), ()) for option in ("with_kwargs", "always_call"))
                table[key] = _Hook(hook, *flags)
            own["_has_hooks"] = True
            if isinstance(hook, _Recomputed):
                own[f"_{hook.name}_hook"] = hook, _handle(table, key)
    for moment, name in _STATE_HOOKS.items():
        table = own.pop(name, {})
        for key, hook in list(table.items()):
            function = hook.hook if isinstance(hook, WrappedHook) else hook
            if isinstance(function, Unneeded):
                del table[key]
            elif moment == "before load":
                takes_module = isinstance(hook, WrappedHook) and hook.with_module
                table[key] = function if takes_module else functools.partial(_without_module, function)
        table.update(own.setdefault("_state_hooks", {}).get(moment, {}))
        own["_state_hooks"][moment] = table


def _handle(table: dict[Any, Any], key: int) -> RemovableHandle:
    handle = RemovableHandle(table)
    handle.id = key
    return handle


def _export_recurrent(layer: nn.RNNBase, state: State, _: Tables) -> None:
    kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * layer.bias, *["weight_hr"] * (layer.proj_size > 0)]
    groups = [[kind + end for kind in kinds] for number in range(layer.num_layers) for end in layer._suffixes(number)]
    flat = [name for group in groups for name in group]
    state.update(_all_weights=groups, _flat_weights_names=flat, _flat_weights=[getattr(layer, x, None) for x in flat])


def _adopt_recurrent(layer: nn.RNNBase, own: State) -> None:
    """PyTorch's layers without biases have no attributes for them."""
    for number in range(0 if own.get("bias", True) else layer.num_layers):
        for end in layer._suffixes(number):
            own.update({f"bias_ih{end}": None, f"bias_hh{end}": None})


def _export_parallel(wrapper: nn.DataParallel, state: State, _: Tables) -> None:
    if wrapper.device_ids:
        first = device(wrapper.device_ids[0])
        state.update(src_device_obj=first, output_device=first.index)


def _adopt_parameters(container: Any, own: State) -> None:
    if len(own["_keys"] if "_keys" in own else range(own.get("_size", len(container)))) != len(container):
        raise ValueError(f"a {type(container).__name__} holds something other than parameters, which lazygrad's cannot")


def _adopt_optimizer(optimizer: optim.Optimizer, own: State) -> None:
    """Older releases of PyTorch had fewer settings."""
    if type(optimizer).__module__.startswith("lazygrad.") and not isinstance(optimizer, optim.LBFGS):
        for group in [own["defaults"], *own["param_groups"]]:
            group.setdefault("maximize", False)
            if isinstance(optimizer, optim.Adam | optim.NAdam | optim.RAdam):
                group.setdefault("decoupled_weight_decay", isinstance(optimizer, optim.AdamW))


def _adopt_cycle(schedule: optim.lr_scheduler.CyclicLR, own: State) -> None:
    """Files of format 1 have another name for the program's function, and none for the mode's."""
    if "_scale_fn" in own:
        own["_scale_fn_custom"] = own.pop("_scale_fn")
        schedule._choose_scale()


def _export_scaler(scaler: GradScaler, state: State, _: Tables) -> None:
    if state.pop("_overflows") | dict.fromkeys(state.pop("_stepped")):
        raise AssertionError("a GradScaler can be saved only after update(), and before the next unscale_ or step")
    place = "cpu" if scaler._state is None else scaler._state[0].device.type
    saved = scaler.state_dict()
    del state["_initial"], state["_state"]
    state.update(_init_scale=saved.get("scale", 1.0), _init_growth_tracker=saved.get("_growth_tracker", 0))
    state.update(_device="cuda" if place == "cuda" else "cpu", _scale=None, _growth_tracker=None)
    state["_per_optimizer_states"] = defaultdict(scaler_states)


def scaler_states() -> Any:
    """Stands for the function that makes what PyTorch's `GradScaler` notes of each optimizer."""


def _adopt_scaler(scaler: GradScaler, own: State) -> None:
    if "_initial" not in own:
        fresh = GradScaler(init_scale=own.get("_init_scale", 1.0))
        own.update(vars(fresh) | own, _initial=(fresh._initial[0], own.get("_init_growth_tracker", 0)))


def _adding(**makers: Callable[[Any], Any]) -> Callable[[Any, State, Tables], None]:
    return lambda x, state, _: state.update({name: make(x) for name, make in makers.items()})


def _defaults(**values: Any) -> Callable[..., None]:
    return lambda x, state, *_: state.update({name: value for name, value in values.items() if name not in state})


def _dropping(*names: str) -> Callable[..., Any]:
    return lambda x, state, *_: [state.pop(name, None) for name in names]


def _renaming(old: str, new: str) -> Callable[..., Any]:
    return lambda x, state, *_: state.update({new: state.pop(old)} if old in state else {})


_ZERO_PADS = (nn.ZeroPad1d, nn.ZeroPad2d, nn.ZeroPad3d)

_EXPORTS: list[tuple[Any, Callable[[Any, State, Tables], Any]]] = [
    (nn.Module, _export_module),
    (nn.RNNBase, _export_recurrent),
    (nn.ParameterList, _adding(_size=len)),
    (nn.ParameterDict, _adding(_keys=dict.fromkeys)),
    (nn.PairwiseDistance, _renaming("p", "norm")),
    (nn.TransformerEncoderLayer, _defaults(activation_relu_or_gelu=0)),
    (nn.TransformerEncoder, _defaults(enable_nested_tensor=False, use_nested_tensor=False, mask_check=True)),
    (nn.DataParallel, _export_parallel),
    (nn.Upsample, _adding(name=lambda layer: type(layer).__name__)),
    (_ZERO_PADS, _defaults(value=0.0)),
    (_Recomputed, _dropping("suffixes")),
    (_SpectralNorm, _renaming("iterations", "n_power_iterations")),
    (GradScaler, _export_scaler),
]

# The defaults are for settings that PyTorch has added over the years.
_ADOPTIONS: list[tuple[Any, Callable[[Any, State], Any]]] = [
    (nn.Module, _adopt_module),
    (nn.RNNBase, _dropping("_all_weights", "_flat_weights", "_flat_weights_names")),
    (nn.RNNBase, _defaults(proj_size=0)),
    (nn.RNNBase, _adopt_recurrent),
    (nn.RNNCell, lambda cell, own: own.setdefault("mode", f"RNN_{own.get('nonlinearity', 'tanh').upper()}")),
    (nn.LSTMCell, _defaults(mode="LSTM")),
    (nn.GRUCell, _defaults(mode="GRU")),
    (_ConvNd, _defaults(padding_mode="zeros")),
    ((nn.Softmax, nn.Softmin, nn.LogSoftmax), _defaults(dim=None)),
    (nn.GELU, _defaults(approximate="none")),
    (nn.Upsample, _defaults(recompute_scale_factor=None)),
    (nn.MultiheadAttention, _defaults(_qkv_same_embed_dim=True, batch_first=False)),
    ((nn.TransformerEncoderLayer, nn.TransformerDecoderLayer), _defaults(activation=F.relu, norm_first=False)),
    ((nn.ParameterList, nn.ParameterDict), _adopt_parameters),
    (nn.PairwiseDistance, _renaming("norm", "p")),
    (nn.DataParallel, _defaults(dim=0, output_device=None)),
    (_WeightNorm, _defaults(suffixes=("_g", "_v"))),
    (_SpectralNorm, _defaults(suffixes=("_orig", "_u", "_v"))),
    (_SpectralNorm, _renaming("n_power_iterations", "iterations")),
    (optim.Optimizer, _adopt_optimizer),
    (optim.lr_scheduler.CyclicLR, _adopt_cycle),
    (GradScaler, _adopt_scaler),
]

EXPORTED = (RemovableHandle, *(kind for kind, _ in _EXPORTS))


def exported(x: Any, state: Any, tables: Tables) -> Any:
    """The state of one of the `EXPORTED` classes as PyTorch has it. One of the program's own making stays as it is."""
    if isinstance(x, RemovableHandle):
        return _exported_table(x.hooks, tables), x.id
    if type(state) is tuple and len(state) == 2:  # of a class with slots
        return exported(x, state[0], tables), state[1]
    if not isinstance(state, dict) or (isinstance(x, nn.Module) and not state.keys() >= {*_REGISTRIES, *_CALL_HOOKS}):
        return state
    state = dict(state)
    for kind, export in _EXPORTS:
        if isinstance(x, kind):
            export(x, state, tables)
    return state


def adopt(x: Any) -> None:
    """Give an object that has just been unpickled the attributes that lazygrad's class works with."""
    for kind, adoption in _ADOPTIONS:
        if isinstance(x, kind):
            adoption(x, vars(x))


def restore_generator(generator: Generator, state: Any) -> None:
    """From PyTorch's seed, offset and state, or from the attributes that files of format 1 have."""
    if isinstance(state, dict):
        vars(generator).update(vars(Generator(state["device"])) | state)
    else:
        generator.set_state(state[2].cpu())


def handle_state(state: Any) -> State:
    """Of a `RemovableHandle`, whose table may be gone."""
    return state if isinstance(state, dict) else {"hooks": {} if state[0] is None else state[0], "id": state[1]}
