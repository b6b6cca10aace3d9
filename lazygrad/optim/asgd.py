"""Averaged stochastic gradient descent: a decaying rate, and the mean of the parameters from step `t0` on."""

from __future__ import annotations

from typing import Any

from lazygrad.engine.record.spec import Spec
from lazygrad.graph import math as m
from lazygrad.graph.value import Value, where
from lazygrad.optim.fused import FusedOptimizer, State, update_rule
from lazygrad.optim.optimizer import Group, Params
from lazygrad.tensors.state import changing
from lazygrad.tensors.tensor import Tensor


@update_rule
def _asgd(p: Value, g: Value, state: State, lr: Value, decay: Value, power: Value, start: Value) -> Value:
    step, rate, share, mean = state["step"], state["eta"], state["mu"], state["ax"]
    p = p * (1 - decay * rate.to(p.dtype)) - rate * g
    state["ax"] = where(share.eq(1), p, mean + share * (p - mean))
    state["eta"], state["mu"] = lr / m.power(1 + decay * lr * step, power), 1 / m.maximum(step - start, 1)
    return p


class ASGD(FusedOptimizer):
    _fused_update = _asgd
    _signed_settings = ("lambd", "alpha", "t0")

    def __init__(
        self,
        params: Params,
        lr: Any = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lambd=lambd,
            alpha=alpha,
            t0=t0,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            capturable=capturable,
        )

    def _state_slots(self, group: Group) -> tuple[str, ...]:
        return ("step", "eta", "mu", "ax")

    def _counts_on_cpu(self, group: Group) -> bool:
        return False

    def _spec_of_slot(self, slot: str, p: Tensor) -> Spec:
        return super()._spec_of_slot(slot if slot == "ax" else "step", p)

    def _initial_of_slot(self, slot: str, state: dict[str, Any], group: Group) -> float:
        return {"eta": float(group["lr"]), "mu": 1.0}.get(slot, 0.0)

    def _rule_settings(self, group: Group) -> dict[str, Any]:
        return {"lr": changing(group["lr"]), "decay": group["lambd"], "power": group["alpha"], "start": group["t0"]}
