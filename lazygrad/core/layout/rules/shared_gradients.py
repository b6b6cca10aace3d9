"""Where PyTorch's gradient for an operand shares memory with the gradient of the result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from lazygrad.core.base import Tensor
from lazygrad.core.layout.rules.doubts import CONVOLUTIONS, origin
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.dtypes import Number

# Where a gradient here only rearranges the result's, PyTorch's is a view of that for views and for these operations.
# It copies for the rest, even if there is nothing to compute, as for a mean over one element.
_MOVING = frozenset(["cat", "einsum", "reshape", "stack", "sum"])
# Those that pass the gradient on as it is. For an operand that was broadcast, even by an axis of one element, they sum.
_PASSING_ON = frozenset(
    ["add", "addcdiv", "addcmul", "addmm", "addmv", "baddbmm", "clone", "complex", "contiguous", "copy", "depend"]
    + ["diff", "expand", "fmod", "identity", "index_add", "index_put", "overwrite", "remainder", "repeat", "scatter"]
    + ["sub", "to"]
)
# The views whose gradient PyTorch writes into zeros, even if they show all of their operand.
_PICKING = frozenset(["as_strided", "diagonal", "narrow", "select", "unfold"])


def may_be_view(forward: TracedOp, shape: tuple[int, ...]) -> bool:
    """Whether PyTorch's gradient for an operand of that shape is a view of the result's, if it can be one."""
    if forward.unbatched is not None:
        return forward.unbatched.name == "expand" or may_be_view(forward.unbatched, shape[1:])
    name = forward.name.rpartition("batched_")[2]
    if name != forward.name and name in _MAY_SHARE_IN_BATCHES:
        return False
    if name in _PASSING_ON:
        return shape == tuple(forward.specs[0].shape) and bool(shape or name != "expand")
    if name == "slice" and forward.static is not None:
        pattern = forward.static["pattern"]  # PyTorch skips each `:` but that of `x[:]`
        return pattern != ("keep",) and all(item in ("new", "keep") for item in pattern)
    is_derived = name.endswith(("_grad", "_tangent"))
    return name in _MOVING or is_derived or (forward.static is not None and name not in _PICKING)


def passes_on(forward: TracedOp, numbers: Sequence[Number]) -> bool:
    """Whether PyTorch's gradient is the result's own, though lazygrad's multiplies it by one or adds zeros."""
    name = forward.name.rpartition("batched_")[2]
    return name == "frac" or (name == "add" and forward.arity == 2 and numbers == (1,))


Formula: TypeAlias = Callable[["Tensor"], "Tensor"]  # a view of the result's gradient


def _itself(g: Tensor) -> Tensor:
    return g


def _of_scalar(forward: TracedOp, place: int) -> Formula | None:
    return _itself if not forward.specs[0].shape and _is_like_result(forward, place) else None


def _of_scan(forward: TracedOp, place: int) -> Formula | None:
    shape = forward.specs[0].shape or (1,)
    return _itself if shape[forward.layout.static["dim"]] == 1 and _is_like_result(forward, place) else None


def _is_like_result(forward: TracedOp, place: int) -> bool:
    return forward.operands[place] is forward.specs[0]


def _diagonal(forward: TracedOp, place: int) -> Formula | None:
    static = forward.layout.static
    is_embedding = len(forward.specs[0].shape) > len(forward.operands[0].shape)
    return (lambda g: g.diagonal(static["offset"], *static.get("dims", (0, 1)))) if is_embedding else None


def _block(forward: TracedOp, place: int) -> Formula | None:
    *before, x = forward.operands[: place + 1]
    top, left = (sum((1, 1, *y.shape)[axis] for y in before) for axis in (-2, -1))
    is_view = len(x.shape) == 2 and x.dtype is forward.specs[0].dtype
    rows, columns = (1, 1, *x.shape)[-2:]
    return (lambda g: g[top : top + rows, left : left + columns]) if is_view else None


def _whole_slice(forward: TracedOp, place: int) -> Formula | None:
    """Among several subscripts, PyTorch skips one such as `0:` as it does `:`."""
    item = forward
    while item.unbatched is not None:
        item = item.unbatched
    pattern, shape = item.static["pattern"] if item.static else (), tuple(forward.operands[0].shape)
    is_whole = len(pattern) > 1 and "pick" not in pattern and forward.specs[0].shape.numel() == math.prod(shape) > 0
    return (lambda g: g.view(shape)) if is_whole and not may_be_view(forward, shape) else None


def is_made_complex(forward: TracedOp, place: int) -> bool:
    """Whether the operand has the dtype of the parts of a complex result."""
    old, new = forward.operands[place].dtype, forward.specs[0].dtype
    return new.is_complex and new.to_real() is old


def _real_part(forward: TracedOp, place: int) -> Formula | None:
    return (lambda g: g.real) if is_made_complex(forward, place) else None


def _of_term(forward: TracedOp, place: int) -> Formula | None:
    has_alpha = forward.arity + len(forward.changing) > 2
    return None if has_alpha or forward.operands[place].shape != forward.specs[0].shape else _real_part(forward, place)


def _scatter_reduce(forward: TracedOp, place: int) -> Formula | None:
    static = forward.layout.static
    return _itself if place == 0 and static["reduce"] == "sum" and static["include_self"] else None


# By operand, the view that PyTorch's gradient is, where lazygrad's own formula computes it.
_FORMULAS: dict[str, Callable[[TracedOp, int], Formula | None]] = {
    **dict.fromkeys(["logcumsumexp", "prod"], _of_scalar),
    **dict.fromkeys(["cumprod", "cumsum"], _of_scan),
    **dict.fromkeys(["diag", "diag_embed"], _diagonal),
    "add": _of_term,
    "block_diag": _block,
    "scatter_reduce": _scatter_reduce,
    "slice": _whole_slice,
    "to": _real_part,
}


def formula_for(forward: TracedOp, place: int) -> Formula | None:
    name = forward.name.rpartition("batched_")[2]
    holds = name == forward.name or name in ("slice", "to")  # those two do for a batch too
    return _FORMULAS[name](forward, place) if holds and name in _FORMULAS else None


def _is_addend(at: int) -> Callable[[TracedOp, int], bool]:
    """For a term at that place, such as a bias: whether it is as large as the result, so that nothing is summed."""
    return lambda call, place: place == at and call.operands[at].shape.numel() == call.specs[0].shape.numel()


# By operand: whether PyTorch's gradient may or may not share memory, for all that the shapes tell.
_MAY_SHARE: dict[str, Callable[[TracedOp, int], bool]] = {
    "bilinear": _is_addend(3),
    "block_diag": lambda call, place: call.operands[place].shape in ((), (1,)),
    "diff": lambda call, place: call.arity > 1,
    "linear": _is_addend(2),
    "repeat_interleave": lambda call, place: call.operands[0].shape.numel() == call.specs[0].shape.numel(),
}
_MAY_SHARE_IN_BATCHES: dict[str, Callable[[TracedOp, int], bool]] = {
    **_MAY_SHARE,
    **dict.fromkeys(["addmm", "addmv", "baddbmm", "index_add", "scatter_reduce"], _is_addend(0)),
    **dict.fromkeys([*CONVOLUTIONS.split(), "layer_norm"], _is_addend(2)),
    **dict.fromkeys(["block_diag", "diag", "diag_embed"], lambda call, place: True),
}


def may_share(forward: TracedOp, place: int, is_strided: bool) -> bool:
    """`is_strided` says whether any operand is a view, or not row-major."""
    if forward.name == "linear" and not (is_strided and _is_like_result(forward, place)):
        return False  # PyTorch has a matrix of one row, or makes one, and sums over that
    name, is_batched, is_gradient = origin(forward)
    if name in ("add", "sub", "cat", "stack") and not is_gradient and is_made_complex(forward, place):
        return name in ("cat", "stack") or _is_addend(place)(forward, place)  # it may get the real parts as a view
    table = _MAY_SHARE_IN_BATCHES if is_batched else _MAY_SHARE
    return not is_gradient and name in table and table[name](forward, place)
