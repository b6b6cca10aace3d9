"""Stochastic gradient descent, with momentum."""

from __future__ import annotations

from typing import Any

from lazygrad.graph.value import Value, where
from lazygrad.optim.fused import FusedOptimizer, State, update_rule
from lazygrad.optim.optimizer import Group, Params
from lazygrad.tensors.tensor import Tensor
from lazygrad.utils.state import changing


@update_rule
def _sgd(
    p: Value, g: Value, state: State, lr: Value, momentum: Value, undamped: Value, lookahead: Value | None
) -> Value:
    if state:
        push = where(state["step"] > 1, undamped * g, g) if "step" in state else g
        state["momentum_buffer"] = velocity = momentum * state["momentum_buffer"] + push
        g = velocity if lookahead is None else g + lookahead * velocity
    return p - lr * g


class SGD(FusedOptimizer):
    _update = _sgd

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

    def _slots(self, group: Group) -> tuple[str, ...]:
        if not group["momentum"]:
            return ()
        # The first step is not dampened, and only the device knows which step was the first not to be skipped.
        return ("momentum_buffer", "step") if group["dampening"] else ("momentum_buffer",)

    def _initial(self, slot: str, state: dict[str, Any], group: Group) -> float:
        return float(slot == "step" and state.get("momentum_buffer") is not None)

    def state_dict(self) -> dict[str, Any]:
        """It leaves out the step count that dampening needs here. In PyTorch's, the buffer tells of a first step."""
        saved = super().state_dict()
        counted = {
            key: state for key, state in saved["state"].items() if "step" in state and "momentum_buffer" in state
        }
        for key, state in counted.items() if any(group["dampening"] for group in self.param_groups) else ():
            dropped = ("step",) if state["step"] else ("step", "momentum_buffer")
            saved["state"][key] = {name: x for name, x in state.items() if name not in dropped}
        return saved

    def _step_by_calls(self, p: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        momentum = group["momentum"]
        if group["weight_decay"]:
            gradient = gradient.add(p, alpha=group["weight_decay"])
        if momentum:
            if (velocity := state.get("momentum_buffer")) is None:
                velocity = state["momentum_buffer"] = gradient.detach().clone()
            else:
                velocity.mul_(momentum).add_(gradient, alpha=1 - group["dampening"])
            gradient = gradient.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        p.add_(gradient, alpha=-float(group["lr"]))

    def _settings(self, group: Group) -> dict[str, Any]:
        momentum = changing(group["momentum"])
        return {
            "lr": changing(group["lr"]),
            "momentum": momentum,
            "undamped": 1.0 - group["dampening"],
            "lookahead": momentum if group["nesterov"] else None,
        }
