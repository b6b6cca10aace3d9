"""Optimizers whose update of a whole group is one recorded call."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain, repeat
from typing import Any

from lazygrad.graph import dtypes
from lazygrad.graph.value import Value, where
from lazygrad.optim.optimizer import Group, Optimizer, Params
from lazygrad.tensors import faults
from lazygrad.tensors.base import mode
from lazygrad.tensors.composite import Composite
from lazygrad.tensors.tensor import Tensor
from lazygrad.tensors.views import Update, store
from lazygrad.utils.state import allocate, by_device

State = dict[str, Value]


def update_rule(rule: Callable[..., Value]) -> Composite:
    """From `rule(parameter, gradient, state, **settings)` for one parameter, the update of many.

    The rule returns the new parameter and puts new values into `state`, whose "step" has been counted already.
    Its gradient has been negated for `maximize`, and includes the setting `weight_decay`.
    """

    def formula(
        status: Value,
        overflow: Value | None,
        *operands: Any,
        names: tuple[str, ...],
        slots: tuple[str, ...],
        maximize: bool,
    ) -> tuple[Value, ...]:
        settings = dict(zip(names, operands, strict=False))
        weight_decay = settings.pop("weight_decay")
        ok = status.eq(0) if overflow is None else status.eq(0) & ~overflow
        results: list[Value] = []
        for start in range(len(names), len(operands), 2 + len(slots)):
            gradient, *old = operands[start : start + 2 + len(slots)]
            p, *kept = (x.wide() for x in old)
            g = -gradient.wide() if maximize else gradient.wide()
            state = {slot: x + 1 if slot == "step" else x for slot, x in zip(slots, kept, strict=True)}
            p = rule(p, g if weight_decay is None else g + weight_decay * p, state, **settings)
            results += [where(ok, new.to(x.dtype), x) for new, x in zip([p, *state.values()], old, strict=True)]
        return tuple(results)

    return Update(formula, rule.__name__.strip("_"))


class FusedOptimizer(Optimizer):
    """Writes nothing in a step whose program had an index out of range, or whose scaled gradients overflowed."""

    _update: Composite
    _overflow: Tensor | None = None  # GradScaler sets it for the length of a step

    def __init__(self, params: Params, **defaults: Any) -> None:
        if defaults["differentiable"]:
            raise NotImplementedError(f"{type(self).__name__}: differentiable=True is not supported")
        for name, value in defaults.items():
            if isinstance(value, int | float) and not value >= 0:
                raise ValueError(f"Invalid {name} value: {value}")
        super().__init__(params, defaults)

    def _skips_on_device(self) -> bool:
        return type(self).step is FusedOptimizer.step

    def _slots(self, group: Group) -> tuple[str, ...]:
        """The names of the state of each parameter."""
        raise NotImplementedError

    def _settings(self, group: Group) -> dict[str, Any]:
        """The operands of the rule. None turns a term off."""
        raise NotImplementedError

    def _initial(self, slot: str, state: dict[str, Any], group: Group) -> float:
        return 0.0

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        enabled, mode.grad = mode.grad, True
        try:
            loss = None if closure is None else closure()
            mode.grad = False
            batches = [
                (group, device, params, self._slots(group))
                for group in self.param_groups
                for device, params in by_device([p for p in group["params"] if p._grad is not None]).items()
            ]
            operands = [self._operands(params, slots) for _, _, params, slots in batches]
            if not all(map(isinstance, chain.from_iterable(operands), repeat(Tensor))):
                for group, _, params, _ in batches:
                    self._make_state(group, params)
                self._flush(riders=False)  # so that this step has the same plan as the later ones
                operands = [self._operands(params, slots) for _, _, params, slots in batches]
            for (group, device, _, slots), tensors in zip(batches, operands, strict=True):
                self._record_update(group, device, slots, tensors)
        finally:
            mode.grad = enabled
        return loss

    def _operands(self, params: list[Tensor], slots: tuple[str, ...]) -> list[Any]:
        """The gradient, the parameter and the state, of each parameter in turn."""
        operands: list[Any] = []
        for p in params:
            operands += (p._grad, p)
            if slots:
                operands += map(self.state[p].get, slots)
        return operands

    def _make_state(self, group: Group, params: list[Tensor]) -> None:
        """Add what is missing. Old checkpoints have None for some state, and numbers for step counts."""
        slots = self._slots(group)
        for p in params if slots else ():
            state = self.state[p]
            missing = [slot for slot in slots if not isinstance(state.get(slot), Tensor)]
            for slot, fill in [(slot, state.get(slot) or self._initial(slot, state, group)) for slot in missing]:
                shape, dtype = ((), dtypes.float32) if slot == "step" else (p.shape, p.dtype)
                state[slot] = allocate(shape, fill, dtype, p._spec.device)

    def _record_update(self, group: Group, device: str, slots: tuple[str, ...], operands: list[Any]) -> None:
        settings = self._settings(group)
        settings.setdefault("weight_decay", group["weight_decay"] or None)
        overflow = None if self._overflow is None else self._overflow.to(device)
        results = self._update(
            faults.status(device),
            overflow,
            *settings.values(),
            *operands,
            names=tuple(settings),
            slots=slots,
            maximize=group["maximize"],
        )
        del operands[:: 2 + len(slots)]
        store(operands, results)
