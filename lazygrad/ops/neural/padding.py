"""Padding with a constant, or with the tensor's own elements. A negative width cuts instead."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lazygrad.core import autocast
from lazygrad.core.arguments import check_fits, integers
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build
from lazygrad.graph.value import Value

__all__ = ["pad"]


def _cut(x: Value, axis: int, before: int, after: int) -> Value:
    if before >= 0 and after >= 0:
        return x
    length = x.shape[axis] + min(before, 0) + min(after, 0)
    if length < 0:
        raise RuntimeError(f"padding ({before}, {after}) cuts more than all of dimension {axis} of shape {x.shape}")
    return build.narrow(x, axis, max(-before, 0), length)


def _reflection(x: Value, axis: int, width: int, at_end: bool) -> Value:
    if width >= x.shape[axis]:
        raise RuntimeError(f"a reflection of width {width} must be shorter than dimension {axis} of shape {x.shape}")
    return build.flip(build.narrow(x, axis, x.shape[axis] - 1 - width if at_end else 1, width), [axis])


def _replication(x: Value, axis: int, width: int, at_end: bool) -> Value:
    edge = build.narrow(x, axis, x.shape[axis] - 1 if at_end else 0, 1)
    return edge.broadcast_to(build.replaced(x.shape, axis, width))


def _wrapping(x: Value, axis: int, width: int, at_end: bool) -> Value:
    if width > x.shape[axis]:
        raise RuntimeError(f"a width of {width} wraps around dimension {axis} of shape {x.shape} more than once")
    return build.narrow(x, axis, 0 if at_end else x.shape[axis] - width, width)


_BORDERS: dict[str, Callable[[Value, int, int, bool], Value]] = {
    "reflect": _reflection,
    "replicate": _replication,
    "circular": _wrapping,
}


def _bordered(x: Value, axis: int, before: int, after: int, mode: str) -> Value:
    """Circular padding wraps what is left after cutting. The others see the whole axis."""
    if mode == "circular":
        x, before, after = _cut(x, axis, before, after), max(before, 0), max(after, 0)
    start = [_BORDERS[mode](x, axis, before, False)] if before > 0 else []
    end = [_BORDERS[mode](x, axis, after, True)] if after > 0 else []
    return _cut(build.concat([*start, x, *end], axis), axis, before, after)


@composite
def _pad(x: Value, fill: Value | None, *, widths: tuple[int, ...], mode: str) -> Value:
    if len(widths) % 2 or len(widths) > 2 * x.ndim:
        raise RuntimeError(f"padding {widths} must be a pair for each of the last dimensions of shape {x.shape}")
    pairs = list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    axes = list(enumerate(pairs, x.ndim - len(pairs)))
    if mode == "constant":
        for axis, pair in axes:
            x = _cut(x, axis, *pair)
        return build.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], 0 if fill is None else fill)
    if mode not in _BORDERS:
        raise NotImplementedError(f"mode must be 'constant', 'reflect', 'replicate' or 'circular', not {mode!r}")
    if x.ndim - len(pairs) not in (1, 2) or not pairs:
        raise NotImplementedError(f"mode {mode!r} pads all but one or two dimensions, not {len(pairs)} of {x.shape}")
    if 0 in x.shape[-len(pairs) :]:
        raise RuntimeError(f"mode {mode!r} cannot pad an empty dimension of shape {x.shape}")
    for axis, pair in axes:
        x = _bordered(x, axis, *pair, mode)
    return x


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if value and mode != "constant":
        raise RuntimeError(f"pad: mode {mode!r} takes no value")
    if value:
        check_fits("pad", value, input.dtype)
    if mode == "replicate" or (mode == "reflect" and len(pad) < 6):
        (input,) = autocast.widened(input, on="cpu")
    return _pad(input, value, widths=integers(pad), mode=mode)
