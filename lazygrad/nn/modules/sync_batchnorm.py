"""Batch normalization over the batches of all ranks."""

from __future__ import annotations

from typing import Any

from lazygrad.autograd import Function, no_grad
from lazygrad.nn.modules.batchnorm import _BatchNorm
from lazygrad.nn.modules.module import Module
from lazygrad.ops.collectives import exchange
from lazygrad.ops.shapes import cat
from lazygrad.runtime.distributed.group import job
from lazygrad.tensors.tensor import Tensor

__all__ = ["SyncBatchNorm"]


class _SumOverRanks(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return exchange("all_reduce", [x], group=group, combine="SUM")[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return _SumOverRanks.apply(*gradients, ctx.group), None


class SyncBatchNorm(_BatchNorm):
    _ranks = (2, 3, 4, 5)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and job.current is not None and job.group(self.process_group).size() > 1):
            return super().forward(input)
        self._check_input_dim(input)
        x = (input.float() if input.dtype.is_half else input).movedim(1, -1)
        rows = x.flatten(0, -2)
        totals = _SumOverRanks.apply(cat([rows.sum(0), x.new_full((1,), len(rows))]), self.process_group)
        mean, count = totals[:-1] / totals[-1], totals[-1]
        squares = _SumOverRanks.apply((rows - mean).square().sum(0), self.process_group)
        if self.track_running_stats:
            self._track(mean, squares / (count - 1))
        y = (x - mean) * (squares / count + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        return (y if self.bias is None else y + self.bias).movedim(-1, 1).to(input.dtype)

    @no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        steps = self._count_batch(mean)
        for kept, new in ((self.running_mean, mean), (self.running_var, variance)):
            kept.add_((new - kept) * (1 / steps if self.momentum is None else self.momentum))

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Any = None) -> Module:
        """The module with each batch norm replaced by one that has the same tensors."""
        result = module
        if isinstance(module, _BatchNorm):
            settings = (module.eps, module.momentum, module.affine, module.track_running_stats)
            result = cls(module.num_features, *settings, process_group).train(module.training)
            result._parameters.update(module._parameters)
            result._buffers.update(module._buffers)
        for name, child in module.named_children():
            result.add_module(name, cls.convert_sync_batchnorm(child, process_group))
        return result
