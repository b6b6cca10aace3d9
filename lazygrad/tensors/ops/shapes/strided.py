"""Views that are given by strides, changes of a tensor's size or storage, and positions as coordinates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lazygrad.graph import build
from lazygrad.graph.value import Value
from lazygrad.tensors.base import mode
from lazygrad.tensors.ops.arguments import integers
from lazygrad.tensors.ops.shapes.joining import cat
from lazygrad.tensors.views import share, view

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor


@view
def _as_strided(line: Value, *, shape: tuple[int, ...], steps: tuple[int, ...], start: int) -> Value:
    """Each dimension is a window that slides along what is left of the line."""
    if 0 in shape:
        return build.reshape(build.narrow(line, 0, 0, 0), shape)
    x = build.narrow(line, 0, start, _reach(shape, steps))
    for extent, step in zip(shape, steps, strict=True):
        x = build.window(x, 0, extent, 1, step) if step and extent > 1 else build.unsqueeze(x, x.ndim)
    return build.reshape(x, x.shape[1:]).broadcast_to(shape)


def _reach(shape: Sequence[int], steps: Sequence[int]) -> int:
    return 1 + sum((extent - 1) * step for extent, step in zip(shape, steps, strict=True))


def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """The strides are those that `stride()` reports. The result must lie inside `input`."""
    shape, steps, start = integers(size), integers(stride), storage_offset or 0
    if len(shape) != len(steps) or min([*shape, *steps, start]) < 0:
        raise RuntimeError(f"as_strided: size {shape}, stride {steps} and offset {start} do not describe a tensor")
    ordered = input.permute(sorted(range(input.ndim), key=input.stride, reverse=True))
    if 0 not in shape and start + _reach(shape, steps) > input.numel() and not input._chain:
        raise RuntimeError(
            f"as_strided: size {shape} and stride {steps} are out of bounds for {input.numel()} elements"
        )
    if storage_offset is not None and input.numel() != input._cell.value.spec.shape.numel():
        raise NotImplementedError("as_strided: `storage_offset` is not supported for a part of another tensor")
    if math.prod(shape) == 1 and not start and input.numel():
        return input[(0,) * input.ndim].reshape(shape)
    if not ordered.is_contiguous() or (0 not in shape and start + _reach(shape, steps) > input.numel()):
        raise NotImplementedError("as_strided: an `input` with gaps, or a result that reaches outside it")
    return _as_strided(ordered.view(-1), shape=shape, steps=steps, start=start)


def resize_(self: Tensor, *size: Any, memory_format: Any = None) -> Tensor:
    """A tensor that grows gets storage of its own, with zeros after its elements."""
    shape = integers(*size)
    if shape == self.shape:
        return self
    if self.requires_grad:
        raise RuntimeError("cannot resize variables that require grad")
    if min(shape, default=0) < 0:
        raise RuntimeError(f"resize_: Trying to create tensor with negative dimension {min(shape)}")
    if not self.is_contiguous():
        raise NotImplementedError("resize_: a tensor that is not contiguous")
    line, more = self.detach().view(-1), math.prod(shape) - self.numel()
    share(self, (cat([line, line.new_zeros(more)]) if more > 0 else line[: math.prod(shape)]).view(shape))
    return self


def resize_as_(self: Tensor, the_template: Tensor, *, memory_format: Any = None) -> Tensor:
    return resize_(self, the_template.shape)


def set_(self: Tensor, source: Tensor | None = None, *layout: Any, **named: Any) -> Tensor:
    """Take the storage of another tensor, or an empty one."""
    if layout or named:
        raise NotImplementedError("set_: `storage_offset`, `size` and `stride` are not supported")
    source = self.new_empty(0) if source is None else source
    if mode.grad and (self.requires_grad or source.requires_grad):
        raise RuntimeError("set_ cannot be differentiated: call it under no_grad")
    if (source.dtype, source.device) != (self.dtype, self.device):
        raise RuntimeError(f"set_: expected {self.dtype} on {self.device}, not {source.dtype} on {source.device}")
    share(self, source)
    return self


def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    sizes = integers(shape)
    if indices.dtype.rank != 1:
        raise TypeError(f"unravel_index: the indices must be integers, not {indices.dtype.name}")
    return tuple(indices.long() // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes))
