"""Saves a module's parameters and buffers into a flat dictionary, and loads them from one."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lazygrad.nn.modules.members import Members
from lazygrad.nn.parameter import Parameter
from lazygrad.tensors.hooks import RemovableHandle, add_hook
from lazygrad.tensors.tensor import Tensor
from lazygrad.utils.state import overwrite

_EXTRA = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not any(self):
            return "<All keys matched successfully>"
        return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"


class Stateful(Members):
    """The part of `Module` that deals in state dicts. A subclass may define `get_extra_state` and `set_extra_state`."""

    def __init__(self) -> None:
        super().__init__()
        self._state_hooks: dict[str, dict[Any, Callable[..., Any]]] = {}

    def _add_state_hook(self, moment: str, hook: Callable[..., Any]) -> RemovableHandle:
        return add_hook(self._state_hooks.setdefault(moment, {}), hook)

    def _run_state_hooks(self, moment: str, *arguments: Any) -> None:
        for hook in list(self._state_hooks.get(moment, {}).values()):
            hook(self, *arguments)

    def register_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return self._add_state_hook("before save", hook)

    def register_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return self._add_state_hook("after save", hook)

    def register_load_state_dict_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return self._add_state_hook("before load", hook)

    def register_load_state_dict_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        return self._add_state_hook("after load", hook)

    # The older spellings, which packages still call.
    _register_state_dict_hook = register_state_dict_post_hook

    def _register_load_state_dict_pre_hook(
        self, hook: Callable[..., Any], with_module: bool = False
    ) -> RemovableHandle:
        return self.register_load_state_dict_pre_hook(hook if with_module else functools.partial(_without_module, hook))

    def get_extra_state(self) -> Any:
        raise RuntimeError(f"{type(self).__name__} does not define get_extra_state")

    def set_extra_state(self, state: Any) -> None:
        raise RuntimeError(f"{type(self).__name__} does not define set_extra_state")

    def _persistent(self) -> dict[str, Tensor]:
        members = self._parameters | self._buffers
        return {k: x for k, x in members.items() if x is not None and k not in self._non_persistent_buffers_set}

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:
        """The tensors share their storage with the module's."""
        destination = OrderedDict() if destination is None else destination
        self._run_state_hooks("before save", prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in list(self._state_hooks.get("after save", {}).values()):
            destination = destination if (other := hook(self, destination, prefix, {})) is None else other
        return destination

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, x in self._persistent().items():
            destination[prefix + name] = x if keep_vars else x.detach()
        if type(self).get_extra_state is not Stateful.get_extra_state:
            destination[prefix + _EXTRA] = self.get_extra_state()

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy the values in, or with `assign` adopt the tensors themselves."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"a state dict must be a mapping, not {type(state_dict).__name__}")
        keys = IncompatibleKeys([], [])
        errors: list[str] = []
        self._load_tree(dict(state_dict), "", assign, keys, errors)
        for kind, names in zip(("Missing", "Unexpected"), keys, strict=True):
            if strict and names:
                errors.append(f"{kind} key(s) in state_dict: {', '.join(map(repr, names))}.")
        if errors:
            raise RuntimeError("\n\t".join([f"Error(s) in loading state_dict for {type(self).__name__}:", *errors]))
        return keys

    def _load_tree(
        self, state: dict[str, Any], prefix: str, assign: bool, keys: IncompatibleKeys, errors: list[str]
    ) -> None:
        self._load_from_state_dict(state, prefix, {"assign_to_params_buffers": assign}, True, *keys, errors)
        for name, child in self._modules.items():
            if child is not None:
                inner = f"{prefix}{name}."
                child._load_tree({k: x for k, x in state.items() if k.startswith(inner)}, inner, assign, keys, errors)
        self._run_state_hooks("after load", keys)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Load this module's own members. Models override it, with PyTorch's arguments, to read old checkpoints."""
        reports = (missing_keys, unexpected_keys, error_msgs)
        self._run_state_hooks("before load", state_dict, prefix, local_metadata, strict, *reports)
        names = [*self._persistent(), *[_EXTRA] * (type(self).set_extra_state is not Stateful.set_extra_state)]
        for name in names:
            if prefix + name not in state_dict:
                missing_keys.append(prefix + name)
            elif name == _EXTRA:
                self.set_extra_state(state_dict[prefix + name])
            elif problem := _misfit(state_dict[prefix + name], getattr(self, name)):
                error_msgs.append(problem.format(prefix + name))
            else:
                self._load_member(name, state_dict[prefix + name], local_metadata.get("assign_to_params_buffers"))
        for key in state_dict:
            head, dot, _ = key[len(prefix) :].partition(".")
            if key.startswith(prefix) and (self._modules.get(head) is None if dot else head not in names):
                unexpected_keys.append(key)

    def _load_member(self, name: str, source: Tensor, adopt: bool | None) -> None:
        target = getattr(self, name)
        if not adopt:
            overwrite([target], [source.detach().to(target.device).reshape(target.shape)])
        elif not isinstance(target, Parameter):
            setattr(self, name, source)
        else:
            adopted = source if isinstance(source, Parameter) else Parameter(source, False)
            setattr(self, name, adopted.requires_grad_(target.requires_grad))


def _without_module(hook: Callable[..., Any], _: Stateful, *arguments: Any) -> None:
    hook(*arguments)


def _misfit(source: Any, target: Tensor) -> str | None:
    if not isinstance(source, Tensor):
        return f"expected a tensor for {{}}, but the checkpoint has a {type(source).__name__}."
    if source.shape != target.shape and (source.shape, target.shape) != ((1,), ()):
        return f"size mismatch for {{}}: {tuple(source.shape)} in the checkpoint, {tuple(target.shape)} in the model."
    return None
