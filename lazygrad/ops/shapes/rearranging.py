"""Copies that mirror, rotate or repeat the elements."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from lazygrad.core import deferred_checks
from lazygrad.core.arguments import axis, distinct_axes, integers
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.composite import composite
from lazygrad.core.layout.geometry import CHANNELS_LAST
from lazygrad.core.layout.rules.results import rolled_on_cpu
from lazygrad.core.layout.strides import geometry_of, laid_out
from lazygrad.graph import build, dtypes
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Shape, Value, where
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.shapes.broadcasting import expand

__all__ = ["flip", "fliplr", "flipud", "repeat_interleave", "roll", "rot90", "tile", "_RearrangingMethods"]


@composite
def _flip(x: Value, *, dims: tuple[int, ...]) -> Value:
    return build.flip(x, sorted(at for at in distinct_axes(dims, x.ndim) if x.ndim))


def flip(input: Tensor, *which: Any, dims: Sequence[int] | None = None) -> Tensor:
    return _flip(input, dims=integers(*which) if dims is None else integers(dims))


def _flip_one(name: str, x: Tensor, dim: int) -> Tensor:
    if x.ndim <= dim:
        raise RuntimeError(f"{name}: shape {tuple(x.shape)} has no dimension {dim}")
    return flip(x, dim)


def flipud(input: Tensor) -> Tensor:
    return _flip_one("flipud", input, 0)


def fliplr(input: Tensor) -> Tensor:
    return _flip_one("fliplr", input, 1)


@composite
def _rot90(x: Value, *, turns: int, dims: tuple[int, ...]) -> Value:
    if len(dims) != 2 or x.ndim < 2 or not all(-x.ndim <= dim < x.ndim for dim in dims):
        raise RuntimeError(f"dims {dims} are not two dimensions of shape {x.shape}")
    first, second = distinct_axes(dims, x.ndim)
    x = build.flip(x, sorted([(), (second,), (first, second), (first,)][turns]))
    swap = {first: second, second: first} if turns % 2 else {}
    return build.permute(x, [swap.get(at, at) for at in range(x.ndim)])


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    return _rot90(input, turns=k % 4, dims=integers(dims))


def _rolled(x: Value, at: int, shift: Value) -> Value:
    """`x` rolled along axis `at`. `shift` lies between 0 and the length of that axis."""
    source = build.positions(x.shape, at) - shift
    source = where(source < 0, source + x.shape[at], source)
    return build.gather(x, [source if other == at else build.positions(x.shape, other) for other in range(x.ndim)])


@composite
def _roll(x: Value, *shifts: Value, dims: tuple[int, ...]) -> Value:
    def rolled(y: Value, shifts: Sequence[Value]) -> Value:
        if not dims:
            return build.reshape(_rolled(build.reshape(y, [y.numel]), 0, shifts[0]), y.shape)
        for at, shift in zip(dims, shifts, strict=True):
            y = _rolled(y, at, shift)
        return y

    def gradient(g: Value, _: Value, x: Value, *shifts: Value) -> list[Value]:
        extents = [x.shape[at] for at in dims] or [x.numel]
        return [rolled(g, [extent - shift for extent, shift in zip(extents, shifts, strict=True)])]

    return build.with_gradient(rolled(x, shifts), gradient, x, *shifts)


def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] | None = None) -> Tensor:
    steps, over = integers(shifts), () if dims is None else integers(dims)
    if len(steps) != max(len(over), 1):
        raise RuntimeError(f"roll: shifts {steps} and dims {over} must have one length")
    if not input.shape.numel():
        return _roll(input, 0, dims=())  # as in PyTorch, the dimensions of an empty tensor are not checked
    over = tuple(axis(dim, input.ndim) for dim in over)
    extents = [input.shape[at] for at in over] or [input.shape.numel()]
    moves = [step % extent for step, extent in zip(steps, extents, strict=True)]
    rolled = _roll(input, *moves, dims=over)
    if over and input.ndim in CHANNELS_LAST and not input.is_cuda:
        return laid_out(rolled, rolled_on_cpu(geometry_of(input), over, moves))
    return rolled


@composite
def _repeat(x: Value, *, counts: Shape) -> Value:
    if len(counts) < x.ndim or any(count < 0 for count in counts):
        raise RuntimeError(f"shape {x.shape} needs a count of 0 or more for each dimension, but got {counts}")
    pairs = list(zip(counts, (1,) * (len(counts) - x.ndim) + x.shape, strict=True))
    spread = build.reshape(x, [size for _, extent in pairs for size in (1, extent)])
    copies = spread.broadcast_to([size for pair in pairs for size in pair])
    return build.reshape(copies, [count * extent for count, extent in pairs])


def repeat(input: Tensor, *counts: Any, repeats: Sequence[int] | None = None) -> Tensor:
    return _repeat(input, counts=integers(*counts) if repeats is None else integers(repeats))


def tile(input: Tensor, *counts: Any, dims: Sequence[int] | None = None) -> Tensor:
    given = integers(*counts) if dims is None else integers(dims)
    return _repeat(input, counts=(1,) * (input.ndim - len(given)) + given)


def _lined_up(x: Value, dim: int | None) -> tuple[Value, int]:
    if dim is None:
        return build.reshape(x, [x.numel]), 0
    if not x.ndim:
        raise IndexError(f"a 0-dim tensor has no dimension {dim}")
    return x, axis(dim, x.ndim)


@composite
def _repeat_interleave(x: Value, *, count: int, dim: int | None, total: int | None) -> Value:
    x, at = _lined_up(x, dim)
    if count < 0 or total not in (None, x.shape[at] * count):
        raise RuntimeError(f"{x.shape[at]} elements cannot be repeated {count} times to an output_size of {total}")
    copies = build.unsqueeze(x, at + 1).broadcast_to(build.replaced(x.shape, at, x.shape[at], count))
    return build.reshape(copies, build.replaced(x.shape, at, x.shape[at] * count))


@composite
def _run_ends(ends: Value, *, total: int) -> Value:
    """For each of `total` output positions, how many runs of repeats end just before it."""
    marks = build.scatter(build.full([total + 1], 0, ends.dtype), [ends], build.full((), 1, ends.dtype), Op.ADD)
    return build.narrow(marks, 0, 0, total)


def _run_numbers(repeats: Tensor, total: int | None) -> Tensor:
    """Each index `i`, `repeats[i]` times: [2, 0, 1] gives [0, 0, 2]."""
    if repeats.ndim != 1 or repeats.dtype not in (dtypes.int32, dtypes.int64):
        raise RuntimeError(f"repeat_interleave: repeats must be a vector of integers, not {tuple(repeats.shape)}")
    doubt = deferred_checks.check_range(
        repeats, 0, 1 << 62, "repeat_interleave: repeats must not be negative", RuntimeError
    )
    repeats = deferred_checks.depend(repeats, doubt)
    if total is None:
        total = int(deferred_checks.read(repeats.sum()))
    else:
        message = "repeat_interleave: output_size is not the sum of repeats"
        doubt = deferred_checks.check_range(repeats.sum(), total, total + 1, message, RuntimeError)
        repeats = deferred_checks.depend(repeats, doubt)
    return _run_ends(repeats.cumsum(0), total=total).cumsum(0, dtype=repeats.dtype)


@composite
def _repeat_runs(x: Value, numbers: Value, *, dim: int) -> Value:
    shape = build.replaced(x.shape, dim, numbers.numel)
    source = build.reshape(numbers, build.replaced((1,) * x.ndim, dim, numbers.numel))
    return build.gather(x, build.along(source.broadcast_to(shape), dim))


@common_keywords
def repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeat each element. It reads the sum of a tensor of repeats from the device, unless `output_size` gives it."""
    if repeats is None:
        return _run_numbers(input, output_size)
    if not isinstance(repeats, TensorBase):
        return _repeat_interleave(input, count=operator.index(repeats), dim=dim, total=output_size)
    x, at = (input.reshape(-1), 0) if dim is None else (input, axis(dim, input.ndim))
    if tuple(repeats.shape) not in ((), (1,), (x.shape[at],)):
        raise RuntimeError(f"repeat_interleave: repeats of shape {tuple(repeats.shape)} do not fit size {x.shape[at]}")
    return _repeat_runs(x, _run_numbers(expand(repeats, x.shape[at]), output_size), dim=at)  # type: ignore[arg-type]


def reverse(self: Tensor) -> Tensor:
    return flip(self, [0]) if self.ndim else self


class _RearrangingMethods:
    flip = flip
    __reversed__ = reverse
    flipud = flipud
    fliplr = fliplr
    rot90 = rot90
    roll = roll
    repeat = repeat
    tile = tile
    repeat_interleave = repeat_interleave
