"""Scripted and frozen modules: copies that share the original's tensors, and have their own flags and attributes."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from lazygrad import nn
from lazygrad.compat.scripting.containers import exported, mapped
from lazygrad.compat.scripting.functions import is_scripting, run_scripted
from lazygrad.core.overriding import protocol
from lazygrad.nn.modules.batchnorm import _BatchNorm
from lazygrad.nn.modules.tables import CALL_HOOKS, HOOK_OPTIONS


class Attribute(NamedTuple):
    """`torch.jit.Attribute`: a typed value, which is replaced by the value when its module is scripted."""

    value: Any
    type: Any


class ScriptModule(nn.Module):
    """The base class of scripted modules. Older models derive from it, and mark methods with `script_method`."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value.value if isinstance(value, Attribute) else value)


class RecursiveScriptModule(ScriptModule):
    """What `script` makes of a module. It is not of the original's class, but runs that class's methods."""

    _original_class: type
    _traces: dict[str, Callable[..., Any]]  # they take the place of the methods of their names

    @property
    def original_name(self) -> str:
        return self._original_class.__name__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Scripted code may test its submodules with `isinstance`."""
        return self._original_class if is_scripting() else type(self)

    def _as_original(self) -> Any:
        """An instance of the original's class with this very state."""
        twin: Any = object.__new__(self._original_class)
        object.__setattr__(twin, "__dict__", vars(self))
        return twin

    def _run(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if protocol.state.tracer is not None:
            return protocol.state.tracer.record(RecursiveScriptModule._run, (self, name, *args), kwargs)
        if name in self._traces:
            return self._traces[name](self, *args, **kwargs)
        return run_scripted(getattr(self._as_original(), name), *args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("forward", *args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        """Python gets a copy of a list or a dict, so only scripted code can change one in place."""
        found = super().__getattribute__(name)
        return found if name.startswith("_") or is_scripting() else exported(found, tuple)

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name.startswith("_") or is_scripting()):
            is_widened = type(value) is int and type(vars(self).get(name)) is float
            value = float(value) if is_widened else exported(value, tuple)
        super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_original_class" not in vars(self):
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        if any(name in table for table in (self._parameters, self._buffers, self._modules)):
            return super().__getattr__(name)
        found = getattr(self._as_original(), name)
        return functools.partial(self._run, name) if inspect.ismethod(found) else found

    def __bool__(self) -> bool:
        return bool(self._as_original())

    def __len__(self) -> int:
        return len(self._as_original())

    def __iter__(self) -> Iterator[Any]:
        return iter(self._as_original())

    def __getitem__(self, index: Any) -> Any:
        return self._as_original()[index]

    def __contains__(self, key: Any) -> bool:
        return key in self._as_original()

    def extra_repr(self) -> str:
        return f"original_name={self.original_name}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Also accept the original's state dict, which lacks the non-persistent buffers that this module saves."""
        for name in self._not_saved_by_original:
            state_dict.setdefault(prefix + name, self._buffers.get(name))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class TracedModule(RecursiveScriptModule):
    """What `trace` makes of a module."""


def copy_of(module: Any, kind: type[RecursiveScriptModule], child: Callable[[Any], Any]) -> Any:
    """A scripted module with the same tensors. `child` gives what takes the place of each submodule."""
    copy = kind()
    own = set(vars(copy))
    unsaved = [name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None]
    vars(copy).update(_original_class=type(module), _traces={}, _not_saved_by_original=unsaved)
    for name, x in vars(module).items():
        if name not in own or name in ("training", "_is_full_backward_hook"):
            plain = x.value if isinstance(x, Attribute) else x
            vars(copy)[name] = mapped(lambda leaf: leaf, plain) if type(plain) in (list, dict) else plain
    for name in (*CALL_HOOKS, *HOOK_OPTIONS):
        getattr(copy, name).update(getattr(module, name))
    copy._parameters, copy._buffers = dict(module._parameters), dict(module._buffers)
    copy._modules = {name: x if x is None else child(x) for name, x in module._modules.items()}
    return copy


def scripted(module: Any) -> Any:
    module = module.__prepare_scriptable__() if hasattr(module, "__prepare_scriptable__") else module
    return module if isinstance(module, ScriptModule) else copy_of(module, RecursiveScriptModule, scripted)


def without_hooks(module: Any) -> Any:
    """A copy of the module to hold a trace. It has no hooks, since the trace has recorded what they did."""
    if isinstance(module, ScriptModule):
        return module
    copy = copy_of(module, TracedModule, without_hooks)
    for name in CALL_HOOKS:
        getattr(copy, name).clear()
    return copy


class FrozenModule(ScriptModule):
    """What `freeze` returns: a module with no visible members, which stays in evaluation mode and needs no gradient."""

    def __init__(self, module: ScriptModule, preserved: Iterable[str]) -> None:
        super().__init__()
        self.training = False
        vars(self).update(_constant=_with_constants(module), _preserved={name.partition(".")[0] for name in preserved})

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._constant(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_preserved", ()):
            raise AttributeError(f"a frozen module has no attribute '{name}', unless `preserved_attrs` names it")
        return getattr(self._constant, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_preserved", ()):
            setattr(self._constant, name, value)
        else:
            super().__setattr__(name, value)


def _with_constants(module: Any) -> Any:
    """A copy with frozen parameters. As in PyTorch they share memory, except where a batch norm would be folded."""
    copy = copy_of(module, RecursiveScriptModule, _with_constants)
    for name, x in copy._parameters.items():
        copy.register_parameter(name, x if x is None else nn.Parameter(x, requires_grad=False))
    for pair in itertools.pairwise(copy.children()):
        first, second = (x._original_class for x in pair)
        if issubclass(first, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) and issubclass(second, _BatchNorm):
            for layer in pair:
                layer._apply(lambda x: x.clone())
    return copy


def freeze(mod: Any, preserved_attrs: Iterable[str] | None = None, optimize_numerics: bool = True) -> ScriptModule:
    if not isinstance(mod, ScriptModule):
        raise RuntimeError(f"freeze takes the result of script or trace, not a {type(mod).__name__}")
    if mod.training:
        raise RuntimeError("freeze takes a module in evaluation mode: call eval() on it first")
    return FrozenModule(mod, preserved_attrs or ())


def optimize_for_inference(mod: Any, other_methods: Iterable[str] | None = None) -> ScriptModule:
    if isinstance(mod, FrozenModule):
        return mod
    return freeze(mod.eval() if isinstance(mod, ScriptModule) else mod, other_methods)
