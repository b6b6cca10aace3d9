"""Translates the private attributes of layers, optimizers and the like between PyTorch's form and lazygrad's.

A file always has PyTorch's form. `exported` rewrites a copy of an object's state, and `adopt` a loaded object.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from lazygrad import distributions, nn, optim
from lazygrad.amp import GradScaler
from lazygrad.compiling import OptimizedModule
from lazygrad.core.device import device
from lazygrad.core.gradients.hooks import RemovableHandle
from lazygrad.nn import functional as F
from lazygrad.nn.modules.conv import _ConvNd
from lazygrad.nn.modules.members import converters
from lazygrad.nn.modules.tables import CALL_HOOKS, REGISTRIES
from lazygrad.nn.utils.normalized_weights import _Recomputed, _SpectralNorm, _WeightNorm
from lazygrad.ops.random.generator import Generator
from lazygrad.serialization.modules import State, Tables, adopt_module, export_module, exported_table


def compiled(module: nn.Module, settings: Any) -> nn.Module:
    return OptimizedModule(module)


def _export_recurrent(layer: nn.RNNBase, state: State, _: Tables) -> None:
    kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * layer.bias, *["weight_hr"] * (layer.proj_size > 0)]
    groups = [[kind + end for kind in kinds] for number in range(layer.num_layers) for end in layer._suffixes(number)]
    flat = [name for group in groups for name in group]
    state.update(_all_weights=groups, _flat_weights_names=flat, _flat_weights=[getattr(layer, x, None) for x in flat])


def _export_parallel(wrapper: nn.DataParallel, state: State, _: Tables) -> None:
    if wrapper.device_ids:
        first = device(state["device_ids"][0])
        state.update(src_device_obj=first, output_device=first.index)


def _adopt_parameters(container: Any, own: State) -> None:
    """List the items of a container from a file of format 1, or from an older PyTorch, where all were parameters."""
    names = own["_parameters"]
    if isinstance(container, nn.ParameterList):
        own.setdefault("_size", sum(map(str.isdigit, names)))
    else:
        own.setdefault("_keys", dict.fromkeys(names))


def _adopt_optimizer(optimizer: optim.Optimizer, own: State) -> None:
    """Add the settings that older releases of PyTorch lacked."""
    if type(optimizer).__module__.startswith("lazygrad.") and not isinstance(optimizer, optim.LBFGS):
        for group in [own["defaults"], *own["param_groups"]]:
            group.setdefault("maximize", False)
            if isinstance(optimizer, optim.Adam | optim.NAdam | optim.RAdam):
                group.setdefault("decoupled_weight_decay", isinstance(optimizer, optim.AdamW))


def _adopt_cycle(schedule: optim.lr_scheduler.CyclicLR, own: State) -> None:
    """Restore the scale function from a file of format 1, which names a custom one differently, and lacks others."""
    if "_scale_fn" in own:
        own["_scale_fn_custom"] = own.pop("_scale_fn")
        schedule._init_scale_fn()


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


def _adopt_distribution(distribution: distributions.Distribution, own: State) -> None:
    """Set the attributes that are properties in PyTorch, and so are not in the file."""
    if "batch_shape" in own or "_batch_shape" not in own:
        return
    distribution._set_shapes(batch_shape=own["_batch_shape"], event_shape=own["_event_shape"])
    if isinstance(distribution, distributions.Independent | distributions.TransformedDistribution):
        own["has_rsample"] = own["base_dist"].has_rsample
    if isinstance(distribution, distributions.LogNormal):
        own.update(loc=own["base_dist"].loc, scale=own["base_dist"].scale)


def _adopt_transform(transform: distributions.Transform, own: State) -> None:
    own.setdefault("_cached_x_y", (None, None))
    if isinstance(transform, distributions.AffineTransform) and "domain" not in own:
        fresh = distributions.AffineTransform(own["loc"], own["scale"], own["_event_dim"])
        own.update(domain=fresh.domain, codomain=fresh.codomain)
    if isinstance(transform, distributions.ComposeTransform):
        own["bijective"] = all(part.bijective for part in own["parts"])


def _adding(**makers: Callable[[Any], Any]) -> Callable[[Any, State, Tables], None]:
    return lambda x, state, _: state.update({name: make(x) for name, make in makers.items()})


def _defaults(**values: Any) -> Callable[..., None]:
    def add(x: Any, state: State, *_: Any) -> None:
        taken = {*state, *(name for registry in REGISTRIES for name in state.get(registry, ()))}
        state.update({name: value for name, value in values.items() if name not in taken})

    return add


def _dropping(*names: str) -> Callable[..., Any]:
    return lambda x, state, *_: [state.pop(name, None) for name in names]


def _renaming(old: str, new: str) -> Callable[..., Any]:
    return lambda x, state, *_: state.update({new: state.pop(old)} if old in state else {})


_ZERO_PADS = (nn.ZeroPad1d, nn.ZeroPad2d, nn.ZeroPad3d)

_EXPORTS: list[tuple[Any, Callable[[Any, State, Tables], Any]]] = [
    (nn.Module, export_module),
    (nn.RNNBase, _export_recurrent),
    (nn.PairwiseDistance, _renaming("p", "norm")),
    (nn.TransformerEncoderLayer, _defaults(activation_relu_or_gelu=0)),
    (nn.TransformerEncoder, _defaults(enable_nested_tensor=False, use_nested_tensor=False, mask_check=True)),
    (nn.DataParallel, _export_parallel),
    (nn.Upsample, _adding(name=lambda layer: type(layer).__name__)),
    (_ZERO_PADS, _defaults(value=0.0)),
    (_Recomputed, _dropping("suffixes")),
    (_SpectralNorm, _renaming("iterations", "n_power_iterations")),
    (GradScaler, _export_scaler),
    (distributions.Distribution, _dropping("_argument_checks")),
    (distributions.MultivariateNormal, _renaming("_factor", "_unbroadcasted_scale_tril")),
    (distributions.Transform, _defaults(_inv=None)),
    (distributions.AffineTransform, _adding(_event_dim=lambda transform: transform.event_dim)),
]

# The defaults are for settings that PyTorch has added over the years.
_ADOPTIONS: list[tuple[Any, Callable[[Any, State], Any]]] = [
    (nn.Module, adopt_module),
    (nn.RNNBase, _dropping("_all_weights", "_flat_weights", "_flat_weights_names")),
    (nn.RNNBase, _defaults(proj_size=0)),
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
    (distributions.Distribution, _adopt_distribution),
    (distributions.MultivariateNormal, _renaming("_unbroadcasted_scale_tril", "_factor")),
    (distributions.Transform, _adopt_transform),
]

EXPORTED = (RemovableHandle, *(kind for kind, _ in _EXPORTS))


def exported(x: Any, state: Any, tables: Tables) -> Any:
    """The state of one of the `EXPORTED` classes as PyTorch has it. One of the program's own making stays as it is."""
    if isinstance(x, RemovableHandle):
        return exported_table(x.hooks, tables), x.id
    if type(state) is tuple and len(state) == 2:  # of a class with slots
        return exported(x, state[0], tables), state[1]
    if not isinstance(state, dict) or (isinstance(x, nn.Module) and not state.keys() >= {*REGISTRIES, *CALL_HOOKS}):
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


converters.append(adopt)


def restore_generator(generator: Generator, state: Any) -> None:
    """Set a generator from PyTorch's seed, offset and state, or from the attributes in a file of format 1."""
    if isinstance(state, dict):
        vars(generator).update(vars(Generator(state["device"])) | state)
    else:
        generator.set_state(state[2].cpu())


def handle_state(state: Any) -> State:
    """The attributes of a loaded `RemovableHandle`, whose table of hooks may be gone."""
    return state if isinstance(state, dict) else {"hooks": {} if state[0] is None else state[0], "id": state[1]}
