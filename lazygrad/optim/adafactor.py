"""Adafactor: a matrix's second moments are kept as one mean for each row and one for each column."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.gradients.shards import refuse_shards
from lazygrad.core.typeinfo import finfo
from lazygrad.engine.record.spec import Spec
from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, constant
from lazygrad.optim.fused import FusedOptimizer, State, update_rule
from lazygrad.optim.optimizer import Group, Params
from lazygrad.tensors.state import changing
from lazygrad.tensors.tensor import Tensor

_AVERAGED_AXIS = {"row_var": -1, "col_var": -2}


def _mean(x: Value, axes: Sequence[int]) -> Value:
    total = build.reduce(x, Op.ADD, axes, keepdim=True)
    return total / (x.numel // max(total.numel, 1))


def _root_mean_square(x: Value) -> Value:
    return m.sqrt(_mean(x * x, range(x.ndim)))


@update_rule
def _adafactor(
    p: Value,
    g: Value,
    state: State,
    lr: Value,
    shrink: Value,
    decay: Value,
    eps: Value | None,
    least_scale: Value,
    limit: Value,
) -> Value:
    step = state["step"].to(p.dtype)
    floor = constant(finfo(state.dtype).eps if eps is None else eps, p.dtype)

    def average(slot: str, square: Value) -> Value:
        state[slot] = state[slot] + m.power(step, decay) * (square - state[slot])
        return state[slot]

    if p.ndim > 1:
        rows, columns = (average(slot, _mean(g * g, [p.ndim + axis])) for slot, axis in _AVERAGED_AXIS.items())
        variance = rows * columns / m.maximum(_mean(rows, [p.ndim - 2]), floor)
    else:
        variance = average("variance", g * g)
    direction = g / m.sqrt(m.maximum(variance, floor * floor))
    rate = m.maximum(_root_mean_square(p), least_scale) * m.minimum(m.rsqrt(step), lr)
    return p * shrink - direction * (rate / m.maximum(_root_mean_square(direction) / limit, 1))


class Adafactor(FusedOptimizer):
    _fused_update = _adafactor
    _signed_settings = ("beta2_decay",)

    def __init__(
        self,
        params: Params,
        lr: Any = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        if not (beta2_decay <= 0 and d >= 1 and (eps[0] or 0) >= 0 and eps[1] >= 0):
            raise ValueError(f"Adafactor needs beta2_decay <= 0, d >= 1 and eps >= 0, not {beta2_decay}, {d} and {eps}")
        super().__init__(
            params,
            lr=lr,
            beta2_decay=beta2_decay,
            eps=eps,
            d=d,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
        )

    def _state_slots(self, group: Group) -> tuple[str, ...]:
        return ("step",)

    def _further_slots(self, p: Tensor) -> tuple[str, ...]:
        return tuple(_AVERAGED_AXIS) if p.ndim > 1 else ("variance",)

    def _update_batches(self, params: list[Tensor]) -> list[list[Tensor]]:
        refuse_shards("Adafactor", params)
        kinds = [p for p in params if p.ndim > 1], [p for p in params if p.ndim <= 1]
        batches_of = super()._update_batches
        return [batch for kind in kinds if kind for batch in batches_of(kind)]

    def _spec_of_slot(self, slot: str, p: Tensor) -> Spec:
        if slot not in _AVERAGED_AXIS:
            return super()._spec_of_slot(slot, p)
        return Spec.of(build.replaced(p.shape, p.ndim + _AVERAGED_AXIS[slot], 1), p.dtype, p._spec.device)

    def _rule_settings(self, group: Group) -> dict[str, Any]:
        return {
            "lr": changing(group["lr"]),
            "shrink": changing(1 - group["lr"] * group["weight_decay"]),
            "decay": group["beta2_decay"],
            "eps": group["eps"][0],
            "least_scale": group["eps"][1],
            "limit": group["d"],
            "weight_decay": None,
        }
