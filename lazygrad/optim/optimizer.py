"""The base class of optimizers: parameter groups, state dicts, hooks, and the flush that ends a step."""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias
from weakref import ref

from lazygrad.core import deferred_checks
from lazygrad.core.aliasing.refusals import refusable
from lazygrad.core.base import Storage, stored_part
from lazygrad.core.gradients.hooks import RemovableHandle
from lazygrad.core.tracer import Watched, is_tracing
from lazygrad.engine import recorder
from lazygrad.engine.record import checks
from lazygrad.engine.record.checks import Checks
from lazygrad.graph import dtypes
from lazygrad.optim import counts, hooks
from lazygrad.optim.hooks import Hook
from lazygrad.optim.hooks import register_optimizer_step_post_hook as register_optimizer_step_post_hook
from lazygrad.optim.hooks import register_optimizer_step_pre_hook as register_optimizer_step_pre_hook
from lazygrad.optim.traced import TracedGroup, untraced
from lazygrad.runtime.memory import OutOfMemoryError
from lazygrad.tensors.state import clear_gradients, replace_tensors
from lazygrad.tensors.tensor import Tensor
from lazygrad.trees import KeyPath

Group: TypeAlias = dict[str, Any]
Params: TypeAlias = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]

ParamsT = Params
SCALARS = ("step", "mu_product")  # the state that is one float, whatever its parameter is
required = object()  # as a default: every group must give this setting


def _flushing(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `step` with its hooks and a flush. The flush comes after it returns, when no local holds an old buffer."""

    @functools.wraps(step)
    def whole_step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if type(self).step is not whole_step:  # called through super()
            return step(self, *args, **kwargs)
        args = (self, *args)
        before, after = hooks.step_hooks(self)
        for hook in before:
            args, kwargs = hook(self, args, kwargs) or (args, kwargs)
        if self._skips_on_device():
            result = step(*args, **kwargs)
        else:
            with self._undone_if_out_of_memory():
                with self._stopped_by_failed_checks(has_closure=any(map(callable, [*args[1:], *kwargs.values()]))):
                    result = step(*args, **kwargs)
                self._flush_step()
        for hook in after:
            hook(self, args, kwargs)
        return result

    return whole_step


class Optimizer(Watched):
    """Subclasses define `step`. When it returns, the parameters and the state are computed as one plan.

    Its private names have several words, so that they do not meet those of subclasses.
    """

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes an iterable of tensors or of dicts, not one tensor")
        self.defaults = defaults
        hooks.add_tables(self)
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        self.param_groups: list[Group] = []
        given: list[Any] = list(params)
        if not given:
            raise ValueError("optimizer got an empty parameter list")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "step" in vars(cls):
            cls.step = _flushing(cls.step)  # type: ignore[method-assign]

    def __getstate__(self) -> dict[str, Any]:
        return {"defaults": self.defaults, "state": self.state, "param_groups": self.param_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        hooks.add_tables(self)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines += [f"Parameter Group {number}", *(f"    {k}: {group[k]}" for k in sorted(group) if k != "params")]
        return "\n".join([*lines, ")"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define step")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            clear_gradients(group["params"], set_to_none)

    def _skips_on_device(self) -> bool:
        """Whether `step` flushes, and skips its update on the device after a failed check or an overflow."""
        return False

    def _all_parameters(self) -> Iterator[Tensor]:
        return (p for group in self.param_groups for p in group["params"])

    def _stepped_storages(self) -> list[Storage]:
        """The storages of the parameters and of their state."""
        storages = [stored_part(p)._storage for group in self.param_groups for p in group["params"]]
        for state in self.state.values():
            for slot, x in state.items() if isinstance(state, dict) else ():
                if isinstance(x, Tensor):
                    x = counts.behind(x) if slot in SCALARS else x
                    storages.append((x if x._entries is None else x._entries)._storage)
        return storages

    def _checks_of_gradients(self) -> Checks:
        """The deferred checks that the gradients depend on. If one fails, the whole step is skipped."""
        if not checks.active:
            return None
        gradients = [p._grad for group in self.param_groups for p in group["params"] if p._grad is not None]
        return checks.inherited([stored_part(g)._storage.value for g in gradients])

    @contextlib.contextmanager
    def _stopped_by_failed_checks(self, has_closure: bool) -> Iterator[None]:
        """Raise before the step if a gradient's check has failed. Under `jit`, the device undoes the update instead."""
        for storage in self._stepped_storages():
            storage.is_state = True
        if not is_tracing():
            found = self._checks_of_gradients()
            if found and has_closure:  # a closure replaces the gradients whose errors the program has caught
                found = frozenset(x for x in found if not x.check.is_seen)
            deferred_checks.verify(found)
            yield
            return
        before = {storage: storage.value for storage in self._stepped_storages()}
        yield
        found = self._checks_of_gradients()
        for storage, old in before.items():
            if storage.value is not old:
                storage.value = refusable(storage.value, old, True, found)

    @contextlib.contextmanager
    def _undone_if_out_of_memory(self) -> Iterator[None]:
        """Restore the parameters and the state if the step runs out of memory.

        Strong references would keep the old values from being overwritten. A pending update keeps them alive anyway.
        """
        before = [(storage, ref(storage.value)) for storage in self._stepped_storages()]
        entries = {p: set(state) for p, state in self.state.items() if isinstance(state, dict)}
        try:
            yield
        except OutOfMemoryError:
            for storage, reference in before:
                if storage.value.buffer is None and (old := reference()) is not None:
                    storage.value = old
            for p, state in self.state.items():
                for name in state.keys() - entries.get(p, ()) if isinstance(state, dict) else ():
                    del state[name]
            raise

    def _flush_step(self) -> None:
        recorder.flush([storage.value for storage in self._stepped_storages() if storage.shared is None])

    def _guarded_tables(self) -> list[Any]:
        groups, states = vars(self).get("param_groups", []), vars(self).get("state", {})
        states = [states, *(state for state in states.values() if isinstance(state, dict))]
        around = [hooks.before_every_step, hooks.after_every_step, *(hooks.table(self, x) for x in hooks.STEP_TABLES)]
        return [groups, *(group["params"] for group in groups), *states, *around]

    def _shown_to(self, trace: Any, name: str, attribute: Any) -> Any:
        return [TracedGroup(trace, untraced(group)) for group in attribute] if name == "param_groups" else attribute

    def register_step_pre_hook(self, hook: Hook) -> RemovableHandle:
        """`hook(optimizer, args, kwargs)` may return other arguments."""
        return hooks.add(self, "_optimizer_step_pre_hooks", hook)

    def register_step_post_hook(self, hook: Hook) -> RemovableHandle:
        return hooks.add(self, "_optimizer_step_post_hooks", hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        return hooks.add(self, "_optimizer_state_dict_pre_hooks", hook, prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(optimizer, state_dict)` may return another state dict."""
        return hooks.add(self, "_optimizer_state_dict_post_hooks", hook, prepend)

    def register_load_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(optimizer, state_dict)` may return another state dict."""
        return hooks.add(self, "_optimizer_load_state_dict_pre_hooks", hook, prepend)

    def register_load_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        return hooks.add(self, "_optimizer_load_state_dict_post_hooks", hook, prepend)

    def _accelerator_graph_capture_health_check(self) -> None:
        """Subclasses call it to learn whether a CUDA graph that the program captures can hold the step. None is."""

    _cuda_graph_capture_health_check = _accelerator_graph_capture_health_check

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, not {type(param_group).__name__}")
        _list_parameters(param_group)
        for name, default in self.defaults.items():
            if param_group.setdefault(name, default) is required:
                raise ValueError(f"a parameter group does not give the required setting {name}")
        members = set(map(id, param_group["params"]))
        if len(members) < len(param_group["params"]):
            warnings.warn("optimizer contains a parameter group with duplicate parameters", stacklevel=3)
        if not members.isdisjoint(map(id, self._all_parameters())):
            raise ValueError("some parameters appear in more than one parameter group")
        vars(self)["param_groups"].append(param_group)  # a traced function is shown a copy of the list

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, with each parameter replaced by its position."""
        for hook in list(hooks.table(self, "_optimizer_state_dict_pre_hooks").values()):
            hook(self)
        numbers = {id(p): number for number, p in enumerate(self._all_parameters())}
        state_dict = {
            "state": {numbers[id(k)] if isinstance(k, Tensor) else k: state for k, state in self.state.items()},
            "param_groups": [
                group | {"params": [numbers[id(p)] for p in group["params"]]} for group in self.param_groups
            ],
        }
        return hooks.passed_through(self, "_optimizer_state_dict_post_hooks", state_dict)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state_dict = hooks.passed_through(self, "_optimizer_load_state_dict_pre_hooks", dict(state_dict))
        saved = copy.deepcopy(state_dict["param_groups"])
        have, want = ([len(group["params"]) for group in groups] for groups in (saved, self.param_groups))
        if have != want:
            raise ValueError(f"the state dict has parameter groups of sizes {have}, and the optimizer has {want}")
        owners = dict(
            zip((number for group in saved for number in group["params"]), self._all_parameters(), strict=True)
        )
        moves_step = {number: counts_with_parameters(group) for group in saved for number in group["params"]}
        state: defaultdict[Any, Any] = defaultdict(dict)
        for key, entry in state_dict["state"].items():
            state[owners.get(key, key)] = _fitted_to(owners[key], entry, moves_step[key]) if key in owners else entry
        groups = [_with_members_of(old, new) for old, new in zip(self.param_groups, saved, strict=True)]
        self.__setstate__({"state": state, "param_groups": groups})
        for hook in list(hooks.table(self, "_optimizer_load_state_dict_post_hooks").values()):
            hook(self)


def _list_parameters(group: Group) -> None:
    """Make `params` a list of leaf tensors, and move their names, if any, to `param_names`."""
    given = group["params"]
    if isinstance(given, set):
        raise TypeError("parameters must be given in a fixed order, which a set does not have")
    params: list[Any] = [given] if isinstance(given, Tensor) else list(given)
    if params and all(isinstance(p, tuple) for p in params):
        group["param_names"], params = map(list, zip(*params, strict=True))
    for p in params:
        if not isinstance(p, Tensor):
            raise TypeError(f"optimizer can only optimize Tensors, but one of the params is {type(p).__name__}")
        if not (p.is_leaf or p.retains_grad):
            raise ValueError("can't optimize a non-leaf Tensor")
    group["params"] = params


def counts_with_parameters(group: Group) -> bool:
    """Whether the group asks for its step counts to be on the device of its parameters."""
    return bool(group.get("capturable") or group.get("fused"))


def _with_members_of(group: Group, saved: Group) -> Group:
    """A saved group with this one's parameters. Settings that it lacks, such as `initial_lr`, are gone."""
    names = {"param_names": group["param_names"]} if "param_names" in group else {}
    return names | saved | {"params": group["params"]}


def _fitted_to(parameter: Tensor, entry: Any, moves_step: bool) -> Any:
    """Saved state, on the device of its parameter and in its dtype. A tensor that is so already is not copied."""

    def fitted(path: KeyPath, x: Tensor) -> Tensor:
        if path[-1:] == ("step",):
            return x.detach().to(parameter.device, dtypes.float32) if moves_step else x
        dtype = parameter.dtype if parameter.dtype.is_floating_point else x.dtype
        return x.detach().to(parameter.device, dtype)

    return replace_tensors(fitted, entry)
