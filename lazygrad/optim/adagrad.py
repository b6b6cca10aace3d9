"""Adagrad: steps divided by the root of the sum of all squared gradients so far."""

from __future__ import annotations

from typing import Any

from lazygrad.graph import math as m
from lazygrad.graph.value import Value
from lazygrad.optim.fused import FusedOptimizer, State, update_rule
from lazygrad.optim.optimizer import Group, Params
from lazygrad.tensors.state import changing
from lazygrad.tensors.tensor import Tensor


@update_rule
def _adagrad(p: Value, g: Value, state: State, lr: Value, lr_decay: Value, eps: Value) -> Value:
    state["sum"] = total = state["sum"] + g * g
    return p - lr / (1 + (state["step"].to(p.dtype) - 1) * lr_decay) * g / (m.sqrt(total) + eps)


class Adagrad(FusedOptimizer):
    _fused_update = _adagrad
    _takes_sparse = True

    def __init__(
        self,
        params: Params,
        lr: Any = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            eps=eps,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )
        self._make_state(for_all=True)  # as in PyTorch, the state exists before the first step
        self._materialize_state()

    def _step_by_calls(self, p: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        if not gradient.is_sparse:
            return super()._step_by_calls(p, gradient, state, group)
        self._make_state()
        gradient = gradient.coalesce()
        places, g = tuple(gradient._indices()), gradient._values()
        state["sum"][places] = total = state["sum"][places] + g * g
        rate = changing(group["lr"]) / (1 + state["step"].to(p.dtype) * group["lr_decay"])
        p[places] -= rate * g / (total.sqrt() + group["eps"])
        state["step"] += 1

    def _state_slots(self, group: Group) -> tuple[str, ...]:
        return ("step", "sum")

    def _initial_of_slot(self, slot: str, state: dict[str, Any], group: Group) -> float:
        """The sum starts from the optimizer's default. As in PyTorch, a group's own value is ignored."""
        return self.defaults["initial_accumulator_value"] if slot == "sum" else 0.0

    def _rule_settings(self, group: Group) -> dict[str, Any]:
        return {"lr": changing(group["lr"]), "lr_decay": group["lr_decay"], "eps": group["eps"]}
