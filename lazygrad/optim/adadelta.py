"""Adadelta: steps scaled by the ratio of recent steps to recent gradients."""

from __future__ import annotations

from typing import Any

from lazygrad.graph import math as m
from lazygrad.graph.value import Value
from lazygrad.optim.fused import FusedOptimizer, State, update_rule
from lazygrad.optim.optimizer import Group, Params
from lazygrad.tensors.state import changing


@update_rule
def _adadelta(p: Value, g: Value, state: State, lr: Value, rho: Value, eps: Value) -> Value:
    state["square_avg"] = rho * state["square_avg"] + (1 - rho) * g * g
    delta = m.sqrt(state["acc_delta"] + eps) / m.sqrt(state["square_avg"] + eps) * g
    state["acc_delta"] = rho * state["acc_delta"] + (1 - rho) * delta * delta
    return p - lr * delta


class Adadelta(FusedOptimizer):
    _fused_update = _adadelta

    def __init__(
        self,
        params: Params,
        lr: Any = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if rho > 1:
            raise ValueError(f"Invalid rho value: {rho}")
        super().__init__(
            params,
            lr=lr,
            rho=rho,
            eps=eps,
            weight_decay=weight_decay,
            maximize=maximize,
            capturable=capturable,
            foreach=foreach,
            differentiable=differentiable,
        )

    def _state_slots(self, group: Group) -> tuple[str, ...]:
        return ("step", "square_avg", "acc_delta")

    def _rule_settings(self, group: Group) -> dict[str, Any]:
        return {"lr": changing(group["lr"]), "rho": group["rho"], "eps": group["eps"]}
