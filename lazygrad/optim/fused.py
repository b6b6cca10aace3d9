"""Optimizers whose update of a whole group is one recorded call."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator
from itertools import repeat
from operator import is_, or_
from typing import Any, NamedTuple

import numpy as np

from lazygrad.core import deferred_checks
from lazygrad.core.aliasing.updates import UpdateCall, can_update_in_place, record_all, update_in_place
from lazygrad.core.aliasing.writes import Update
from lazygrad.core.base import mode, wrap
from lazygrad.core.composite import ChangingFloat, StateUpdate
from lazygrad.core.device import device_name
from lazygrad.core.gradients.shards import Distributed
from lazygrad.core.layout.strides import laid_out, preserved_strides
from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.core.overriding.protocol import has_own_handler, known_classes, noted_instances
from lazygrad.core.tracer import current_tracer, is_tracing
from lazygrad.engine.record import checks
from lazygrad.engine.record.checks import Checks
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.recorder import META, flush, lasting_memory, zeros
from lazygrad.graph import complex as cx
from lazygrad.graph import dtypes
from lazygrad.graph.value import Value, where
from lazygrad.optim import counts
from lazygrad.optim.batches import without_shared_memory
from lazygrad.optim.distributed import on_local_tensors
from lazygrad.optim.optimizer import SCALARS, Group, Optimizer, Params, counts_with_parameters
from lazygrad.optim.traced import untraced
from lazygrad.tensors.state import allocate, by_device
from lazygrad.tensors.tensor import Tensor

# What a state dict means by lacking a setting: it was saved before PyTorch had that one.
_LATER_SETTINGS = {"foreach": None, "fused": None, "momentum": 0} | dict.fromkeys(
    ["amsgrad", "capturable", "centered", "decoupled_weight_decay", "differentiable", "maximize", "nesterov"], False
)


class State(dict[str, Value]):
    """One parameter's state inside an update rule, by slot. Half precision has been widened."""

    dtype: dtypes.DType  # of the parameter as it is stored


def _unless(stops: list[Value], new: Value, old: Value) -> Value:
    return where(functools.reduce(or_, stops), old, new) if stops else new.broadcast_to(old.shape)


def update_rule(rule: Callable[..., Value]) -> Update:
    """From `rule(parameter, gradient, state, **settings)` for one parameter, the update of many.

    The rule returns the new parameter and puts new values into `state`, whose "step" has been counted already.
    Its gradient has been negated for `maximize`, and includes the setting `weight_decay`. It sees each part of a
    complex parameter as a real one.
    """

    def formula(
        failed: Value | None,
        overflow: Value | None,
        *operands: Any,
        names: tuple[str, ...],
        slots: tuple[str, ...],
        maximize: bool,
        options: tuple[tuple[str, Any], ...],
    ) -> tuple[StateUpdate, ...]:
        settings = dict(zip(names, operands, strict=False))
        weight_decay = settings.pop("weight_decay")
        stops = [x.ne(0) for x in (failed, overflow) if x is not None]

        def updated(gradient: Value, *old: Value) -> list[Value]:
            p, *kept = (x.wide() for x in old)
            g = -gradient.wide() if maximize else gradient.wide()
            state = State({slot: x + 1 if slot == "step" else x for slot, x in zip(slots, kept, strict=True)})
            state.dtype = gradient.dtype
            p = rule(p, g if weight_decay is None else g + weight_decay * p, state, **settings, **dict(options))
            return [p, *state.values()]

        def updated_by_parts(*given: Value) -> list[Value]:
            re, im = (updated(*(part(x) if x.dtype.is_complex else x for x in given)) for part in (cx.real, cx.imag))
            return [cx.from_parts(a, b) if x.dtype.is_complex else a for a, b, x in zip(re, im, given[1:], strict=True)]

        results: list[StateUpdate] = []
        for start in range(len(names), len(operands), 2 + len(slots)):
            gradient, *old = operands[start : start + 2 + len(slots)]
            pairs = zip((updated_by_parts if gradient.dtype.is_complex else updated)(gradient, *old), old, strict=True)
            results += [StateUpdate(_unless(stops, new.to(x.dtype), x), x) for new, x in pairs]
        return tuple(results)

    return Update(formula, rule.__name__.strip("_"))


class _Form(NamedTuple):
    """What decides a group's traced update, apart from the values of its settings."""

    names: tuple[str, ...]  # of the operands
    slots: tuple[str, ...]
    maximize: bool
    options: tuple[tuple[str, Any], ...]  # the rule's static arguments
    types: tuple[type, ...]  # of the operands


_forms: dict[_Form, _Form] = {}  # interned, so that a guard compares them by identity


class _Arguments(NamedTuple):
    """The arguments of the update that follow from a group's settings."""

    form: _Form
    operands: list[Any]
    settings: list[Any]  # the group's values when these were computed


class FusedOptimizer(Optimizer):
    """An optimizer that updates a group in one call. The device skips it after a failed check or an overflow."""

    _fused_update: Update
    _signed_settings: tuple[str, ...] = ()  # those that may be negative
    _takes_sparse = False  # whether `_step_by_calls` takes sparse gradients
    _scaler_overflow: Tensor | None = None  # for the length of a step that GradScaler takes
    _entries_before: dict[int, Any] | None = None  # if that step has made state: copies of the old entries, by id

    def __init__(self, params: Params, **defaults: Any) -> None:
        if defaults.get("differentiable"):
            raise NotImplementedError(f"{type(self).__name__}: differentiable=True is not supported")
        for name, value in defaults.items():
            if isinstance(value, int | float) and not value >= 0 and name not in self._signed_settings:
                raise ValueError(f"Invalid {name} value: {value}")
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group.update(
                {name: x for name, x in _LATER_SETTINGS.items() if name in self.defaults and name not in group}
            )
            for p in group["params"]:
                self._make_counts_tensors(p, group)

    def _make_counts_tensors(self, p: Tensor, group: Group) -> None:
        """Replace the plain numbers that an old checkpoint has in a parameter's state."""
        state = self.state.get(p)
        for slot in self._state_slots(group) if isinstance(state, dict) else ():
            if isinstance(number := self.state[p].get(slot), int | float):
                device = "cpu" if self._counts_on_cpu(group) else p._spec.device
                self.state[p][slot] = allocate((), number, self._scalar_dtype(), device)

    def _skips_on_device(self) -> bool:
        return type(self).step is FusedOptimizer.step and not self._unfused_ids()

    def _step_unless(self, overflow: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A step that the device skips if the flag is set. Only one that makes state waits, to learn if it stays."""
        self._scaler_overflow = overflow
        try:
            result = self.step(*args, **kwargs)
        finally:
            self._scaler_overflow, before = None, vars(self).pop("_entries_before", None)
        if before is not None and overflow.item():
            for p, entry in list(self.state.items()):
                if not (old := before.get(id(entry))):
                    del self.state[p]
                elif isinstance(entry, dict):
                    kept = {slot: entry[slot] if isinstance(x, Tensor) else x for slot, x in old.items()}
                    entry.clear()
                    entry.update(kept)
        return result

    def _note_new_state(self) -> None:
        """PyTorch makes no state in a step that is skipped, unless the optimizer is `fused`."""
        if self._scaler_overflow is not None and self._entries_before is None and not self.defaults.get("fused"):
            current_tracer().give_up("it makes an optimizer's state in a step that may be skipped")
            self._entries_before = {id(entry): copy.copy(entry) for entry in self.state.values()}

    def _unfused_ids(self) -> set[int]:
        """The ids of the parameters that `_step_by_calls` updates, for a `__torch_function__` or a sparse gradient."""
        if not (known_classes or noted_instances):
            return set()
        others = (p for p in self._all_parameters() if not isinstance(p, Distributed))
        return {id(p) for p in others if has_own_handler(type(p)) or has_sparse_gradient(p)}

    def _step_by_calls(self, p: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        """Update one parameter with the public calls that PyTorch makes."""
        raise NotImplementedError(
            f"{type(self).__name__} would update a {type(p).__name__} without calling its __torch_function__. "
            "SGD, Adam and AdamW call it. Use one of those, or give the optimizer plain parameters."
        )

    def _state_slots(self, group: Group) -> tuple[str, ...]:
        """The names of the state of each parameter."""
        raise NotImplementedError

    def _further_slots(self, p: Tensor) -> tuple[str, ...]:
        """The slots that depend on the parameter. Those in one of `_update_batches` must have the same."""
        return ()

    def _update_batches(self, params: list[Tensor]) -> list[list[Tensor]]:
        return without_shared_memory(params)

    def _spec_of_slot(self, slot: str, p: Tensor) -> Spec:
        return Spec.of((), self._scalar_dtype(), p._spec.device) if slot in SCALARS else p._spec

    def _scalar_dtype(self) -> dtypes.DType:
        is_double = dtypes.Defaults.floating is dtypes.float64 and not self.defaults.get("fused")
        return dtypes.float64 if is_double else dtypes.float32

    def _counts_on_cpu(self, group: Group) -> bool:
        """Whether PyTorch makes the `SCALARS` on the CPU, wherever the parameters are."""
        return not counts_with_parameters(group) and device_name() == "cpu"

    def _rule_options(self, group: Group) -> dict[str, Any]:
        """The static arguments of the rule."""
        return {}

    def _rule_settings(self, group: Group) -> dict[str, Any]:
        """The operands of the rule. None batches a term off."""
        raise NotImplementedError

    def _initial_of_slot(self, slot: str, state: dict[str, Any], group: Group) -> float:
        return 0.0

    @on_local_tensors
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        refuse_overrides(self, "_init_group")
        enabled, mode.grad = mode.grad, True
        try:
            loss = None if closure is None else closure()
            mode.grad = False
            unfused, found = self._unfused_ids(), self._checks_of_gradients()
            if unfused:
                self._step_unfused(unfused, found)
            is_whole = type(self).step is FusedOptimizer.step  # so no subclass has more to do
            updates = functools.partial(self._update_calls, unfused, found)
            has_run = is_whole and not unfused and can_update_in_place() and update_in_place(updates)
            if not has_run:
                record_all(updates())
            while self._borrowed_counts:
                Tensor.copy_(*self._borrowed_counts.popitem()[1])
        finally:
            mode.grad = enabled
        if is_whole and not has_run:
            self._flush_step()
        return loss

    def _update_calls(self, unfused: set[int], found: Checks) -> Iterator[UpdateCall]:
        for group in self.param_groups:
            stepped = [p for p in group["params"] if p._grad is not None]
            if unfused:
                stepped = [p for p in stepped if id(p) not in unfused]
            for device, params in by_device(stepped).items():
                for batch in self._update_batches(params):
                    yield self._update_call(group, device, batch, found)

    def _step_unfused(self, unfused: set[int], found: Checks) -> None:
        if not is_tracing():
            deferred_checks.verify(found)  # a closure may have made these gradients
        for group in self.param_groups:
            for p in self._in_step_order([p for p in group["params"] if id(p) in unfused and p._grad is not None]):
                if has_sparse_gradient(p) and (not self._takes_sparse or group["weight_decay"]):
                    raise RuntimeError("sparse gradients need SparseAdam, or SGD or Adagrad without weight_decay")
                self._step_by_calls(p, -p._grad if group["maximize"] else p._grad, self.state[p], group)

    def _in_step_order(self, params: list[Tensor]) -> Iterator[Any]:
        """Each parameter, just before `_step_by_calls` updates it."""
        return iter(params)

    def _update_operands(self, params: list[Tensor], slots: tuple[str, ...]) -> list[Any]:
        """The gradient, the parameter and the state, of each parameter in turn."""
        operands: list[Any] = []
        for p in params:
            operands += (p._grad, p, *map(self.state[p].get, slots)) if slots else (p._grad, p)
        return operands

    @on_local_tensors
    def _make_state(self, for_all: bool = False) -> None:
        """Create the missing state of parameters with gradients. A program may have put None or a number for some."""
        for group in map(untraced, self.param_groups):
            slots = self._state_slots(group)
            for p in (p for p in group["params"] if slots and (for_all or p._grad is not None)):
                state = self.state[p]
                missing = [slot for slot in slots + self._further_slots(p) if not isinstance(state.get(slot), Tensor)]
                for slot, fill in [
                    (slot, state.get(slot) or self._initial_of_slot(slot, state, group)) for slot in missing
                ]:
                    spec = self._spec_of_slot(slot, p)
                    fill = fill * (1 + 1j) if spec.dtype.is_complex else fill
                    state[slot] = allocate(spec.shape, fill, spec.dtype, spec.device) if fill else wrap(zeros(spec))
                    laid_out(state[slot], preserved_strides(p) if spec is p._spec else None)._storage.is_state = True
                    if slot in SCALARS and spec.device not in ("cpu", META) and self._counts_on_cpu(group):
                        state[slot] = counts.on_cpu(state[slot])

    def _materialize_state(self) -> None:
        """Compute the initial parameters and state, so that the first step has the same plan as the later ones.

        Each is flushed alone, since equal values that are computed together would share a buffer.
        """
        for storage in self._stepped_storages():
            flush([storage.value], extra_outputs=False)

    def _update_arguments(self, group: Group) -> _Arguments:
        """The group's arguments. They are cached until one of its settings is replaced."""
        arguments = self._cached_arguments.get(id(group))
        if arguments and len(group) == len(arguments.settings) and all(map(is_, group.values(), arguments.settings)):
            return arguments
        settings = self._rule_settings(group)
        settings.setdefault("weight_decay", group.get("weight_decay") or None)
        operands = [x if x is None or isinstance(x, Tensor | ChangingFloat) else float(x) for x in settings.values()]
        maximize, options = group.get("maximize", False), tuple(self._rule_options(group).items())
        form = _Form(tuple(settings), self._state_slots(group), maximize, options, tuple(map(type, operands)))
        arguments = _Arguments(_forms.setdefault(form, form), operands, list(group.values()))
        if len(self._cached_arguments) > len(self.param_groups):  # a checkpoint has replaced the groups
            self._cached_arguments.clear()
        if _is_plain(group):
            self._cached_arguments[id(group)] = arguments
        return arguments

    @functools.cached_property
    def _cached_arguments(self) -> dict[int, _Arguments]:
        return {}

    @functools.cached_property
    def _borrowed_counts(self) -> dict[int, tuple[Tensor, Tensor]]:
        return {}

    def _traced_arguments(self, group: Group) -> _Arguments:
        """The group's arguments. Under `jit`, each replay takes the operands from its settings at that time."""
        tracer, original = current_tracer(), untraced(group)
        if not tracer.is_listening or not _is_plain(original):
            return self._update_arguments(group)
        with tracer.suspended():
            arguments = self._update_arguments(original)
        tracer.guard(lambda: self._update_arguments(original).form, arguments.form)
        return arguments._replace(operands=list(tracer.draw(lambda: self._update_arguments(original).operands)))

    def _update_call(self, group: Group, device: str, params: list[Tensor], found: Checks) -> UpdateCall:
        arguments = self._traced_arguments(group)
        settings, form = arguments.operands, arguments.form
        slots = form.slots + self._further_slots(params[0])
        operands = self._update_operands(params, slots)
        if not all(map(isinstance, operands, repeat(Tensor))):
            self._note_new_state()
            with lasting_memory():
                self._make_state()
                self._materialize_state()
            operands = self._update_operands(params, slots)
        for place, slot in enumerate(slots, 2):
            if slot in SCALARS:
                own = slice(place, None, 2 + len(slots))
                operands[own] = counts.counters(operands[own], device, self._borrowed_counts)
        overflow = None if self._scaler_overflow is None else self._scaler_overflow.to(device)
        if checks.active:
            deferred_checks.verify(checks.inherited([x._value() for x in settings if isinstance(x, Tensor)]))
        failed = deferred_checks.flag_of(found) if found else None
        failed = None if failed is None else failed.to(device)
        static = {"names": form.names, "slots": slots, "maximize": form.maximize, "options": form.options}
        targets = operands.copy()
        del targets[:: 2 + len(slots)]
        leading = [failed, overflow, *settings]
        return UpdateCall(self._fused_update, leading, operands, static, targets, is_guarded=failed is not None)


def has_sparse_gradient(p: Tensor) -> bool:
    return p._grad is not None and p._grad._entries is not None


def _is_plain(group: Group) -> bool:
    """Whether none of the group's settings is a tensor, an array or a list, which could change in place."""
    settings = [x for name, x in group.items() if name not in ("params", "param_names")]
    parts = [part for x in settings for part in (x if type(x) is tuple else [x])]
    return not any(isinstance(part, Tensor | np.ndarray | list) for part in parts)
