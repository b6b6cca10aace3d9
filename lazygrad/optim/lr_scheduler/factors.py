"""Schedulers that multiply the rates. Most start from the current ones, so that several can act together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

from lazygrad.optim.lr_scheduler.base import LRScheduler, per_group
from lazygrad.optim.optimizer import Optimizer


class _Multiplying(LRScheduler):
    def _factor(self, epoch: int) -> float:
        """The ratio of this step's rate to the one before."""
        raise NotImplementedError

    def _total_factor(self, epoch: Any) -> float:
        """The ratio of a step's rate to the base rate."""
        raise NotImplementedError

    def _get_closed_form_lr(self) -> list[Any]:
        return [base * self._total_factor(self.last_epoch) for base in self.base_lrs]

    def get_lr(self) -> list[Any]:
        factor = self._factor(self.last_epoch)
        return [rate * factor for rate in self._rates()]


class StepLR(_Multiplying):
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma if epoch and epoch % self.step_size == 0 else 1

    def _total_factor(self, epoch: Any) -> float:
        return self.gamma ** (epoch // self.step_size)


class MultiStepLR(_Multiplying):
    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.gamma ** self.milestones.get(epoch, 0)

    def _total_factor(self, epoch: Any) -> float:
        return self.gamma ** sum(count for milestone, count in self.milestones.items() if milestone <= epoch)


class ExponentialLR(_Multiplying):
    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return 1 if self._is_initial else self.gamma

    def _total_factor(self, epoch: Any) -> float:
        return self.gamma**epoch


class ConstantLR(_Multiplying):
    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        if not 0 <= factor <= 1:
            raise ValueError(f"factor must be between 0 and 1, not {factor}")
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.factor if epoch == 0 else 1 / self.factor if epoch == self.total_iters else 1

    def _total_factor(self, epoch: Any) -> float:
        return self.factor if epoch < self.total_iters else 1


class LinearLR(_Multiplying):
    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(f"need 0 < start_factor <= 1 and 0 <= end_factor <= 1, not {start_factor}, {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        if epoch == 0:
            return self.start_factor
        if self._is_initial or epoch > self.total_iters:
            return 1
        slope = (self.end_factor - self.start_factor) / self.total_iters
        return max(1 + slope / (self.start_factor + slope * (epoch - 1)), 0)

    def _total_factor(self, epoch: Any) -> float:
        return self.start_factor + (self.end_factor - self.start_factor) * min(epoch / self.total_iters, 1)


class PolynomialLR(_Multiplying):
    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        left = self.total_iters - epoch
        return 1 if self._is_initial or left < 0 else (left / (left + 1)) ** self.power

    def _total_factor(self, epoch: Any) -> float:
        return (1 - min(epoch / self.total_iters, 1)) ** self.power


class _ByFunction(LRScheduler):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = per_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def _times_functions(self, rates: list[Any]) -> list[Any]:
        return [rate * function(self.last_epoch) for rate, function in zip(rates, self.lr_lambdas, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        """Functions are not saved, but the attributes of callable objects are."""
        saved = [None if isinstance(f, FunctionType) else dict(getattr(f, "__dict__", {})) for f in self.lr_lambdas]
        return super().state_dict() | {"lr_lambdas": saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"lr_lambdas": self.lr_lambdas})
        for function, attributes in zip(self.lr_lambdas, state_dict["lr_lambdas"], strict=True):
            if attributes:
                vars(function).update(attributes)


class LambdaLR(_ByFunction):
    """The initial rate, times a function of the step's number."""

    def get_lr(self) -> list[Any]:
        return self._times_functions(self.base_lrs)


class MultiplicativeLR(_ByFunction):
    """The previous rate, times a function of the step's number."""

    def get_lr(self) -> list[Any]:
        return self._rates() if self._is_initial else self._times_functions(self._rates())
