"""L-BFGS. It decides each move from values that it reads, so a step waits for the device many times."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from lazygrad.autograd.grad_mode import enable_grad, no_grad
from lazygrad.core.composite import ChangingFloat
from lazygrad.core.gradients.shards import refuse_shards
from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.ops.pointwise import view_as_real
from lazygrad.ops.shapes import cat
from lazygrad.optim.optimizer import Optimizer, Params
from lazygrad.tensors.state import overwrite
from lazygrad.tensors.tensor import Tensor

_DECREASE, _CURVATURE = 1e-4, 0.9  # the constants of Wolfe's two conditions


class _Point(NamedTuple):
    """A point of the line search, at step length `t`."""

    t: float
    loss: float
    slope: float
    gradient: Tensor


def _cubic_minimum(a: _Point, b: _Point, low: float, high: float) -> float:
    """The minimum, between `low` and `high`, of the cubic that has the losses and slopes of both points."""
    a, b = sorted((a, b), key=lambda point: point.t)
    try:
        mixed = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.t - b.t)
        root = math.sqrt(mixed * mixed - a.slope * b.slope)
        found = b.t - (b.t - a.t) * (b.slope + root - mixed) / (b.slope - a.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        found = math.nan
    return (low + high) / 2 if math.isnan(found) else min(max(found, low), high)


def _strong_wolfe(probe: Callable[[float], _Point], start: _Point, t: float, narrowest: float, tries: int) -> _Point:
    """Nocedal and Wright's algorithms 3.5 and 3.6: step out until a minimum is enclosed, and then close in on it."""

    def is_too_high(point: _Point) -> bool:
        return not point.loss <= start.loss + _DECREASE * point.t * start.slope

    def is_flat(point: _Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    earlier, point, used = start, probe(t), 0
    while used < tries and not is_too_high(point) and not (used > 1 and point.loss >= earlier.loss):
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        t = _cubic_minimum(earlier, point, point.t + (point.t - earlier.t) / 100, point.t * 10)
        earlier, point, used = point, probe(t), used + 1
    earlier, crowded = start if used == tries else earlier, False
    best, other = (point, earlier) if point.loss < earlier.loss else (earlier, point)
    for _ in range(used, tries):
        low, high = sorted((best.t, other.t))
        if high - low < narrowest:
            break
        t = _cubic_minimum(best, other, low, high)
        inside = min(max(t, low + (high - low) / 10), high - (high - low) / 10)
        t = inside if crowded or not low < t < high else t  # two tries in a row may not both lie near an end
        point, crowded = probe(t), t != inside
        if is_too_high(point) or point.loss >= best.loss:
            best, other = (point, best) if point.loss < best.loss else (best, point)
        elif is_flat(point):
            return point
        else:
            best, other = point, best if point.slope * (other.t - best.t) >= 0 else other
    return best


def _as_real(x: Tensor) -> Tensor:
    return view_as_real(x.resolve_conj()) if x.is_complex() else x


class LBFGS(Optimizer):
    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        if not lr >= 0:
            raise ValueError(f"Invalid learning rate: {lr}")
        limits = {"max_iter": max_iter, "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval}
        limits |= {"history_size": history_size}
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        super().__init__(params, {"lr": lr, **limits, **tolerances, "line_search_fn": line_search_fn})
        if len(self.param_groups) != 1:
            raise ValueError("LBFGS takes one group of parameters")
        refuse_shards("LBFGS", self._all_parameters())

    def _loss_and_gradient(self, closure: Callable[[], Any], state: dict[str, Any]) -> tuple[Any, Tensor]:
        with enable_grad():
            loss = closure()
        state["func_evals"] = state.get("func_evals", 0) + 1
        parts = [p.new_zeros(p.shape) if p.grad is None else p.grad for p in self._all_parameters()]
        return loss, cat([_as_real(x).reshape(-1) for x in parts]).realize()

    def _place_parameters(self, origin: list[Tensor], direction: Tensor, t: float) -> None:
        parts = (direction * ChangingFloat(t)).split([_as_real(x).numel() for x in origin])
        overwrite(self._all_parameters(), origin)
        for p, part in zip(map(_as_real, self._all_parameters()), parts, strict=True):
            p.add_(part.view_as(p))  # in place, so that parameters with one storage add up their moves
        self._flush_step()

    def _search_direction(self, state: dict[str, Any], gradient: Tensor) -> Tensor:
        """The search direction, by the two-loop recursion. Each iteration is realized, so that all share one plan."""
        history = changes, moves, weights = [state.setdefault(name, []) for name in ("old_dirs", "old_stps", "ro")]
        if "d" in state:
            change, move = (gradient - state["prev_flat_grad"]).realize(), (state["d"] * state["t"]).realize()
            if (curvature := change.dot(move)) > 1e-10:
                for items, item in zip(history, (change, move, (1 / curvature).realize()), strict=True):
                    items[:] = [*items, item][-self.param_groups[0]["history_size"] :]
                state["H_diag"] = (curvature / change.dot(change)).realize()
        pairs, shares, q = list(zip(changes, moves, weights, strict=True)), [], -gradient
        for change, move, weight in reversed(pairs):
            shares.append(move.dot(q) * weight)
            q = (q - shares[-1] * change).realize()
        if "d" in state:
            state.setdefault("al", [None] * self.param_groups[0]["history_size"])[: len(shares)] = shares[::-1]
        q = q * state.setdefault("H_diag", 1)
        for change, move, weight in pairs:
            q = (q + (shares.pop() - change.dot(q) * weight) * move).realize()
        return q

    @no_grad()
    def step(self, closure: Any = None) -> Any:
        refuse_overrides(self, "_gather_flat_grad", "_add_grad", "_clone_param", "_set_param", "_directional_evaluate")
        (group,) = self.param_groups
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise RuntimeError(f"LBFGS: line_search_fn must be None or 'strong_wolfe', not {group['line_search_fn']!r}")
        state, least = self.state[group["params"][0]], group["tolerance_change"]
        state.setdefault("n_iter", 0)
        budget = state.get("func_evals", 0) + group["max_eval"]
        first, gradient = self._loss_and_gradient(closure, state)
        here = _Point(0, float(first), 0, gradient)
        for left in reversed(range(group["max_iter"])):
            if here.gradient.abs().max() <= group["tolerance_grad"]:
                break
            state["n_iter"] += 1
            direction = self._search_direction(state, here.gradient)
            t = float(group["lr"]) * (min(1, 1 / float(here.gradient.abs().sum())) if state["n_iter"] == 1 else 1)
            state.update(d=direction, t=t, prev_flat_grad=here.gradient, prev_loss=here.loss)
            start = here._replace(t=0, slope=float(here.gradient.dot(direction)))
            if start.slope > -least:
                break
            here = self._advance_by_one(closure, state, start, budget - state["func_evals"], is_last=not left)
            state["t"], moved = here.t, float(direction.abs().max()) * here.t
            if state["func_evals"] >= budget or moved <= least or abs(here.loss - start.loss) < least:
                break
        return first

    def _advance_by_one(self, closure: Any, state: dict[str, Any], start: _Point, tries: int, is_last: bool) -> _Point:
        """Move the parameters along the direction, and give the point where they end."""
        origin, direction = [p.detach().clone() for p in self._all_parameters()], state["d"]

        def probe(t: float) -> _Point:
            self._place_parameters(origin, direction, t)
            loss, gradient = self._loss_and_gradient(closure, state)
            return _Point(t, float(loss), float(gradient.dot(direction)), gradient)

        if self.param_groups[0]["line_search_fn"] is not None:
            end = _strong_wolfe(probe, start, state["t"], 1e-9 / float(direction.abs().max()), tries)
        elif is_last:
            end = start._replace(t=state["t"])  # nothing would use its loss
        else:
            return probe(state["t"])
        self._place_parameters(origin, direction, end.t)
        return end
