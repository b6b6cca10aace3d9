"""Adam with a maximum for its second moment, with Nesterov's momentum, and with a rectified variance."""

from __future__ import annotations

from typing import Any

from lazygrad.graph import math as m
from lazygrad.graph.value import Value, where
from lazygrad.optim.adam import check_betas, log_of
from lazygrad.optim.fused import FusedOptimizer, State, update_rule
from lazygrad.optim.optimizer import Group, Params
from lazygrad.tensors.state import changing


def _correction(state: State, like: Value, log_beta: Value) -> Value:
    return -m.expm1(state["step"].to(like.dtype) * log_beta)


def _average(state: State, name: str, new: Value, log_beta: Value) -> Value:
    state[name] = state[name] - m.expm1(log_beta.to(new.dtype)) * (new - state[name])
    return state[name]


@update_rule
def _adamax(p: Value, g: Value, state: State, lr: Value, log1: Value, log2: Value, eps: Value, beta2: Value) -> Value:
    state["exp_inf"] = top = m.maximum(beta2 * state["exp_inf"], abs(g) + eps)
    return p - lr / _correction(state, p, log1) * _average(state, "exp_avg", g, log1) / top


@update_rule
def _nadam(
    p: Value, g: Value, state: State, lr: Value, log1: Value, log2: Value, eps: Value, shrink: Value, decay: Value
) -> Value:
    step, beta1 = state["step"].to(p.dtype), m.exp(log1.to(p.dtype))
    now, following = (beta1 * (1 - 0.5 * m.power(0.96, n * decay)) for n in (step, step + 1))
    state["mu_product"] = product = state["mu_product"] * now
    mean, square = _average(state, "exp_avg", g, log1), _average(state, "exp_avg_sq", g * g, log2)
    ahead = (1 - now) / (1 - product) * g + following / (1 - product * following) * mean
    return p * shrink - lr * ahead / (m.sqrt(square / _correction(state, p, log2)) + eps)


@update_rule
def _radam(p: Value, g: Value, state: State, lr: Value, log1: Value, log2: Value, eps: Value, shrink: Value) -> Value:
    mean, square = _average(state, "exp_avg", g, log1), _average(state, "exp_avg_sq", g * g, log2)
    step, rate = state["step"].to(p.dtype), -log2.to(p.dtype)
    limit = -2 / m.expm1(-rate) - 1
    length = step * _langevin(step * rate / 2) - _langevin(rate / 2) + step  # the published form cancels
    trust = m.sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
    scale = where(length > 5, trust * m.sqrt(_correction(state, p, log2)) / (m.sqrt(square) + eps), 1)
    return p * shrink - lr * mean / _correction(state, p, log1) * scale


def _langevin(x: Value) -> Value:
    """`1 / x - coth(x)`, by its series where the two nearly cancel."""
    square = x * x
    series = x * (square * (1 / 45 + square * (square * (1 / 4725 - square * 2 / 93555) - 2 / 945)) - 1 / 3)
    return where(x < 0.15, series, 1 / x - 1 / m.tanh(x))


class _Variant(FusedOptimizer):
    def __init__(self, params: Params, **defaults: Any) -> None:
        check_betas(defaults["betas"])
        super().__init__(params, **defaults)

    def _rule_settings(self, group: Group) -> dict[str, Any]:
        log1, log2 = (log_of(float(beta)) for beta in group["betas"])
        settings = {"lr": changing(group["lr"]), "log1": changing(log1), "log2": log2, "eps": group["eps"]}
        if group.get("decoupled_weight_decay"):
            return settings | {"shrink": changing(1 - group["lr"] * group["weight_decay"]), "weight_decay": None}
        return settings | {"shrink": 1.0} if "decoupled_weight_decay" in group else settings


class Adamax(_Variant):
    _fused_update = _adamax

    def __init__(
        self,
        params: Params,
        lr: Any = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
        )

    def _state_slots(self, group: Group) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_inf")

    def _rule_settings(self, group: Group) -> dict[str, Any]:
        return super()._rule_settings(group) | {"beta2": float(group["betas"][1])}


class NAdam(_Variant):
    _fused_update = _nadam

    def __init__(
        self,
        params: Params,
        lr: Any = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
        )

    def _state_slots(self, group: Group) -> tuple[str, ...]:
        return ("step", "mu_product", "exp_avg", "exp_avg_sq")

    def _initial_of_slot(self, slot: str, state: dict[str, Any], group: Group) -> float:
        return float(slot == "mu_product")

    def _rule_settings(self, group: Group) -> dict[str, Any]:
        return super()._rule_settings(group) | {"decay": group["momentum_decay"]}


class RAdam(_Variant):
    _fused_update = _radam

    def __init__(
        self,
        params: Params,
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
        )

    def _state_slots(self, group: Group) -> tuple[str, ...]:
        return ("step", "exp_avg", "exp_avg_sq")
