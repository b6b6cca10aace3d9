"""Scales the loss so that float16 gradients do not underflow, and skips the steps in which they overflow."""

from __future__ import annotations

import functools
import math
import operator
import warnings
from collections.abc import Iterable
from typing import Any

from lazygrad.core.aliasing.refusals import refusable
from lazygrad.core.base import wrap
from lazygrad.core.composite import composite
from lazygrad.core.deferred_checks import open_checks
from lazygrad.core.device import cuda_count
from lazygrad.core.gradients.shards import Distributed, is_shard, local_part, whole_shapes
from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.core.tracer import Watched, current_tracer
from lazygrad.engine.record import checks
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.ops.collectives import exchange
from lazygrad.optim.fused import FusedOptimizer
from lazygrad.optim.hooks import step_hooks
from lazygrad.optim.optimizer import Optimizer
from lazygrad.runtime.backends import default_device_name
from lazygrad.tensors.state import allocate, by_device, overwrite
from lazygrad.tensors.tensor import Tensor


@composite
def _unscale(scale: Value, *gradients: Value) -> tuple[Value, ...]:
    """A flag for whether any gradient is not finite, followed by each gradient divided by the scale."""
    inverse = 1 / scale
    # x - x is 0, but NaN where x is infinite or NaN.
    probes = [build.reduce(g.wide() - g.wide(), Op.ADD, range(g.ndim)) for g in gradients]
    overflow = m.isnan(functools.reduce(operator.add, probes))
    return overflow, *((g.wide() * inverse).to(g.dtype) for g in gradients)


@composite
def _update_scale(
    scale: Value, streak: Value, overflow: Value, growth: Value, backoff: Value, interval: Value
) -> tuple[Value, Value]:
    due, grown = streak + 1 >= interval, scale * growth
    new_scale = where(overflow, scale * backoff, where(due & (grown < math.inf), grown, scale))
    return new_scale, where(overflow | due, 0, streak + 1)


def _is_observed(optimizer: Optimizer) -> bool:
    """Whether a hook or a wrapper sees each `step`, so that the host must not call one that is to be skipped.

    PyTorch calls the `step` of a fused optimizer whatever the gradients are.
    """
    if not ("step" in vars(optimizer) or any(step_hooks(optimizer))) or optimizer.defaults.get("fused"):
        return False
    current_tracer().give_up("a hook or a wrapper must not hear of a step that is skipped")
    return True


def _unless_failed(new: Tensor, old: Tensor) -> Tensor:
    """The scaler's next state. As a buffer does, it stays readable after a bad batch, so later steps go on."""
    return wrap(refusable(new._value(), old._value(), is_state=True))


def _any(flags: Iterable[Tensor], device: Any) -> Tensor:
    return functools.reduce(operator.or_, (flag.to(device) for flag in flags))


class GradScaler(Watched):
    """The scale lives on the device of the first loss. lazygrad's optimizers wait for it only to make their state."""

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and device == "cuda" and not cuda_count() and default_device_name() == "cpu":
            warnings.warn('GradScaler is disabled, since there is no GPU. Pass "cpu" to use it there.', stacklevel=2)
            enabled = False
        if enabled and not backoff_factor < 1 < growth_factor:
            raise AssertionError(
                f"need backoff_factor < 1 < growth_factor, but got {backoff_factor} and {growth_factor}"
            )
        self._enabled = enabled
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._growth_interval = growth_interval
        self._initial = (init_scale, 0)
        self._state: tuple[Tensor, Tensor] | None = None  # the scale, and the steps since it last changed
        self._overflows: dict[int, Tensor | None] = {}  # of each optimizer whose gradients have been unscaled
        self._stepped: set[int] = set()

    def _guarded_tables(self) -> Iterable[Any]:
        return self._overflows, self._stepped

    def _start(self, device: str) -> tuple[Tensor, Tensor]:
        scale, streak = self._initial
        self._state = allocate((), scale, dtypes.float32, device), allocate((), streak, dtypes.int32, device)
        return self._state

    def _started(self, caller: str) -> tuple[Tensor, Tensor]:
        if self._state is None:
            raise AssertionError(f"GradScaler.{caller} was called before any loss was scaled")
        return self._state

    def scale(self, outputs: Any) -> Any:
        """A tensor, or each tensor of an iterable, times the scale."""
        if not self._enabled:
            return outputs
        if self._overflows and checks.active:
            self._forget_failed_batch()
        if isinstance(outputs, Tensor):
            device = outputs._spec.device
            return outputs * (self._state or self._start(device))[0].to(device)
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"scale takes a tensor or an iterable of tensors, not {type(outputs).__name__}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def _forget_failed_batch(self) -> None:
        """Forget the step of a batch whose error the program has caught. PyTorch raises before such a step begins."""
        for key, flag in [*self._overflows.items()]:
            if flag is not None and any(x.check.is_seen for x in open_checks(flag) or ()):
                del self._overflows[key]
                self._stepped.discard(key)

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the optimizer's gradients by the scale, so that they can be clipped or inspected before `step`."""
        if not self._enabled:
            return
        refuse_overrides(self, "_unscale_grads_", "_get_scale_async", "_lazy_init_scale_growth_tracker")
        scale = self._started("unscale_")[0]
        if id(optimizer) in self._overflows:
            earlier = "step" if id(optimizer) in self._stepped else "unscale_"
            raise RuntimeError(f"{earlier}() has already been called on this optimizer since the last update()")
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        parameters = list(map(local_part, parameters)) if Distributed.is_in_use else parameters
        gradients = [p._grad for p in parameters if p._grad is not None]
        if any(g.dtype is dtypes.float16 for g in gradients):
            raise ValueError("Attempting to unscale FP16 gradients: keep the parameters in float32")
        flags = []
        for device, batch in by_device(gradients).items():
            flag, *unscaled = _unscale(scale.to(device), *batch)
            overwrite(batch, unscaled)
            flags.append(flag)
        if flags and whole_shapes and any(map(is_shard, parameters)):
            flags = exchange("all_reduce", [_any(flags, scale.device)], combine="MAX", purpose="a GradScaler")
        self._overflows[id(optimizer)] = _any(flags, scale.device) if flags else None

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """`optimizer.step()`, unless a gradient is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        refuse_overrides(self, "_maybe_opt_step")
        if "closure" in kwargs:
            raise RuntimeError("GradScaler.step does not take a closure")
        if id(optimizer) in self._stepped or id(optimizer) not in self._overflows:
            self.unscale_(optimizer)
        overflow = self._overflows[id(optimizer)]
        if overflow is None:
            raise AssertionError("GradScaler.step: none of the optimizer's parameters has a gradient")
        self._stepped.add(id(optimizer))
        if not isinstance(optimizer, FusedOptimizer) or not optimizer._skips_on_device() or _is_observed(optimizer):
            return None if overflow.item() else optimizer.step(*args, **kwargs)
        return optimizer._step_unless(overflow, *args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End a step: lower the scale after an overflow, and raise it after `growth_interval` steps without one."""
        if not self._enabled:
            return
        scale, streak = self._started("update")
        if new_scale is not None:
            overwrite([scale], [new_scale.to(scale.device).reshape(()) if isinstance(new_scale, Tensor) else new_scale])
        elif flags := [flag for flag in self._overflows.values() if flag is not None]:
            settings = (self._growth_factor, self._backoff_factor, self._growth_interval)
            new = _update_scale(scale, streak, _any(flags, scale.device), *settings)
            overwrite([scale, streak], map(_unless_failed, new, (scale, streak)) if checks.active else new)
        else:
            raise AssertionError("GradScaler.update was called with no step since the last update")
        self._overflows.clear()
        self._stepped.clear()

    def _numbers(self) -> tuple[Any, ...]:
        return self._initial if self._state is None else tuple(x.item() for x in self._state)

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return self._numbers()[0] if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._growth_factor = new_factor

    def get_backoff_factor(self) -> float:
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._backoff_factor = new_factor

    def get_growth_interval(self) -> int:
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._growth_interval = new_interval

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        scale, streak = self._numbers()
        return {
            "scale": scale,
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "_growth_tracker": streak,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("the state dict is empty: it may have been saved from a disabled GradScaler")
        self._growth_factor, self._backoff_factor = state_dict["growth_factor"], state_dict["backoff_factor"]
        self._growth_interval = state_dict["growth_interval"]
        self._initial = (state_dict["scale"], state_dict["_growth_tracker"])
        if self._state is not None:
            self._start(self._state[0]._spec.device)
