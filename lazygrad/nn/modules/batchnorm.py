"""Batch and instance normalization, which can keep running statistics."""

from __future__ import annotations

from typing import Any

from lazygrad.core.deferred_checks import inheriting, open_checks
from lazygrad.graph import dtypes
from lazygrad.nn import functional as F
from lazygrad.nn import init
from lazygrad.nn.modules.members import weight_and_bias
from lazygrad.nn.modules.module import Module
from lazygrad.nn.modules.utils import new_parameter, reset_affine
from lazygrad.ops import creation
from lazygrad.tensors.state import allocate
from lazygrad.tensors.tensor import Tensor

__all__ = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"]


class _NormBase(Module):
    _shown = ("num_features", "eps", "momentum", "affine", "track_running_stats")
    _ranks: tuple[int, ...]
    _version = 2

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name, wanted in (("weight", affine), ("bias", affine and bias)):
            self.register_parameter(name, new_parameter((num_features,), device, dtype) if wanted else None)
        reset_affine(self.weight, self.bias)
        spec = creation.empty(num_features, device=device, dtype=dtype)._spec
        for name, shape, fill, kind in (
            ("running_mean", spec.shape, 0, spec.dtype),
            ("running_var", spec.shape, 1, spec.dtype),
            ("num_batches_tracked", (), 0, dtypes.int64),
        ):
            self.register_buffer(name, allocate(shape, fill, kind, spec.device) if track_running_stats else None)
        if not self._lazygrad_is_built_in:  # a subclass may have first values of its own
            self.reset_parameters()

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            reset_affine(self.running_var, self.running_mean)
            init.zeros_(self.num_batches_tracked)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        reset_affine(self.weight, self.bias)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim not in self._ranks:
            expected = " or ".join(f"{rank}D" for rank in self._ranks)
            raise ValueError(f"{type(self).__name__}: expected {expected} input, but got shape {tuple(input.shape)}")

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        is_old = (local_metadata.get("version") or 1) < 2
        if is_old and self.num_batches_tracked is not None:  # many published checkpoints are older than this counter
            state_dict.setdefault(f"{prefix}num_batches_tracked", self.num_batches_tracked)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)


class _BatchNorm(_NormBase):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, var, momentum = self.running_mean, self.running_var, self.momentum
        if self.training and not self.track_running_stats:
            mean = var = None
        elif self.training and self.num_batches_tracked is not None:
            count = self._count_batch(input)
            if momentum is None:
                momentum = 1 / max(count.item(), 1)
        training = self.training or mean is None
        return F.batch_norm(input, mean, var, *weight_and_bias(self), training, momentum or 0.0, self.eps)

    def _count_batch(self, batch: Tensor) -> Tensor:
        """The new count. Like the statistics, it leaves out a batch that fails a deferred check."""
        count = self.num_batches_tracked
        return count.add_(inheriting(creation.ones_like(count), batch) if open_checks(batch) else 1)


class BatchNorm1d(_BatchNorm):
    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    _ranks = (5,)


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        rank = self._get_no_batch_dim()
        if self.affine and input.shape[-rank] != self.num_features:
            raise ValueError(f"expected {self.num_features} channels, but got shape {tuple(input.shape)}")
        return self._handle_no_batch_input(input) if input.ndim == rank else self._apply_instance_norm(input)

    def _get_no_batch_dim(self) -> int:
        return self._ranks[0]

    def _handle_no_batch_input(self, input: Tensor) -> Tensor:
        return self._apply_instance_norm(input.unsqueeze(0)).squeeze(0)

    def _apply_instance_norm(self, input: Tensor) -> Tensor:
        tensors = (self.running_mean, self.running_var, self.weight, self.bias)
        own_statistics = self.training or not self.track_running_stats
        return F.instance_norm(input, *tensors, own_statistics, self.momentum or 0.0, self.eps)


class InstanceNorm1d(_InstanceNorm):
    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    _ranks = (4, 5)
