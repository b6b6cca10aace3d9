"""Muon: momentum for matrices, whose singular values a Newton-Schulz iteration in bfloat16 brings near 1."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lazygrad.core.gradients.shards import refuse_shards
from lazygrad.graph import build, dtypes, heavy
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.optim.fused import FusedOptimizer, State, update_rule
from lazygrad.optim.optimizer import Group, Params
from lazygrad.tensors.state import changing
from lazygrad.tensors.tensor import Tensor

# The factor of the learning rate, from a matrix's rows and columns.
_ADJUSTMENTS: dict[str | None, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(rows / columns, 1)),
    "match_rms_adamw": lambda rows, columns: math.sqrt(max(rows, columns)) / 5,
}
_ADJUSTMENTS[None] = _ADJUSTMENTS["original"]


def _orthogonalized(x: Value, a: Value, b: Value, c: Value, eps: Value, steps: int) -> Value:
    """Applies `a s + b s^3 + c s^5` to the singular values, `steps` times. The Gram matrix is the smaller one."""
    if x.shape[0] > x.shape[1]:
        return build.permute(_orthogonalized(build.permute(x, [1, 0]), a, b, c, eps, steps), [1, 0])
    half = dtypes.bfloat16
    x = x.to(half).wide()
    x = (x / m.maximum(m.sqrt(build.reduce(x * x, Op.ADD, [0, 1])), eps).to(half).wide()).to(half)
    for _ in range(steps):
        gram = heavy.contract(x, "ik", x, "jk", "ij").to(half)
        factor = (heavy.contract(gram, "ik", gram, "kj", "ij").wide() * c + gram.wide() * b).to(half)
        x = (heavy.contract(factor, "ik", x, "kj", "ij").wide() + x.wide() * a).to(half)
    return x


@update_rule
def _muon(
    p: Value,
    g: Value,
    state: State,
    lr: Value,
    shrink: Value,
    momentum: Value,
    *,
    nesterov: bool,
    steps: int,
    adjustment: str | None,
    **iteration: Value,
) -> Value:
    if p.ndim != 2:
        raise ValueError(f"a parameter must be a matrix, but has shape {p.shape}")
    state["momentum_buffer"] = mean = state["momentum_buffer"] + (1 - momentum) * (g - state["momentum_buffer"])
    direction = _orthogonalized(g + momentum * (mean - g) if nesterov else mean, **iteration, steps=steps)
    return p * shrink - direction.to(p.dtype) * (lr * _ADJUSTMENTS[adjustment](*map(int, p.shape)))


class Muon(FusedOptimizer):
    _fused_update = _muon

    def __init__(
        self,
        params: Params,
        lr: Any = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        if adjust_lr_fn not in _ADJUSTMENTS:
            raise ValueError(f"adjust_lr_fn must be one of {list(_ADJUSTMENTS)}, not {adjust_lr_fn!r}")
        super().__init__(
            params,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )
        for p in self._all_parameters():
            if p.ndim != 2:
                raise ValueError(f"Muon takes only matrices, but a parameter has shape {tuple(p.shape)}")

    def _state_slots(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",)

    def _rule_options(self, group: Group) -> dict[str, Any]:
        if group["ns_steps"] >= 100:
            raise ValueError(f"ns_steps must be below 100, not {group['ns_steps']}")
        return {"nesterov": bool(group["nesterov"]), "steps": group["ns_steps"], "adjustment": group["adjust_lr_fn"]}

    def _update_batches(self, params: list[Tensor]) -> list[list[Tensor]]:
        refuse_shards("Muon", params)
        return super()._update_batches(params)

    def _rule_settings(self, group: Group) -> dict[str, Any]:
        return dict(zip("abc", group["ns_coefficients"], strict=True)) | {
            "lr": changing(group["lr"]),
            "shrink": changing(1 - group["lr"] * group["weight_decay"]),
            "momentum": changing(group["momentum"]),
            "eps": group["eps"],
            "weight_decay": None,
        }
