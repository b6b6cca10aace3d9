"""Adam, and AdamW, which decays the weights apart from the gradient."""

from __future__ import annotations

import math
from typing import Any

from lazygrad.graph import math as m
from lazygrad.graph.value import Value
from lazygrad.ops.creation import zeros, zeros_like
from lazygrad.optim.fused import FusedOptimizer, State, update_rule
from lazygrad.optim.optimizer import Group, Params, counts_with_parameters
from lazygrad.settings import settings
from lazygrad.tensors.state import changing
from lazygrad.tensors.tensor import Tensor


@update_rule
def _adam(
    p: Value,
    g: Value,
    state: State,
    lr: Value,
    shrink: Value | None,
    rate1: Value,
    log_beta1: Value,
    beta2: Value,
    rate2: Value,
    log_beta2: Value,
    eps: Value,
) -> Value:
    state["exp_avg"] = mean = state["exp_avg"] + rate1 * (g - state["exp_avg"])
    state["exp_avg_sq"] = square = beta2 * state["exp_avg_sq"] + rate2 * g * g
    if "max_exp_avg_sq" in state:
        state["max_exp_avg_sq"] = square = m.maximum(state["max_exp_avg_sq"], square)
    # 1 - beta ** step, which as written would lose half of float32's digits in the first steps.
    correction1, correction2 = (-m.expm1(state["step"].to(p.dtype) * x) for x in (log_beta1, log_beta2))
    change = lr / correction1 * mean / (m.sqrt(square) * m.rsqrt(correction2) + eps)
    return (p if shrink is None else p * shrink) - change


def log_of(beta: float) -> float:
    return math.log(beta) if beta else -1000.0  # whose exponential is 0 in every dtype


def check_betas(betas: tuple[float, float]) -> None:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"Invalid betas {betas}: there must be two, each at least 0 and below 1")


class Adam(FusedOptimizer):
    _fused_update = _adam

    def __init__(
        self,
        params: Params,
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        check_betas(betas)
        super().__init__(
            params,
            lr=lr,
            betas=tuple(betas),
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )

    def _state_slots(self, group: Group) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else []))

    def _counts_on_cpu(self, group: Group) -> bool:
        """Unlike PyTorch's other optimizers, its Adam ignores `set_default_device` for them."""
        return not counts_with_parameters(group) if settings.as_torch else super()._counts_on_cpu(group)

    def _step_by_calls(self, p: Tensor, gradient: Tensor, state: dict[str, Any], group: Group) -> None:
        if p.is_complex():
            raise NotImplementedError(f"Adam does not support a complex {type(p).__name__}")
        lr, decay, (beta1, beta2) = float(group["lr"]), group["weight_decay"], map(float, group["betas"])
        for slot in self._state_slots(group):
            if slot not in state:
                state[slot] = zeros((), dtype=self._scalar_dtype(), device="cpu") if slot == "step" else zeros_like(p)
        state["step"] += 1
        step, mean, square = float(state["step"]), state["exp_avg"], state["exp_avg_sq"]
        if decay and group["decoupled_weight_decay"]:
            p.mul_(1 - lr * decay)
        elif decay:
            gradient = gradient.add(p, alpha=decay)
        mean.lerp_(gradient, 1 - beta1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].copy_(state["max_exp_avg_sq"].maximum(square))
        spread = (square.sqrt() / math.sqrt(1 - beta2**step)).add_(group["eps"])
        p.addcdiv_(mean, spread, value=-lr / (1 - beta1**step))

    def _rule_settings(self, group: Group) -> dict[str, Any]:
        lr, decay, (beta1, beta2) = group["lr"], group["weight_decay"], map(float, group["betas"])
        decoupled = decay and group["decoupled_weight_decay"]
        return {
            "lr": changing(lr),
            "shrink": changing(1 - lr * decay) if decoupled else None,
            "weight_decay": decay if decay and not decoupled else None,
            "rate1": changing(1 - beta1),
            "log_beta1": changing(log_of(beta1)),
            "beta2": beta2,
            "rate2": 1 - beta2,
            "log_beta2": log_of(beta2),
            "eps": group["eps"],
        }


class AdamW(Adam):
    def __init__(
        self,
        params: Params,
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Weight decay stays decoupled, even if the state was an `Adam`'s."""
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
