"""What all schedulers share, and those that combine others."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.core.tracer import Watched
from lazygrad.optim.optimizer import Optimizer
from lazygrad.optim.traced import repeated
from lazygrad.tensors.tensor import Tensor


def _copied(rate: Any) -> Any:
    return rate.clone() if isinstance(rate, Tensor) else rate


def per_group(name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    """A setting that is given once, or once for each parameter group."""
    count = len(optimizer.param_groups)
    if isinstance(value, list | tuple) and len(value) != count:
        raise ValueError(f"expected {count} values for {name}, one for each parameter group, but got {len(value)}")
    return list(value) if isinstance(value, list | tuple) else [value] * count


class LRScheduler(Watched):
    """Subclasses define `get_lr`, which gives each group's rate for step number `last_epoch`."""

    _is_initial = False  # during the step that the constructor takes
    _get_lr_called_within_step = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for number, group in enumerate(optimizer.param_groups):
            if last_epoch == -1:
                group.setdefault("initial_lr", _copied(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(f"param_groups[{number}] has no 'initial_lr' to resume from: load the optimizer first")
        self.base_lrs = [_copied(group["initial_lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._initial_step()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "step" in vars(cls):
            cls.step = repeated(cls.step)  # type: ignore[method-assign]

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(optimizer).__name__} is not an Optimizer")
        self.optimizer = optimizer
        self._last_lr = self._rates()

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def _take_over(self) -> None:
        """Begin at step 0, after another scheduler has set the rates."""
        self._update_lr(0)

    def _rewind(self) -> None:
        """Undo the count of the constructor's step, for a scheduler that has not started yet."""
        self.last_epoch -= 1

    def _rates(self) -> list[Any]:
        return [_copied(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Sequence[Any]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            if isinstance(group["lr"], Tensor):  # filled in place, since the program may hold it
                group["lr"].fill_(rate.reshape(()) if isinstance(rate, Tensor) else rate)
            else:
                group["lr"] = rate
        self._last_lr = self._rates()

    def get_lr(self) -> list[Any]:
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr")

    def get_last_lr(self) -> list[Any]:
        return self._last_lr

    @repeated
    def step(self, epoch: Any = None) -> None:
        """Advance by one step, or jump to `epoch`, which PyTorch has deprecated."""
        self._step_count += 1
        self._update_lr(epoch)

    def _update_lr(self, epoch: Any = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._update_rates(self.get_lr if epoch is None else self._get_closed_form_lr)

    def _update_rates(self, get_rates: Callable[[], list[Any]]) -> None:
        """Set the rates from `get_rates`. Users' schedulers read the flag to warn of a `get_lr` outside `step`."""
        self._get_lr_called_within_step = True
        try:
            self._set_rates(get_rates())
        finally:
            self._get_lr_called_within_step = False

    def _get_closed_form_lr(self) -> list[Any]:
        """The rates at `last_epoch`, whatever they were before."""
        return self.get_lr()

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)


class _Combination(LRScheduler):
    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None) -> None:
        if not schedulers:
            raise ValueError(f"{type(self).__name__} needs at least one scheduler")
        self._attach(optimizer or schedulers[0].optimizer)
        for scheduler in schedulers:
            if not hasattr(scheduler, "_step_count"):
                raise ValueError(f"{type(self).__name__} cannot drive {type(scheduler).__name__}")
            if scheduler.optimizer is not self.optimizer:
                raise ValueError(f"the schedulers of a {type(self).__name__} must all have the same optimizer")
        self._schedulers, self._step_count = list(schedulers), 0

    def _rewind(self) -> None:
        for scheduler in self._schedulers:
            scheduler._rewind()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [x.state_dict() for x in self._schedulers]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"_schedulers": self._schedulers})
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler.load_state_dict(state)


class SequentialLR(_Combination):
    """At each milestone the next scheduler takes over: from the initial rates, if it has a closed form."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        super().__init__(schedulers, optimizer)
        refuse_overrides(self, "recursive_undo")
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(
                f"{len(schedulers)} schedulers need {len(schedulers) - 1} milestones, not {len(milestones)}"
            )
        self._milestones, self.last_epoch = list(milestones), last_epoch + 1
        self._set_rates([group["initial_lr"] for group in optimizer.param_groups])
        self._rewind()
        schedulers[bisect_right(self._milestones, 0)]._initial_step()
        self._last_lr = self._rates()

    def _take_over(self) -> None:
        self.last_epoch = 0
        self._schedulers[bisect_right(self._milestones, 0)]._take_over()

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        scheduler = self._schedulers[bisect_right(self._milestones, self.last_epoch)]
        if self.last_epoch in self._milestones:
            scheduler._take_over()
        else:
            scheduler.step()
        self._last_lr = self._rates()


class ChainedScheduler(_Combination):
    """Steps all of its schedulers, in order."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(schedulers, optimizer)

    def _take_over(self) -> None:
        self._set_rates([group["initial_lr"] for group in self.optimizer.param_groups])
        for scheduler in self._schedulers:
            scheduler.last_epoch = -1
            scheduler._initial_step()

    def step(self) -> None:  # type: ignore[override]
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._rates()
