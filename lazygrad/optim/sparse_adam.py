"""Adam for sparse gradients. It changes only the rows that a gradient has, in the parameter and in the moments."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lazygrad.autograd.grad_mode import enable_grad, no_grad
from lazygrad.ops.creation import zeros_like
from lazygrad.optim.adam import check_betas
from lazygrad.optim.optimizer import Group, Optimizer, Params
from lazygrad.tensors.state import changing
from lazygrad.tensors.tensor import Tensor


class SparseAdam(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: Any = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        check_betas(betas)
        if not (lr > 0 and eps > 0):
            raise ValueError(f"lr and eps must be positive, not {lr} and {eps}")
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize})
        if any(p.is_sparse or p.is_complex() for p in self._all_parameters()):
            raise ValueError("SparseAdam needs dense parameters that are not complex")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else enable_grad()(closure)()
        with no_grad():
            for group in self.param_groups:
                for p in group["params"]:
                    if p.grad is not None:
                        _update(p, self.state[p], group)
        return loss


def _update(p: Any, state: dict[str, Any], group: Group) -> None:
    if not p.grad.is_sparse:
        raise RuntimeError("SparseAdam does not support dense gradients: use Adam")
    if not state:
        state.update(step=0, exp_avg=zeros_like(p), exp_avg_sq=zeros_like(p))
    state["step"] += 1
    gradient, (first, second) = p.grad.coalesce(), group["betas"]
    places, g = tuple(gradient._indices()), gradient._values() * (-1 if group["maximize"] else 1)

    def averaged(slot: str, new: Tensor, beta: float) -> Tensor:
        state[slot][places] = rows = state[slot][places].lerp(new, 1 - beta)
        return rows

    direction = averaged("exp_avg", g, first) / (averaged("exp_avg_sq", g * g, second).sqrt() + group["eps"])
    rate = float(group["lr"]) * math.sqrt(1 - second ** state["step"]) / (1 - first ** state["step"])
    p[places] -= direction * changing(rate)
