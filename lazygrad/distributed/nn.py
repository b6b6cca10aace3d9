"""Collectives that gradients pass through."""

from __future__ import annotations

from typing import Any

from lazygrad import distributed
from lazygrad.autograd import Function
from lazygrad.ops.shapes import stack
from lazygrad.tensors.tensor import Tensor

__all__ = ["all_gather", "all_reduce"]


class _AllReduce(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, op: Any, group: Any) -> Tensor:
        ctx.arguments = op, group
        distributed.all_reduce(result := x.clone(), op, group)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        if ctx.arguments[0] not in (distributed.ReduceOp.SUM, distributed.ReduceOp.AVG):
            raise NotImplementedError(f"all_reduce: op={ctx.arguments[0]} has no gradient")
        return all_reduce(*gradients, *ctx.arguments), None, None


class _AllGather(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> tuple[Tensor, ...]:
        ctx.group = group
        parts = [x.new_empty(x.shape) for _ in range(distributed.get_world_size(group))]
        distributed.all_gather(parts, x, group)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return all_reduce(stack(gradients), group=ctx.group)[distributed.get_rank(ctx.group)], None


def all_reduce(tensor: Tensor, op: Any = distributed.ReduceOp.SUM, group: Any = None) -> Tensor:
    return _AllReduce.apply(tensor, op, group)


def all_gather(tensor: Tensor, group: Any = None) -> tuple[Tensor, ...]:
    return _AllGather.apply(tensor, group)
