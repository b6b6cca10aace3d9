"""The strides that PyTorch gives the result of each operation, from those of its operands.

An operation that is not in the table follows the elementwise rule if it is made of elementwise primitives alone.
Any other gives row-major results. `tests/opinfo/test_strides.py` compares the table with PyTorch on the CPU.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from lazygrad.core.layout import geometry
from lazygrad.core.layout.geometry import Geometry, Strides
from lazygrad.core.layout.rules import layers
from lazygrad.core.layout.rules.common import NUMBER, Result, Rule, channels_last_if, combined, each, fresh, like_input
from lazygrad.core.layout.rules.einsum import einsum
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph import dtypes
from lazygrad.graph.build import replaced
from lazygrad.graph.ops import ELEMENTWISE, Op
from lazygrad.graph.routines.fourier import Signal


def _promoted(y: Result) -> list[Geometry | None]:
    """The operands. On a CPU, PyTorch first copies those that lack the common dtype, which closes their gaps."""
    if y.is_cuda:
        return [*y.operands]
    common = y.spec.dtype
    if common is dtypes.bool:
        common = functools.reduce(dtypes.promote_types, [x.dtype for x in y.kinds if _has_axes(x)], common)
    return [
        Geometry(x.shape, x.preserved) if x and _has_axes(kind) and kind.dtype is not common else x
        for x, kind in zip(y.operands, y.kinds, strict=True)
    ]


def _has_axes(kind: object) -> bool:
    return isinstance(kind, Spec) and bool(kind.shape)


def _elementwise(y: Result) -> Strides:
    """A call over many tensors, as clipping is, may have operands with more axes than one of its results."""
    tensors = [x for x in _promoted(y) if x is not None and x is not NUMBER]
    return geometry.elementwise(y.shape, [x for x in tensors if len(x.shape) <= len(y.shape)])


def _arithmetic(y: Result) -> Strides:
    """PyTorch turns a number among the two operands into a tensor, which shows in the axes of one element."""
    return geometry.elementwise(y.shape, [x for x in _promoted(y)[:2] if x is not None])


def row_major_result(y: Result) -> None:
    """As no rule, but the call keeps its static arguments, which the rules for its gradients read."""


def _power(y: Result) -> Strides | None:
    return None if y.operands[0] is NUMBER else _elementwise(y)


def _where(y: Result) -> Strides:
    return geometry.elementwise(y.shape, [x for x in (y.input, *_promoted(y)[1:]) if x is not None])


def _joined(parts: list[Geometry], shape: tuple[int, ...]) -> Geometry:
    return channels_last_if(all(x.looks_channels_last for x in parts), shape)


def _stack(y: Result) -> Strides:
    """A view of the concatenation, where there is one."""
    at, part = y.static["dim"] % len(y.shape), y.input.shape
    if at < len(part):
        steps = _joined(y.tensors, replaced(part, at, part[at] * len(y.tensors))).reshaped(y.shape)
        if steps is not None:
            return steps
    return _joined([x.unsqueezed(at) for x in y.tensors], y.shape).strides


def _roll(y: Result) -> Strides | None:
    return like_input(y) if 0 in y.shape else None


def rolled_on_cpu(x: Geometry, dims: Sequence[int], shifts: Sequence[int]) -> Strides:
    """PyTorch joins two parts along each axis. No rule can say so, since it sees no shifts."""
    for at, shift in zip(dims, shifts, strict=True):
        x = _joined([Geometry(replaced(x.shape, at, n), x.strides) for n in (shift, x.shape[at] - shift)], x.shape)
    return x.strides


def _rot90(y: Result) -> Strides | None:
    if not y.static["turns"]:
        return None
    first, second = (dim % len(y.shape) for dim in y.static["dims"])
    swap = {first: second, second: first} if y.static["turns"] % 2 else {}
    return tuple(y.input.preserved[swap.get(axis, axis)] for axis in range(len(y.shape)))


def _index(y: Result) -> Strides:
    """Elementwise over the indices, and over the input with their axes in place of those that they index."""
    x, given = y.input, {axis: index for axis, index in enumerate(y.operands[1:]) if index is not None}
    rest = x.picked(axis for axis in range(len(x.shape)) if axis not in given)
    before = min(given) if max(given) - min(given) < len(given) else 0
    width, after = len(y.shape) - len(rest.shape), len(rest.shape) - before
    common = y.shape[before : before + width]
    source = Geometry(y.shape, (*rest.strides[:before], *(0,) * width, *rest.strides[before:]))
    shape = (*(1,) * before, *common, *(1,) * after)
    spread = [Geometry(common, index.broadcast(common)).reshaped(shape) for index in given.values()]
    return geometry.elementwise(y.shape, [source, *(Geometry(shape, steps) for steps in spread if steps)])


def _diff(y: Result) -> Strides | None:
    if not y.static["n"]:
        return like_input(y)
    x = y.input if len(y.tensors) == 1 else _joined(y.tensors, y.shape)
    return combined(Geometry(y.shape, x.strides)).strides


def _gru(y: Result) -> Strides | None:
    """On the CPU its last step starts from the old state."""
    return None if y.is_cuda else combined(y.tensors[-1], fresh(y.shape)).strides


def _kron(y: Result) -> Strides | None:
    factors = []
    for place, x in enumerate(y.tensors):
        sizes = (1,) * (len(y.shape) - len(x.shape)) + x.shape
        shape = tuple(n for size in sizes for n in ((1, size) if place else (size, 1)))
        factors.append(Geometry(shape, x.reshaped(shape) or geometry.row_major(shape)))
    return combined(*factors).reshaped(y.shape)


def _quantile(y: Result) -> Strides | None:
    has_several = len(y.tensors) > 1 and y.tensors[1].shape
    return geometry.dense(y.shape, [*range(1, len(y.shape)), 0]) if has_several else None


def fft_axes(y: Result) -> list[int]:
    rank, sizes, dims = len(y.shape), y.static["sizes"], y.static["dims"]
    return [dim % rank for dim in (range(rank)[0 if sizes is None else rank - len(sizes) :] if dims is None else dims)]


def fft_order(x: Geometry, axes: Sequence[int], halved: Sequence[int], goes_first: bool) -> list[int]:
    """The transformed axes lie innermost, and each group keeps the input's order. A halved axis is at one end."""
    return sorted(x.order, key=lambda axis: (axis in axes, (axis in halved) != goes_first))


def _fft(y: Result) -> Strides:
    axes, signal = fft_axes(y), y.static["signal"]
    halved, goes_first = [] if signal is Signal.COMPLEX else axes[-1:], signal is Signal.REAL and y.static["inverse"]
    return geometry.dense(y.shape, fft_order(y.input, axes, halved, goes_first))


RULES: dict[str, Rule | None] = {
    **layers.RULES,
    **each("add sub mul div floor_divide remainder fmod eq ne lt le gt ge copysign xlogy xlog1py", _arithmetic),
    **each("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", _arithmetic),
    **each("to cast clone flip sort argsort index_put index_fill fill_masked", like_input),
    **each("deg2rad rad2deg nan_to_num depend", like_input),
    **each("masked_fill contiguous copy overwrite view_dtype", None),
    **each("cumprod cumsum diag diag_embed scatter_reduce tensordot", row_major_result),
    "where": _where,
    "cat": lambda y: _joined(y.tensors, y.shape).strides,
    "stack": _stack,
    "roll": _roll,
    "rot90": _rot90,
    "index": _index,
    "nonzero": lambda y: (1, max(y.shape[0], 1)),
    "diff": _diff,
    "einsum": einsum,
    "fft": _fft,
    "pow": _power,
    "gru": _gru,
    "kron": _kron,
    "ldexp": lambda y: combined(y.input, fresh(y.tensors[-1].shape)).strides,
    "quantile": _quantile,
}

# The rules that can give other strides than row-major to the result of row-major operands.
REORDERING = frozenset({"einsum", "fft", "nonzero", "quantile", "rot90"})
REORDERING_ON_CUDA = REORDERING | {"attention"}
DEPENDING_ON_HISTORY = frozenset({"attention", "max_pool1d"})

KEEPING_ORDER = frozenset({_elementwise, _arithmetic, _power, _where, like_input})  # these hold for a whole batch too

_ELEMENTWISE = ELEMENTWISE | {Op.INPUT, Op.CONST, Op.BROADCAST, Op.COMPLEX, Op.REAL, Op.IMAG, Op.CONJ}


def rule_for(traced_op: TracedOp) -> Rule | None:
    if traced_op.name in RULES:
        return RULES[traced_op.name]
    return _elementwise if is_elementwise(traced_op) else None


def is_elementwise(traced_op: TracedOp) -> bool:
    return traced_op.arity > 0 and traced_op.structure.ops <= _ELEMENTWISE
