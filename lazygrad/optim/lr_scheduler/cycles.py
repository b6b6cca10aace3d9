"""Schedulers that follow a cosine, or rise and then fall."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.optim.lr_scheduler.base import LRScheduler, per_group
from lazygrad.optim.optimizer import Group, Optimizer


def _fall(progress: float) -> float:
    """From 1 to 0 along half a cosine."""
    return (1 + math.cos(math.pi * progress)) / 2


class CosineAnnealingLR(LRScheduler):
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Any]:
        rates, low = self._rates(), self.eta_min
        if self._is_initial:
            return rates
        now, before = _fall(self.last_epoch / self.T_max), _fall((self.last_epoch - 1) / self.T_max)
        if (self.last_epoch - 1) % (2 * self.T_max) == self.T_max:  # a ratio cannot leave the bottom
            return [rate + (base - low) * now for rate, base in zip(rates, self.base_lrs, strict=True)]
        return [low + (rate - low) * now / before for rate in rates]

    def _get_closed_form_lr(self) -> list[Any]:
        return [self.eta_min + (base - self.eta_min) * _fall(self.last_epoch / self.T_max) for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if not all(isinstance(n, int) and n > 0 for n in (T_0, T_mult)):
            raise ValueError(f"T_0 and T_mult must be positive integers, not {T_0} and {T_mult}")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        self.T_i = T_0  # the length of this period
        self.T_cur: float = last_epoch  # the place in it
        super().__init__(optimizer, last_epoch)

    def _restart(self) -> None:
        self.step(0)

    def get_lr(self) -> list[Any]:
        return [self.eta_min + (base - self.eta_min) * _fall(self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """`epoch` may have a fraction, for a step after every batch."""
        if epoch is None:
            self.T_cur, self.last_epoch = self.T_cur + 1, self.last_epoch + 1
        elif epoch < 0:
            raise ValueError(f"epoch cannot be negative, but is {epoch}")
        else:
            self.T_cur, self.T_i, self.last_epoch = epoch, self.T_0, math.floor(epoch)
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self._set_rates(self.get_lr())


class OneCycleLR(LRScheduler):
    """The rate rises to `max_lr` and falls far below its start. Momentum, or Adam's first beta, does the reverse."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        counts: list[Any] = [epochs, steps_per_epoch] if total_steps is None else [total_steps]
        if not all(isinstance(n, int) and n > 0 for n in counts):
            raise ValueError(f"give total_steps, or epochs and steps_per_epoch, as positive integers, not {counts}")
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be between 0 and 1, not {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy must be 'cos' or 'linear', not '{anneal_strategy}'")
        if cycle_momentum and not {"momentum", "betas"} & set(optimizer.defaults):
            raise ValueError(f"cycle_momentum needs momentum or betas, which {type(optimizer).__name__} does not have")
        self.total_steps, self.cycle_momentum, self._anneal_func_type = (
            math.prod(counts),
            cycle_momentum,
            anneal_strategy,
        )
        rise = pct_start * self.total_steps - 1
        # Each turn is a step's number, and the keys under which a group has its rate and momentum there.
        self._turns: list[tuple[float, str, str]] = [
            (0, "initial_lr", "max_momentum"),
            (rise, "max_lr", "base_momentum"),
            *([(2 * rise, "initial_lr", "max_momentum")] if three_phase else []),
            (self.total_steps - 1, "min_lr", "max_momentum"),
        ]
        given = {"max_lr": max_lr} | (
            {"max_momentum": max_momentum, "base_momentum": base_momentum} if cycle_momentum else {}
        )
        settings = {name: per_group(name, value, optimizer) for name, value in given.items()}
        for number, group in enumerate(optimizer.param_groups if last_epoch == -1 else ()):
            group.update({name: values[number] for name, values in settings.items()})
            group["initial_lr"] = group["max_lr"] / div_factor
            group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    def _advance(self, group: Group) -> Any:
        """Set the group's momentum, and return its rate."""
        phase = sum(self.last_epoch > step for step, *_ in self._turns[1:-1])
        (first, *start), (last, *end) = self._turns[phase : phase + 2]
        progress = (self.last_epoch - first) / (last - first)
        left = _fall(progress) if self._anneal_func_type == "cos" else 1 - progress

        def between(kind: int) -> Any:
            return group[end[kind]] + (group[start[kind]] - group[end[kind]]) * left

        if self.cycle_momentum:
            _set_momentum(group, between(1))
        return between(0)

    def get_lr(self) -> list[Any]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"Tried to step {self.last_epoch} times, but total_steps is {self.total_steps}")
        return [self._advance(group) for group in self.optimizer.param_groups]


class CyclicLR(LRScheduler):
    """The rate goes up and down between two bounds in straight lines. Momentum does the reverse."""

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: float | Sequence[float],
        max_lr: float | Sequence[float],
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.8,
        max_momentum: float | Sequence[float] = 0.9,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        if scale_fn is None and mode not in ("triangular", "triangular2", "exp_range"):
            raise ValueError(f"mode must be 'triangular', 'triangular2' or 'exp_range', not {mode!r}")
        if cycle_momentum and not {"momentum", "betas"} & set(optimizer.defaults):
            raise ValueError(f"cycle_momentum needs momentum or betas, which {type(optimizer).__name__} does not have")
        if last_epoch == -1:
            self._set_rates(per_group("base_lr", base_lr, optimizer))
        self.max_lrs, self.cycle_momentum = per_group("max_lr", max_lr, optimizer), cycle_momentum
        self.base_momentums = per_group("base_momentum", base_momentum, optimizer)
        self.max_momentums = per_group("max_momentum", max_momentum, optimizer)
        self.total_size = step_size_up + (step_size_up if step_size_down is None else step_size_down)
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self._scale_fn, self.scale_mode = mode, gamma, scale_fn, scale_mode
        super().__init__(optimizer, last_epoch)

    def _height(self) -> float:
        cycles, steps = divmod(self.last_epoch, self.total_size)
        place = steps / self.total_size
        height = place / self.step_ratio if place <= self.step_ratio else (1 - place) / (1 - self.step_ratio)
        if self._scale_fn is not None:
            return height * self._scale_fn(cycles + 1 if self.scale_mode == "cycle" else self.last_epoch)
        return height * {"triangular2": 0.5**cycles, "exp_range": self.gamma**self.last_epoch}.get(self.mode, 1)

    def get_lr(self) -> list[Any]:
        height, groups = self._height(), self.optimizer.param_groups
        for group, low, high in zip(groups, self.base_momentums, self.max_momentums, strict=True):
            if self.cycle_momentum:
                _set_momentum(group, high - (high - low) * height)
        return [low + (high - low) * height for low, high in zip(self.base_lrs, self.max_lrs, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        return {name: x for name, x in super().state_dict().items() if name != "_scale_fn"}


def _set_momentum(group: Group, momentum: float) -> None:
    group.update({"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum})
