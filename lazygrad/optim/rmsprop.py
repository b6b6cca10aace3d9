"""RMSprop: steps divided by a running root mean square of the gradient."""

from __future__ import annotations

from typing import Any

from lazygrad.graph import math as m
from lazygrad.graph.value import Value
from lazygrad.optim.fused import FusedOptimizer, State, update_rule
from lazygrad.optim.optimizer import Group, Params
from lazygrad.tensors.state import changing


@update_rule
def _rmsprop(
    p: Value, g: Value, state: State, lr: Value, alpha: Value, rate: Value, momentum: Value, eps: Value
) -> Value:
    state["square_avg"] = spread = alpha * state["square_avg"] + rate * g * g
    if "grad_avg" in state:
        state["grad_avg"] = mean = state["grad_avg"] + rate * (g - state["grad_avg"])
        spread = spread - mean * mean
    change = g / (m.sqrt(spread) + eps)
    if "momentum_buffer" in state:
        state["momentum_buffer"] = change = momentum * state["momentum_buffer"] + change
    return p - lr * change


class RMSprop(FusedOptimizer):
    _fused_update = _rmsprop

    def __init__(
        self,
        params: Params,
        lr: Any = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            alpha=alpha,
            eps=eps,
            centered=centered,
            weight_decay=weight_decay,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )

    def _state_slots(self, group: Group) -> tuple[str, ...]:
        optional = {"momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        return ("step", "square_avg", *(slot for slot, wanted in optional.items() if wanted))

    def _rule_settings(self, group: Group) -> dict[str, Any]:
        return {
            "lr": changing(group["lr"]),
            "alpha": group["alpha"],
            "rate": 1 - group["alpha"],
            "momentum": changing(group["momentum"]),
            "eps": group["eps"],
        }
