"""The strides that PyTorch gives the gradient of each operand, from those of the operands and of the result's gradient.

They follow from the calls that PyTorch's formula makes. An operation that is not in the table follows `_chained` if
it is elementwise. Any other gives row-major gradients. `doubts.py` says where the table does not hold, and
`tests/opinfo/test_layouts.py` compares the rest with PyTorch on the CPU.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import TypeAlias

from lazygrad.core.layout.geometry import Geometry, Strides, dense
from lazygrad.core.layout.rules import einsum, layers
from lazygrad.core.layout.rules.common import NUMBER, channels_last_if, combined, each, fresh
from lazygrad.core.layout.rules.pull import Pull
from lazygrad.core.layout.rules.results import fft_axes, fft_order, is_elementwise
from lazygrad.core.layout.rules.shared_gradients import is_made_complex
from lazygrad.core.layout.unknown import guessed
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.fourier import Signal
from lazygrad.graph.value import Value

# A geometry of another shape than the operand's is summed to that, which makes it row-major. So is None.
# Its strides may be `Unknown`.
Rule: TypeAlias = Callable[[Pull], Geometry | None]


def _by_place(*rules: Rule | None) -> Rule:
    return lambda p: rule(p) if (rule := rules[min(p.place, len(rules) - 1)]) else None


def _chained(p: Pull) -> Geometry:
    """The gradient times a derivative."""
    return combined(p.g, combined(*p.tensors))


def _scaled(p: Pull) -> Geometry:
    return combined(p.g)


def _derivative_first(p: Pull) -> Geometry:
    return combined(combined(*p.tensors), p.g)


def _times_other(p: Pull) -> Geometry:
    return combined(p.g, p.other)


def _copied(x: Geometry) -> Geometry:
    return Geometry(x.shape, x.preserved)


def _like_gradient(p: Pull) -> Geometry:
    return _copied(p.g)


def _like_operand(p: Pull) -> Geometry:
    return _copied(p.x)


def _format_of(*models: Geometry, shape: tuple[int, ...]) -> Geometry:
    return channels_last_if(any(x.looks_channels_last for x in models), shape)


def _operands_format(p: Pull) -> Geometry:
    return _format_of(p.x, shape=p.x.shape)


def _gradients_format(p: Pull) -> Geometry:
    return _format_of(p.g, shape=p.x.shape)


def _spread(p: Pull) -> Geometry:
    return Geometry(p.x.shape, p.kept.broadcast(p.x.shape))


def _real_parts(x: Geometry) -> Geometry:
    return Geometry(x.shape, tuple(2 * step for step in x.strides))


def _turned(x: Geometry) -> Geometry:
    rank = len(x.shape)
    return x.picked([*range(rank - 2), rank - 1, rank - 2])


def _viewed(x: Geometry, shape: tuple[int, ...]) -> Geometry:
    """The result of `reshape`."""
    steps = x.reshaped(shape)
    return fresh(shape) if steps is None else Geometry(shape, steps)


def _of_matrix(x: Geometry) -> Geometry:
    """An operand of `mm` gets a column-major gradient if it is column-major."""
    return x if x.strides == (1, x.shape[0]) else fresh(x.shape)


def _of_folded(x: Geometry, rows: int) -> Geometry:
    """For an operand that is reshaped into a matrix, with so many of its axes as the rows."""
    return _viewed(_of_matrix(_viewed(x, (math.prod(x.shape[:rows]), math.prod(x.shape[rows:])))), x.shape)


def _of_matmul(a: Geometry, b: Geometry, place: int, tracked: Sequence[bool]) -> Geometry | None:
    """PyTorch folds a batch into the rows of one product where it can, and its other products are row-major."""
    if len(a.shape) == len(b.shape) == 3 and a.shape[0] != b.shape[0]:
        for at, x in enumerate((a, b)):
            if x.shape[0] == 1 and tracked[at]:
                matrix = x.picked([1, 2])
                found = _of_matmul(a if at else matrix, matrix if at else b, place, tracked)
                return found.unsqueezed(0) if found and at == place else found
    if max(len(a.shape), len(b.shape)) < 3:
        return _of_matrix((a, b)[place]) if len(b.shape) == 2 == len((a, b)[place].shape) else None
    is_first = len(a.shape) >= len(b.shape)
    large, small = (a, b) if is_first else (_turned(b), _turned(a) if len(a.shape) == 2 else a)
    rows = len(large.shape) - 1
    lies_flat = all(large.strides[i] == large.strides[i + 1] * large.shape[i + 1] for i in range(rows - 1))
    if len(small.shape) > 2 or not (tracked[is_first] or (lies_flat and len(a.shape) != 2)):
        return None
    if place == is_first:
        if len(small.shape) == 1:
            return None
        found = _of_matrix(small)
    else:
        found = _of_folded(large, rows) if len(small.shape) == 2 else fresh(large.shape)
    return found if is_first else _turned(found)


def _matmul(p: Pull) -> Geometry | None:
    return _of_matmul(p.tensors[0], p.tensors[1], p.place, p.call.tracked)


def _linear(p: Pull) -> Geometry | None:
    x, weight, *bias = p.tensors
    if p.place == 2 or len(weight.shape) != 2:
        return None
    if bias and len(x.shape) > 2 and x.is_contiguous and p.place == 0:
        return None
    found = _of_matmul(x, _turned(weight), p.place, p.call.tracked)
    return _turned(found) if found and p.place else found


def _tensordot(p: Pull) -> Geometry:
    rank = len(p.x.shape)
    summed = [dim % rank for dim in p.call.static["right" if p.place else "left"]]
    free = [axis for axis in range(rank) if axis not in summed]
    order = [*summed, *free] if p.place else [*free, *summed]
    found = _of_folded(p.x.picked(order), len(summed if p.place else free))
    return found.picked(map(order.index, range(rank)))


def _einsum(p: Pull) -> Geometry | None:
    if p.forward.static is not None:  # a view, such as a diagonal
        return p.unknown()
    order = einsum.gradient_order(p.call, p.place)
    return None if order is None else Geometry(p.x.shape, dense(p.x.shape, order))


def _convolution(p: Pull) -> Geometry | None:
    x, weight = p.tensors[:2]
    if p.place == 2:
        return None
    if len(x.shape) < len(weight.shape):  # PyTorch adds a batch of one
        batch = p.call._replace(
            spec=Spec.of((1, *p.call.shape), p.call.spec.dtype, p.call.spec.device),
            operands=(x.unsqueezed(0), *p.call.operands[1:]),
        )
        found = _convolution(p._replace(call=batch))
        return found.picked(range(1, len(weight.shape))) if found and p.place == 0 else found
    if len(x.shape) == 3:
        image = _format_of(weight.unsqueezed(2), shape=p.x.unsqueezed(2).shape)
        return image.picked([0, 1, 3])
    return _format_of(x, weight, shape=p.x.shape) if p.y.looks_channels_last else None


def _source(x: Value) -> Value:
    return x if x.op is Op.INPUT or not x.inputs else _source(x.inputs[0])


def _second_convolution(p: Pull) -> Geometry | None:
    """The weight's is a convolution over the batch, transposed. It has gaps if the last window leaves some input."""
    body = p.forward.body
    is_weight = [x.op in (Op.CONV, Op.CONV_INPUT) and _source(x.inputs[1]) is body.inputs[p.place] for x in body.nodes]
    if True not in is_weight:
        return None
    node = body.nodes[is_weight.index(True)]
    image, (stride, padding, dilation, *_) = node if node.op is Op.CONV_INPUT else node.inputs[0], node.attrs[0]
    axes = zip(image.shape[2:], p.x.shape[2:], stride, padding, dilation, strict=True)
    has_gaps = any((n + sum(pads) - gap * (taps - 1) - 1) % step >= gap for n, taps, step, pads, gap in axes)
    found = Geometry(p.x.shape, dense(p.x.shape, [1, 0, *range(2, len(p.x.shape))]))
    return p.unknown(found) if has_gaps else found


def _fft(p: Pull) -> Geometry | None:
    """The opposite transform, cut or padded to the operand's shape. A real operand gets the real parts of that."""
    signal, inverse, axes = p.call.static["signal"], p.call.static["inverse"], fft_axes(p.call)
    shape, is_real, read = p.x.shape, not p.forward.operands[0].dtype.is_complex, [*p.g.shape]
    if signal is Signal.REAL:
        sizes = p.call.static["sizes"]
        read[axes[-1]] = shape[axes[-1]] if sizes is None or sizes[-1] == -1 else sizes[-1]
    elif signal is Signal.HERMITIAN:
        read[axes[-1]] = read[axes[-1]] // 2 + 1
    g = fresh(p.g.shape) if signal is Signal.REAL and tuple(read) != p.g.shape else p.g  # filled up with zeros
    order = fft_order(g, axes, axes[-1:] if signal is Signal.HERMITIAN else [], False)
    is_cut, is_resized = any(map(operator.lt, read, shape)), tuple(read) != shape
    found = fresh(shape) if is_cut else Geometry(shape, dense(shape, order))
    found = _real_parts(found) if is_real and not (is_resized and signal is Signal.REAL) else found
    if g.is_expanded:  # whose axes have no order
        return p.unknown(found)
    if signal is Signal.COMPLEX:  # `fft` makes its operand complex after it has resized it, and `fftn` before
        return p.unknown(found) if is_real and is_resized and len(axes) < 2 else found
    return found if inverse == (signal is Signal.HERMITIAN) else p.unknown(found)  # the others end in a conjugate


def _pool1d(p: Pull) -> Geometry:
    at = len(p.x.shape) - 1
    image = p.x.unsqueezed(at)
    return _format_of(image, shape=image.shape).picked([*range(at), at + 1])


def _pad(p: Pull) -> Geometry | None:
    mode, widths = p.call.static["mode"], p.call.static["widths"]
    if mode != "constant":
        return None if mode == "circular" else _operands_format(p)
    return _copied(Geometry(p.x.shape, p.g.strides)) if min(widths, default=0) >= 0 else _gradients_format(p)


def _attention(p: Pull) -> Geometry | None:
    """The fused kernels put the heads inside the sequence. The plain formula multiplies by the transposed keys."""
    if p.forward.layout is None:  # it was written out by hand
        return None
    if p.place < 3 and layers.is_fused_attention(p.call):
        return Geometry(p.x.shape, dense(p.x.shape, (0, 2, 1, 3)))
    return _turned(fresh(_turned(p.x).shape)) if p.place == 1 else None


def _picked_out(p: Pull) -> Geometry | None:
    """What indexing gives keeps some of the order of `g`, unless it is then summed over one index."""
    is_summed = [len(x.shape) for x in p.tensors[2:]] == [1] and len(p.x.shape) < len(p.g.shape)
    return None if is_summed or p.g.is_in_order else p.unknown()


def _dropout(p: Pull) -> Geometry:
    kept = len(p.x.shape) - p.call.static["shared"]
    return combined(p.g, fresh(p.x.shape[:kept] + (1,) * p.call.static["shared"]) if p.x.shape[kept:] else _copied(p.x))


def _interpolate(p: Pull) -> Geometry | None:
    mode, rank = p.call.static["mode"], len(p.x.shape)
    return None if rank == 5 and mode.startswith("nearest") else _gradients_format(p)


def _rot90(p: Pull) -> Geometry | None:
    if not p.call.static["turns"]:
        return None
    first, second = (dim % len(p.g.shape) for dim in p.call.static["dims"])
    swap = {first: second, second: first} if p.call.static["turns"] % 2 else {}
    return _copied(p.g).picked(swap.get(axis, axis) for axis in range(len(p.g.shape)))


def _power(p: Pull) -> Geometry:
    if p.call.operands[0] is NUMBER:
        return combined(p.g, p.y)
    return combined(p.tensors[1], p.g, p.x) if p.place == 0 and len(p.tensors) > 1 else _chained(p)


def _quotient(p: Pull) -> Geometry:
    if Op.TRUNC in p.forward.structure.ops:
        return _like_gradient(p)
    is_divisor = p.place == 1 or p.call.operands[0] is NUMBER
    return combined(_scaled(p), combined(*p.tensors)) if is_divisor else _times_other(p)


def _negated_first(p: Pull) -> Geometry:
    return combined(_scaled(p), p.y)


def _lerp(p: Pull) -> Geometry:
    start, end, *weight = p.tensors
    return combined(p.g, combined(end, start) if p.place == 2 else combined(*weight or [NUMBER]))


def _extreme(p: Pull) -> Geometry:
    return combined(combined(p.kept, p.totals), combined(p.totals, p.x))


def _cosine_similarity(p: Pull) -> Geometry | None:
    if p.x.shape != p.other.shape:
        return None
    return combined(combined(_spread(p), combined(p.other, p.totals)), p.totals)


def _adaptive_mean(p: Pull) -> Geometry | None:
    if p.g.shape[-2:] != (1, 1):
        return _operands_format(p)
    return None if p.x.looks_channels_last else combined(Geometry(p.x.shape, p.g.broadcast(p.x.shape)), NUMBER)


def _batch_norm(p: Pull) -> Geometry | None:
    return p.y if p.place == 0 else None


RULES: dict[str, Rule | None] = {
    **each("add sub neg deg2rad rad2deg to cast clone flip index_fill fill_masked", _scaled),
    **each("ceil floor round sign trunc floor_divide logsigmoid bernoulli", _like_gradient),
    **each("atanh logaddexp2 fmod remainder local_response_norm normalize renorm", _scaled),
    **each("erf erfc erfinv leaky_relu relu threshold angle sinc binary_cross_entropy_with_logits", _derivative_first),
    **each("clamp clamp_max clamp_min maximum minimum", _derivative_first),
    **each("masked_fill fmax fmin huber_loss mse_loss smooth_l1_loss gaussian_nll_loss", None),
    **each("reciprocal rsqrt", _negated_first),
    **each("xlogy xlog1py", _by_place(None, _times_other)),
    **each("amax amin aminmax", _extreme),
    **each("var std var_mean std_mean", lambda p: combined(combined(p.kept), combined(p.x, p.totals))),
    **each("logsumexp nansum", lambda p: combined(p.kept, p.x)),
    **each("index_copy diagonal_scatter", _by_place(_like_gradient, None)),
    "index_put": _by_place(_like_gradient, _picked_out),
    **each("avg_pool2d max_pool2d adaptive_max_pool2d max_pool3d", _operands_format),
    **each("avg_pool1d max_pool1d adaptive_avg_pool1d adaptive_max_pool1d", _pool1d),
    **each("pixel_shuffle pixel_unshuffle", _gradients_format),
    **each("batch_norm batch_norm_eval", _batch_norm),
    **{f"conv{kind}{rank}d": _convolution for kind in ("", "_transpose") for rank in (1, 2, 3)},
    **{f"conv{kind}{rank}d_grad": _second_convolution for kind in ("", "_transpose") for rank in (1, 2, 3)},
    "fft": _fft,
    "prelu": _by_place(lambda p: combined(combined(p.x), p.g), None),
    "where": lambda p: combined(p.tensors[0], p.g),
    "mul": _times_other,
    "div": _quotient,
    "atan2": lambda p: combined(_times_other(p), fresh(p.g.shape)),
    "hypot": lambda p: combined(p.g, p.x),
    "logaddexp": lambda p: combined(p.g, combined(p.other, p.x)),
    "copysign": _by_place(_chained, None),
    "addcmul": _by_place(_scaled, lambda p: combined(p.g, combined(p.tensors[3 - p.place]))),
    "addcdiv": _by_place(_scaled, lambda p: combined(p.g, _copied(p.tensors[2])), _negated_first),
    "lerp": _lerp,
    "l1_loss": lambda p: _chained(p) if p.g.shape else None,
    "cosine_similarity": _cosine_similarity,
    "nanmean": lambda p: combined(combined(p.kept, p.totals), p.x),
    "prod": lambda p: combined(p.kept, combined(p.totals, p.x)),
    "adaptive_avg_pool2d": _adaptive_mean,
    "overwrite": _by_place(lambda p: None if len(p.tensors) > 1 else _like_gradient(p), _scaled),
    "pow": _power,
    "mean": lambda p: combined(_spread(p), NUMBER),
    "vector_norm": lambda p: combined(p.kept, combined(p.x, p.totals)),
    "dropout": _dropout,
    "interpolate": _interpolate,
    "group_norm": _by_place(_operands_format, None),
    "rms_norm": lambda p: combined(p.g, fresh((*p.g.shape[:-1], 1))),
    **each("take masked_select binary_cross_entropy", _like_operand),
    "polygamma": _chained,
    "write": _by_place(lambda p: p.x if p.x.is_dense else None, None),
    "mm": lambda p: _of_matrix(p.x),
    "addmm": _by_place(_scaled, lambda p: _of_matrix(p.x)),
    **each("baddbmm addmv", _by_place(_scaled, None)),
    "matmul": _matmul,
    "linear": _linear,
    "tensordot": _tensordot,
    "einsum": _einsum,
    "attention": _attention,
    "pad": _pad,
    "roll": lambda p: p.unknown() if p.g.looks_channels_last else None,
    "rot90": _rot90,
}


def rule_for(forward: TracedOp) -> Rule | None:
    if forward.name in RULES:
        return RULES[forward.name]
    if forward.static is not None or not is_elementwise(forward):
        return None
    # An operand that only the rule for a gradient reads may have any shape.
    shape, operands = forward.specs[0].shape[::-1], forward.operands
    pairs = (pair for x in operands for pair in zip_longest(x.shape[::-1], shape, fillvalue=1))
    return _chained if all(own in (1, whole) for own, whole in pairs) else None


def strides_for(rule: Rule, pull: Pull) -> Strides | None:
    """A real operand of a complex operation gets the real parts of what the rule gives."""
    found = rule(pull)
    is_reciprocal = pull.forward.name == "div" and pull.call.operands[0] is NUMBER  # which is real, and then multiplied
    if found is not None and is_made_complex(pull.forward, pull.place) and not (rule is _fft or is_reciprocal):
        found = _real_parts(found)
        if pull.forward.name not in ("mul", "div"):
            found = found._replace(strides=guessed(found.strides))
    return found.strides if found is not None and found.shape == pull.x.shape else None
