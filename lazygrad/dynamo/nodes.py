"""Reads the nodes of an ATen graph: their example values, their arguments and their lines in the program."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch import fx

from lazygrad.engine.record.sites import Site
from lazygrad.engine.record.spec import Spec
from lazygrad.graph import dtypes

_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
DTYPES = {getattr(torch, name): getattr(dtypes, name) for name in _NAMES.split()}
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_FRAME = re.compile(r'File "(.*)", line (\d+)')


class UnsupportedError(NotImplementedError):
    """lazygrad cannot run a call. The message says why."""


def example(node: fx.Node) -> Any:
    """The fake tensor, symbolic number, or list of those that stands for the node's value."""
    return node.meta.get("val")


def hint(number: Any) -> Any:
    """The value that a number had when the graph was traced. To ask adds no guard to the graph."""
    if not isinstance(number, SYMBOLS):
        return number
    if not number.node.has_hint():
        raise UnsupportedError("a size or a number depends on data")
    return number.node.hint


def device_name(device: torch.device) -> str:
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        raise UnsupportedError(f"it is on {device}")
    if device.type == "cpu":
        return "cpu"
    return f"cuda:{torch.cuda.current_device() if device.index is None else device.index}"


def stand_in_spec(x: Any) -> Spec:
    """The type of a tensor, with the sizes that it was traced with."""
    if x.dtype not in DTYPES or x.layout is not torch.strided:
        raise UnsupportedError(f"it has a tensor of {x.dtype} and {x.layout}")
    return Spec.of(list(map(hint, x.shape)), DTYPES[x.dtype], device_name(x.device))


def axis_order(x: Any) -> tuple[int, ...]:
    """A tensor's axes, from the outermost in memory."""
    strides = list(map(hint, x.stride()))
    return tuple(sorted(range(x.ndim), key=lambda axis: (-strides[axis], hint(x.shape[axis]) == 1)))


def is_view(node: fx.Node) -> bool:
    """Whether its result shares memory with its first operand."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return node.target is torch.ops.aten._unsafe_view.default or getattr(node.target, "is_view", False)


def is_arithmetic(node: fx.Node) -> bool:
    """Whether it is Python's arithmetic on sizes."""
    is_python = node.op == "call_function" and not isinstance(node.target, torch._ops.OperatorBase)
    return is_python and all(isinstance(example(x), (*SYMBOLS, int, float)) for x in (node, *node.all_input_nodes))


def site_of(node: fx.Node) -> Site | None:
    """The innermost line outside PyTorch that led to the node."""
    frames = [x for x in _FRAME.findall(node.stack_trace or "") if not x[0].startswith(torch.__path__[0] + "/")]
    if not frames:
        return None
    file, line = frames[-1]
    return site_of.__code__.replace(co_filename=file, co_firstlineno=int(line)), -1  # no instruction: its first line
