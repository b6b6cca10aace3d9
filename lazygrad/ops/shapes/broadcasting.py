"""Views that repeat elements by broadcasting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.aliasing.views import view
from lazygrad.core.arguments import check_tensors, integers
from lazygrad.core.base import Tensor
from lazygrad.core.conversion import unchanged
from lazygrad.engine.record.spec import Size
from lazygrad.graph import build, value
from lazygrad.graph.value import Shape, Value

__all__ = ["broadcast_shapes", "broadcast_tensors", "broadcast_to", "meshgrid", "_BroadcastingMethods"]


@view
def _expand(x: Value, *, shape: Shape) -> Value:
    lead = len(shape) - x.ndim
    if lead < 0 or any(extent < (0 if at < lead else -1) for at, extent in enumerate(shape)):
        raise RuntimeError(f"shape {x.shape} cannot be expanded to {shape}")
    wanted = [x.shape[at - lead] if extent == -1 else extent for at, extent in enumerate(shape)]
    return build.reshape(x, (1,) * lead + x.shape).broadcast_to(wanted)


def expand(input: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    return _expand(input, shape=integers(*sizes) if size is None else integers(size))


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    return _expand(input, shape=tuple(other.shape))


def broadcast_shapes(*shapes: int | Sequence[int]) -> Size:
    given = [integers(shape) for shape in shapes]
    if any(extent < 0 for shape in given for extent in shape):
        raise ValueError(f"broadcast_shapes: shapes {given} have a negative size")
    return Size(value.broadcast_shapes(*given))


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = value.broadcast_shapes(*(tuple(x.shape) for x in tensors))
    return tuple(unchanged(x) if x.shape == shape else _expand(x, shape=shape) for x in tensors)


@view
def _meshgrid(x: Value, *, shape: Shape, dim: int) -> Value:
    return build.reshape(x, build.replaced((1,) * len(shape), dim, shape[dim])).broadcast_to(shape)


def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    lines = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors
    check_tensors("meshgrid", *lines)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f'meshgrid: indexing must be "ij" or "xy", not {indexing!r}')
    if not lines or any(x.ndim > 1 for x in lines):
        raise RuntimeError(f"meshgrid: expected scalars or vectors, but got shapes {[tuple(x.shape) for x in lines]}")
    if len(kinds := {(x.dtype.name, x._spec.device) for x in lines}) > 1:
        raise RuntimeError(f"meshgrid: expected one dtype and one device, but got {sorted(kinds)}")
    order = list(range(len(lines)))
    if indexing == "xy":
        order[:2] = order[:2][::-1]
    shape = tuple(lines[at].shape.numel() for at in order)
    return tuple(_meshgrid(x, shape=shape, dim=at) for x, at in zip(lines, order, strict=True))


broadcast_to = expand


class _BroadcastingMethods:
    expand = broadcast_to = expand
    expand_as = expand_as
