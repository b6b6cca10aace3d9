"""The collectives on tensors. They are recorded like any other call, and write their results in place."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

from lazygrad.core.layout.strides import repeats_elements
from lazygrad.core.tracer import is_tracing
from lazygrad.distributed.subgroups import checked_root, for_members
from lazygrad.engine.record import effects
from lazygrad.ops.collectives import exchange
from lazygrad.ops.shapes import cat
from lazygrad.runtime.distributed.group import ProcessGroup, job
from lazygrad.tensors.state import overwrite
from lazygrad.tensors.tensor import Tensor

Group = ProcessGroup | None


class ReduceOp(enum.Enum):
    SUM = enum.auto()
    AVG = enum.auto()
    PRODUCT = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    BAND = enum.auto()
    BOR = enum.auto()
    BXOR = enum.auto()


class Work:
    """What `async_op=True` returns. A result can be used without waiting, since its readers come after it anyway."""

    def wait(self, timeout: Any = None) -> bool:
        """Launch the pending collectives. As on any GPU, the device may not have finished when it returns."""
        if timeout:
            raise NotImplementedError("Work.wait: timeout is not supported. Give one to init_process_group.")
        if not is_tracing():
            effects.launch_pending()
        return True

    def is_completed(self) -> bool:
        """Always true, since it waits. Otherwise a program that polls would never launch the collective."""
        return self.wait()


@for_members
def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False) -> Work | None:
    """Combine the tensors of all ranks, and give each the result."""
    check_tensors("all_reduce", group, [tensor])
    overwrite([tensor], exchange("all_reduce", [tensor], group=group, combine=_combination("all_reduce", op, tensor)))
    return Work() if async_op else None


@for_members
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Combine the tensors of all ranks on rank `dst`. Those of the others stay as they are."""
    check_tensors("reduce", group, [tensor])
    root = checked_root("reduce", "dst", dst, group_dst, group)
    results = exchange("reduce", [tensor], group=group, combine=_combination("reduce", op, tensor), root=root)
    if job.group(group).rank() == root:
        overwrite([tensor], results)
    return Work() if async_op else None


@for_members
def broadcast(
    tensor: Tensor, src: int | None = None, group: Group = None, async_op: bool = False, group_src: int | None = None
) -> Work | None:
    """Give every rank the tensor of rank `src`."""
    check_tensors("broadcast", group, [tensor])
    root = checked_root("broadcast", "src", src, group_src, group)
    overwrite([tensor], exchange("broadcast", [tensor], group=group, root=root))
    return Work() if async_op else None


@for_members
def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False) -> Work | None:
    """Fill the list with the tensor of each rank."""
    check_list("all_gather", "tensor_list", tensor_list, group)
    check_tensors("all_gather", group, tensor_list, [tensor])
    _check_sizes("all_gather", tensor_list, tensor, 1)
    (whole,) = exchange("all_gather", [tensor], [(len(tensor_list), tensor.numel())], group)
    overwrite(tensor_list, [row.reshape(x.shape) for row, x in zip(whole.unbind(), tensor_list, strict=True)])
    return Work() if async_op else None


@for_members
def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """Fill the output with the inputs of all ranks, one after another."""
    check_tensors("all_gather_into_tensor", group, [output_tensor], [input_tensor])
    _check_sizes("all_gather_into_tensor", [output_tensor], input_tensor, job.group(group).size())
    overwrite([output_tensor], exchange("all_gather", [input_tensor], [output_tensor.shape], group))
    return Work() if async_op else None


@for_members
def reduce_scatter(
    output: Tensor, input_list: list[Tensor], op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Give rank `n` the combination of item `n` of every rank's list."""
    check_list("reduce_scatter", "input_list", input_list, group)
    check_tensors("reduce_scatter", group, [output], input_list)
    _check_sizes("reduce_scatter", input_list, output, 1)
    return reduce_scatter_tensor(output, cat([x.detach().reshape(-1) for x in input_list]), op, group, async_op)


@for_members
def reduce_scatter_tensor(
    output: Tensor, input: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Combine the inputs of all ranks, and give rank `n` part `n` of the result."""
    check_tensors("reduce_scatter_tensor", group, [output], [input])
    _check_sizes("reduce_scatter_tensor", [input], output, job.group(group).size())
    combine = _combination("reduce_scatter", op, input)
    overwrite([output], exchange("reduce_scatter", [input], [output.shape], group, combine=combine))
    return Work() if async_op else None


def check_tensors(name: str, group: Group, written: Sequence[Tensor], read: Sequence[Tensor] = ()) -> None:
    job.group(group)
    tensors = [*written, *read]
    for x in tensors:
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} takes tensors, not {type(x).__name__}")
        if x.dtype is not tensors[0].dtype:
            raise TypeError(f"{name}: the tensors must have one dtype, not {tensors[0].dtype} and {x.dtype}")
        if x._spec.device != tensors[0]._spec.device:
            raise ValueError(f"{name}: the tensors must be on one device, not {tensors[0].device} and {x.device}")
    if any(x._chain and repeats_elements(x) for x in written):
        raise RuntimeError(f"{name}: several elements of an expanded tensor share one place; clone it")


def check_list(name: str, argument: str, tensors: Any, group: Group) -> None:
    if not isinstance(tensors, list | tuple):
        raise TypeError(f"{name}: {argument} must be a list of tensors, not {type(tensors).__name__}")
    if len(tensors) != (size := job.group(group).size()):
        raise ValueError(f"{name}: {argument} has {len(tensors)} tensors, and there are {size} ranks")


def _check_sizes(name: str, wholes: Sequence[Tensor], part: Tensor, times: int) -> None:
    for whole in wholes:
        if whole.numel() != times * part.numel():
            raise ValueError(
                f"{name}: beside a tensor of shape {tuple(part.shape)} it needs one of {times * part.numel()} "
                f"elements, not of shape {tuple(whole.shape)}"
            )


def _combination(name: str, op: ReduceOp, x: Tensor) -> str:
    if not isinstance(op, ReduceOp):
        raise TypeError(f"{name}: op must be a ReduceOp, not {op!r}")
    is_bitwise = op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
    if is_bitwise if x.dtype.is_floating_point else op is ReduceOp.AVG:
        raise RuntimeError(f"{name}: ReduceOp.{op.name} does not take {x.dtype.name}")
    return op.name
