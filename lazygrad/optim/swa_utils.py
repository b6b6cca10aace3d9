"""Running averages of a model's weights."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from typing import Any

from lazygrad.autograd.grad_mode import no_grad
from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.execution import realize
from lazygrad.nn.modules.batchnorm import _BatchNorm
from lazygrad.nn.modules.module import Module
from lazygrad.ops.creation import tensor
from lazygrad.optim.lr_scheduler.base import LRScheduler, per_group
from lazygrad.optim.optimizer import Optimizer
from lazygrad.tensors.state import overwrite
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn",
    "update_bn",
]  # fmt: skip

Average = Callable[[Any, Any, Any], Any]


def get_swa_avg_fn() -> Average:
    return lambda mean, new, count: mean + (new - mean) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    if not 0 <= decay <= 1:
        raise ValueError(f"Invalid decay {decay}: it must be between 0 and 1")
    return lambda mean, new, count: decay * mean + (1 - decay) * new


def _for_lists(average: Average) -> Average:
    return lambda means, news, count: overwrite(means, map(average, means, news, [count] * len(means)))


def get_swa_multi_avg_fn() -> Average:
    return _for_lists(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> Average:
    plain = get_ema_avg_fn(decay)

    def average(mean: Tensor, new: Tensor, count: Any) -> Tensor:
        """`lerp` rounds once. In half precision, `decay * mean` would round away most of a small change."""
        return mean.lerp(new, 1 - decay) if mean.dtype.is_inexact else plain(mean, new, count)

    return _for_lists(average)


class AveragedModel(Module):
    def __init__(
        self,
        model: Module,
        device: Any = None,
        avg_fn: Average | None = None,
        multi_avg_fn: Average | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise AssertionError("AveragedModel takes avg_fn or multi_avg_fn, not both")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        means: list[Tensor] = [x.detach() for x in (*self.module.parameters(), *self.module.buffers())]
        news = [
            x.detach().to(mean.device) for x, mean in zip([*model.parameters(), *model.buffers()], means, strict=True)
        ]
        # Those before the split are averaged, and the rest are copied.
        split = 0 if self.n_averaged == 0 else len(means) if self.use_buffers else len(list(model.parameters()))
        average = self.multi_avg_fn or _for_lists(self.avg_fn or get_swa_avg_fn())
        kinds: dict[Any, list[int]] = {}  # by device and dtype, which a `multi_avg_fn` may assume to be uniform
        for i, mean in enumerate(means[:split]):
            kinds.setdefault((mean.device, mean.dtype), []).append(i)
        for (device, _), places in kinds.items():
            average([means[i] for i in places], [news[i] for i in places], self.n_averaged.to(device))
        overwrite(means[split:], news[split:])
        realize(self.n_averaged.add_(1), *means)


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: Any = None) -> None:
    """Give each batch norm the mean of its statistics over the loader's batches."""
    momenta = {layer: layer.momentum for layer in model.modules() if isinstance(layer, _BatchNorm)}
    if not momenta:
        return
    training = model.training
    try:
        for layer in momenta:
            layer.reset_running_stats()
            layer.momentum = None
        for batch in loader:
            x = batch[0] if isinstance(batch, list | tuple) else batch
            model.train()(x if device is None else x.to(device))
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        model.train(training)


class SWALR(LRScheduler):
    """Takes each rate from where it is to `swa_lr`, and keeps it there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: Any,
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        if anneal_strategy not in ("cos", "linear") or not isinstance(anneal_epochs, int) or anneal_epochs < 0:
            raise ValueError(f"SWALR cannot anneal by {anneal_strategy!r} over {anneal_epochs} epochs")
        for group, rate in zip(optimizer.param_groups, per_group("swa_lr", swa_lr, optimizer), strict=True):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    # A pickled schedule refers to these two by their names in PyTorch.
    @staticmethod
    def _linear_anneal(done: float) -> float:
        return done

    @staticmethod
    def _cosine_anneal(done: float) -> float:
        return (1 - math.cos(math.pi * done)) / 2

    @property
    def anneal_func(self) -> Callable[[float], float]:
        return self._cosine_anneal if self._anneal_strategy == "cos" else self._linear_anneal

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"anneal_func": self.anneal_func}

    def state_dict(self) -> dict[str, Any]:
        return {name: x for name, x in super().state_dict().items() if name != "anneal_func"}

    def _left(self, step: int) -> float:
        return 1 - self.anneal_func(min(max(step / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1)

    def get_lr(self) -> list[Any]:
        refuse_overrides(self, "_get_initial_lr", "_set_anneal_func")
        before, now = self._left(self._step_count - 2), self._left(self._step_count - 1)
        share = now / before if before else 0
        return [group["swa_lr"] + (group["lr"] - group["swa_lr"]) * share for group in self.optimizer.param_groups]
