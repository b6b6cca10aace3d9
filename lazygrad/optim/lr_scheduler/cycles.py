"""Schedulers that follow a cosine, or rise and then fall."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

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

    def get_lr(self) -> list[Any]:
        return [self.eta_min + (base - self.eta_min) * _fall(self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """`epoch` may have a fraction, for a step after every batch."""
        epoch = 0 if epoch is None and self.last_epoch < 0 else epoch
        if epoch is None:
            self.T_cur, self.last_epoch = self.T_cur + 1, self.last_epoch + 1
            if self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
        elif epoch < 0:
            raise ValueError(f"epoch cannot be negative, but is {epoch}")
        else:
            self.T_cur, self.T_i, self.last_epoch = epoch, self.T_0, math.floor(epoch)
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self._update_rates(self.get_lr)


class _Corner(NamedTuple):
    """Where a one-cycle schedule changes direction. `lr` and `momentum` are keys of a parameter group."""

    step: float
    lr: str
    momentum: str


def _phases(corners: Iterable[_Corner]) -> list[dict[str, Any]]:
    """The phases between the corners of a one-cycle schedule, as PyTorch's state dict has them."""
    return [
        {"end_step": b.step, "start_lr": a.lr, "end_lr": b.lr, "start_momentum": a.momentum, "end_momentum": b.momentum}
        for a, b in itertools.pairwise(corners)
    ]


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
        self.total_steps, self.cycle_momentum = math.prod(counts), cycle_momentum
        self._anneal_func_type = anneal_strategy
        rise = pct_start * self.total_steps - 1
        corners = [
            _Corner(0, "initial_lr", "max_momentum"),
            _Corner(rise, "max_lr", "base_momentum"),
            *([_Corner(2 * rise, "initial_lr", "max_momentum")] if three_phase else []),
            _Corner(self.total_steps - 1, "min_lr", "max_momentum"),
        ]
        self._schedule_phases, self.use_beta1 = _phases(corners), "betas" in optimizer.defaults
        given = {"max_lr": max_lr} | (
            {"max_momentum": max_momentum, "base_momentum": base_momentum} if cycle_momentum else {}
        )
        settings = {name: per_group(name, value, optimizer) for name, value in given.items()}
        for number, group in enumerate(optimizer.param_groups if last_epoch == -1 else ()):
            group.update({name: values[number] for name, values in settings.items()})
            group["initial_lr"] = group["max_lr"] / div_factor
            group["min_lr"] = group["initial_lr"] / final_div_factor
        super().__init__(optimizer, last_epoch)

    # Subclasses override these three by their names in PyTorch.
    @staticmethod
    def _annealing_cos(start: Any, end: Any, pct: float) -> Any:
        return end + (start - end) * _fall(pct)

    @staticmethod
    def _annealing_linear(start: Any, end: Any, pct: float) -> Any:
        return end + (start - end) * (1 - pct)

    def _anneal_func(self, start: Any, end: Any, pct: float) -> Any:
        return (self._annealing_cos if self._anneal_func_type == "cos" else self._annealing_linear)(start, end, pct)

    def _advance(self, group: Group) -> Any:
        """Set the group's momentum, and return its rate."""
        *earlier, _ = ends = [phase["end_step"] for phase in self._schedule_phases]
        number = sum(self.last_epoch > end for end in earlier)
        phase, first = self._schedule_phases[number], [0, *ends][number]
        progress = (self.last_epoch - first) / (phase["end_step"] - first)

        def between(setting: str) -> Any:
            return self._anneal_func(group[phase[f"start_{setting}"]], group[phase[f"end_{setting}"]], progress)

        if self.cycle_momentum:
            _set_momentum(group, between("momentum"))
        return between("lr")

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Files of format 1 list the corners between the phases, as `_turns`."""
        state = dict(state_dict)
        if "_turns" in state:
            state["_schedule_phases"] = _phases(map(_Corner._make, state.pop("_turns")))
        super().load_state_dict(state)

    __setstate__ = load_state_dict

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
        base_lrs = per_group("base_lr", base_lr, optimizer)
        if last_epoch == -1:
            self._set_rates(base_lrs)
        self.max_lrs, self.cycle_momentum = per_group("max_lr", max_lr, optimizer), cycle_momentum
        self.base_momentums = per_group("base_momentum", base_momentum, optimizer)
        self.max_momentums = per_group("max_momentum", max_momentum, optimizer)
        self.total_size = step_size_up + (step_size_up if step_size_down is None else step_size_down)
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self._scale_fn_custom, self.scale_mode = mode, gamma, scale_fn, scale_mode
        self._init_scale_fn()
        self.use_beta1 = "betas" in optimizer.defaults
        for number, group in enumerate(optimizer.param_groups if cycle_momentum and last_epoch == -1 else ()):
            group.update(max_momentum=self.max_momentums[number], base_momentum=self.base_momentums[number])
        super().__init__(optimizer, last_epoch)
        self.base_lrs = base_lrs  # not the `initial_lr` that an earlier scheduler may have set

    # A pickled schedule refers to these three by their names in PyTorch.
    @staticmethod
    def _triangular_scale_fn(cycle: float) -> float:
        return 1.0

    @staticmethod
    def _triangular2_scale_fn(cycle: float) -> float:
        return 0.5 ** (cycle - 1)

    @staticmethod
    def _exp_range_scale_fn(gamma: float, step: float) -> float:
        return gamma**step

    def _init_scale_fn(self) -> None:
        if self._scale_fn_custom is None:
            scale, by_step = getattr(self, f"_{self.mode}_scale_fn"), self.mode == "exp_range"
            self._scale_fn_ref = functools.partial(scale, self.gamma) if by_step else scale
            self.scale_mode = "iterations" if by_step else "cycle"

    def scale_fn(self, x: float) -> float:
        """The height of a cycle, or of a step, as a share of the distance between the bounds."""
        return (self._scale_fn_custom or self._scale_fn_ref)(x)

    def _height(self) -> float:
        cycles, steps = divmod(self.last_epoch, self.total_size)
        place = steps / self.total_size
        height = place / self.step_ratio if place <= self.step_ratio else (1 - place) / (1 - self.step_ratio)
        return height * self.scale_fn(cycles + 1 if self.scale_mode == "cycle" else self.last_epoch)

    def get_lr(self) -> list[Any]:
        height, groups = self._height(), self.optimizer.param_groups
        if self.cycle_momentum:
            for group, low, high in zip(groups, self.base_momentums, self.max_momentums, strict=True):
                _set_momentum(group, high - (high - low) * height)
        return [low + (high - low) * height for low, high in zip(self.base_lrs, self.max_lrs, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        """A function is not saved, but the attributes of a callable object are."""
        scale = self._scale_fn_custom
        saved = None if scale is None or isinstance(scale, FunctionType) else dict(getattr(scale, "__dict__", {}))
        return {k: x for k, x in super().state_dict().items() if k != "_scale_fn_ref"} | {"_scale_fn_custom": saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"_scale_fn_custom": self._scale_fn_custom})
        if attributes := state_dict.get("_scale_fn_custom"):
            vars(self._scale_fn_custom).update(attributes)
        self._init_scale_fn()


def _set_momentum(group: Group, momentum: float) -> None:
    group.update({"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum})
