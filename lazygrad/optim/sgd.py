"""Stochastic gradient descent, with momentum."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from lazygrad.core.base import stored_part
from lazygrad.core.tracer import current_tracer
from lazygrad.graph.value import Value
from lazygrad.optim.fused import FusedOptimizer, State, update_rule
from lazygrad.optim.optimizer import Group, Params
from lazygrad.optim.traced import untraced
from lazygrad.tensors.state import changing
from lazygrad.tensors.tensor import Tensor


@update_rule
def _sgd(
    p: Value, g: Value, state: State, lr: Value, momentum: Value, undamped: Value | None, lookahead: Value | None
) -> Value:
    if state:
        push = g if undamped is None else undamped * g
        state["momentum_buffer"] = velocity = momentum * state["momentum_buffer"] + push
        g = velocity if lookahead is None else g + lookahead * velocity
    return p - lr * g


def _has_special_first_step(group: Group) -> bool:
    """Whether it differs from a step with a momentum of zeros. It ignores dampening, and repeats of a parameter."""
    params = group["params"]
    return bool(group["momentum"] and (group["dampening"] or len(set(map(id, params))) < len(params)))


class SGD(FusedOptimizer):
    _fused_update = _sgd
    _signed_settings = ("dampening",)
    _takes_sparse = True

    def __init__(
        self,
        params: Params,
        lr: Any = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )

    def _state_slots(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def _unfused_ids(self) -> set[int]:
        """The ids of the parameters that are updated by ordinary calls, with those at a first step that is special.

        The host must know whether such a step was taken or skipped.
        """
        groups = filter(_has_special_first_step, map(untraced, self.param_groups))
        new = [p for group in groups for p in group["params"] if p._grad is not None and not self._has_momentum(p)]
        if new:
            current_tracer().give_up("it takes a first step with dampening, or with a parameter that is listed twice")
        return super()._unfused_ids() | set(map(id, new))

    def _in_step_order(self, params: list[Tensor]) -> Iterator[Any]:
        """At its first step, a parameter starts its momentum anew each time that it is listed."""
        for p, is_new in [(p, not self._has_momentum(p)) for p in params]:
            if is_new:
                self.state[p].pop("momentum_buffer", None)
            yield p

    def _has_momentum(self, p: Tensor) -> bool:
        return self.state.get(p, {}).get("momentum_buffer") is not None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 0.1.0 counted the steps of dampened momentum, and had a buffer before the first."""
        super().__setstate__(state)
        if type(self).step is FusedOptimizer.step and any(group["dampening"] for group in self.param_groups):
            for entry in self.state.values():
                if isinstance(entry, dict) and entry.keys() == {"momentum_buffer", "step"} and not entry.pop("step"):
                    entry.clear()

    def _step_by_calls(self, p: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        momentum = group["momentum"]
        if group["weight_decay"]:
            gradient = gradient.add(p, alpha=group["weight_decay"])
        if momentum:
            if (velocity := state.get("momentum_buffer")) is None:
                velocity = state["momentum_buffer"] = gradient.detach().clone()
                stored_part(velocity)._storage.is_state = True
            else:
                velocity.mul_(momentum).add_(gradient, alpha=1 - group["dampening"])
            gradient = gradient.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        p.add_(gradient, alpha=-float(group["lr"]))

    def _rule_settings(self, group: Group) -> dict[str, Any]:
        momentum = changing(group["momentum"])
        return {
            "lr": changing(group["lr"]),
            "momentum": momentum,
            "undamped": 1.0 - group["dampening"] if group["dampening"] else None,
            "lookahead": momentum if group["nesterov"] else None,
        }
