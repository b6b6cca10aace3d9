"""Rprop: each element has a step size, which grows while its gradient keeps its sign and shrinks when that flips."""

from __future__ import annotations

from typing import Any

from lazygrad.graph import math as m
from lazygrad.graph.value import Value, where
from lazygrad.optim.fused import FusedOptimizer, State, update_rule
from lazygrad.optim.optimizer import Group, Params


@update_rule
def _rprop(p: Value, g: Value, state: State, shrink: Value, grow: Value, least: Value, most: Value) -> Value:
    agreement, size = g * state["prev"], state["step_size"]
    size = where(agreement > 0, size * grow, where(agreement < 0, size * shrink, size))
    state["step_size"] = size = m.minimum(m.maximum(size, least), most)
    state["prev"] = g = where(agreement < 0, 0, g)
    return p - m.sign(g) * size


class Rprop(FusedOptimizer):
    _fused_update = _rprop

    def __init__(
        self,
        params: Params,
        lr: Any = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"etas must be a factor below 1 and one above 1, not {etas}")
        super().__init__(
            params,
            lr=lr,
            etas=etas,
            step_sizes=step_sizes,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            capturable=capturable,
        )

    def _state_slots(self, group: Group) -> tuple[str, ...]:
        return ("step", "prev", "step_size")

    def _initial_of_slot(self, slot: str, state: dict[str, Any], group: Group) -> float:
        return float(group["lr"]) if slot == "step_size" else 0.0

    def _rule_settings(self, group: Group) -> dict[str, Any]:
        return dict(zip(("shrink", "grow", "least", "most"), (*group["etas"], *group["step_sizes"]), strict=True))
