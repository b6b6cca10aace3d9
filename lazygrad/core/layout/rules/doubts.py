"""Where no rule gives PyTorch's strides for a gradient or for a result of `vmap`, so that they count as unknown.

A tensor is *in order* if its strides fall from the first axis to the last, as those of a slice of a row-major tensor
do. `tests/opinfo/test_layouts.py` checks that all strides which these tables leave known are PyTorch's.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from lazygrad.core.layout.rules.einsum import sums_an_axis_alone
from lazygrad.core.layout.rules.results import row_major_result
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.ops import Op

Table: TypeAlias = Mapping[str, Callable[[TracedOp], bool]]  # by operation, which of its calls are meant

CONVOLUTIONS = " ".join(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))


class Origin(NamedTuple):
    """The operation that a traced one is derived from, and how."""

    name: str
    is_batched: bool
    is_gradient: bool


def origin(traced_op: TracedOp) -> Origin:
    name = traced_op.name.rpartition("batched_")[2]
    return Origin(name.partition("_grad")[0], name != traced_op.name, "_grad" in name)


def _all_calls(names: str) -> dict[str, Callable[[TracedOp], bool]]:
    return dict.fromkeys(names.split(), lambda _: True)


def _has(table: Table, traced_op: TracedOp) -> bool:
    """A derived operation has lost the arguments that a test would read, and counts as meant."""
    name = origin(traced_op).name
    return name in table and (name != traced_op.name or table[name](traced_op))


def _has_thin_axis(traced_op: TracedOp) -> bool:
    return any(1 in x.shape for x in traced_op.operands)


def _has_indices_apart(traced_op: TracedOp) -> bool:
    indexed = [axis for axis, kind in enumerate(traced_op.layout.kinds[1:]) if kind is not None]
    return indexed[-1] - indexed[0] >= len(indexed)


_GRADIENTS: Table = {
    **_all_calls("polar quantile"),
    "attention": lambda call: any(len(x.shape) < 3 or 0 in x.shape for x in call.operands[:3]),
    "einsum": lambda call: call.static is None and sums_an_axis_alone(call.layout.static["equation"]),
    "tensordot": _has_thin_axis,
}
_GRADIENTS_OUT_OF_ORDER: Table = {
    **_all_calls("""
        adaptive_avg_pool1d aminmax binary_cross_entropy cdist conv_transpose3d
        cosine_embedding_loss hinge_embedding_loss inner kl_div ldexp margin_ranking_loss masked_select mvlgamma
        nextafter pairwise_distance poisson_nll_loss prod scatter_reduce soft_cross_entropy triplet_margin_loss
    """),
    "binary_cross_entropy_with_logits": lambda call: call.arity > 2,
    "rms_norm": lambda call: call.arity > 1 or len(call.layout.static["shape"]) > 1,
    "interpolate": lambda call: call.layout.static["mode"] in ("area", "bicubic"),
    "vector_norm": lambda call: Op.SQRT not in call.structure.ops,  # all but the Euclidean norm
}
_RECORDED_GRADIENTS_OUT_OF_ORDER = _all_calls("group_norm logit")  # PyTorch has other formulas for `create_graph`

# Second gradients, gradients under `vmap` and those of its results are unknown out of order, and these always.
# So is the gradient of any tangent.
_SECOND_GRADIENTS = _all_calls(f"""
    {CONVOLUTIONS} addmm addmv attention baddbmm bmm einsum fft linear matmul mm mv tensordot
""")
_GRADIENTS_UNDER_VMAP: Table = {
    **_all_calls(f"""
        {CONVOLUTIONS} addmv attention batch_norm batch_norm_eval einsum embedding fft grid_sample index_copy
        index_fill matmul mv tensordot
    """),
    "repeat": lambda call: 0 in call.specs[0].shape,
}
_GRADIENTS_OF_BATCHES: Table = {**_GRADIENTS_UNDER_VMAP, **_all_calls("addmm as_strided linear mm rot90")}


class Seeding(NamedTuple):
    """How a gradient is asked for."""

    is_for_bias: bool  # whether, of several results, only the last has a gradient
    vmaps: int  # how many are running
    of_seed: int  # how many of those give the first result's gradient items
    of_operands: tuple[int, ...]  # the same for each operand, or 0 if the gradient does not read it


class Asked(NamedTuple):
    """The gradient of one operand, and the layouts that it comes from."""

    call: TracedOp
    place: int
    how: Seeding
    is_row_major: tuple[bool, ...]  # for each operand and then for each result's gradient
    in_order: bool  # whether all of those are


def _of_samples(asked: Asked) -> bool:
    """PyTorch folds the items into the outermost axis of each gradient, unless the weight has some."""
    how, (x, weight) = asked.how, asked.call.operands[:2]
    of_input, of_weight = how.of_operands[:2]
    has_groups = x.shape[1 - len(weight.shape)] != weight.shape[1]
    is_folded = how.of_seed == how.vmaps > 0 == of_weight and (of_input == how.vmaps or not has_groups)
    return is_folded and all(asked.is_row_major)


def _of_rows(asked: Asked) -> bool:
    return asked.how.of_seed == asked.how.of_operands[0] == asked.how.vmaps > 0 and all(asked.is_row_major)


def _of_products(asked: Asked) -> bool:
    """Each is a product that lies as its operand does, unless only the gradient of the bias is differentiated."""
    call, how = asked.call, asked.how
    is_spread = how.is_for_bias and call.name.count("_grad") == 1
    has_products = not {Op.CONTRACT, Op.CONV, Op.CONV_INPUT, Op.CONV_WEIGHT}.isdisjoint(call.structure.ops)
    return has_products and not (is_spread or how.vmaps) and asked.in_order and asked.is_row_major[asked.place]


def _of_factors(asked: Asked) -> bool:
    """The items lie outermost, except in the product of a matrix and a batch of vectors."""
    how, ranks = asked.how, [len(x.shape) for x in asked.call.operands]
    if ranks == [2, 2] and not any(how.of_operands):
        return how.of_seed == how.vmaps > 0 and asked.is_row_major[-1]
    is_of_vectors = ranks[asked.place] == 1 and ranks not in ([1, 1], [1, 2])
    return how.of_seed == how.vmaps == 1 and all(asked.is_row_major) and not is_of_vectors


def _of_parameters(asked: Asked) -> bool:
    """Those of a layer's parameters for each sample are sums or products, however the samples lie."""
    how = asked.how
    is_per_sample = how.of_seed == how.vmaps == 1 and how.of_operands[0] == 1 > how.of_operands[1]
    is_new = asked.place == 1 or (asked.place == 2 and len(asked.call.operands[0].shape) > 1)
    return is_new and is_per_sample and asked.is_row_major[asked.place]


# The usual cases among those above, which are known all the same.
USUAL_GRADIENTS: Mapping[str, Callable[[Asked], bool]] = {
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _of_samples),
    **{f"{name}_grad": _of_products for name in CONVOLUTIONS.split()},
    **{"linear" + order * "_grad": _of_products for order in range(1, 6)},
    "embedding": _of_rows,
    "linear": _of_parameters,
    "matmul": _of_factors,
}

# The results of calls under `vmap`. Out of order, so is each whose rule does not hold for a whole batch.
_BATCHES: Table = {
    **_all_calls("addmv fft grid_sample index_fill quantile"),
    **{f"conv_transpose{rank}d": lambda call: call.layout.static["groups"] > 1 for rank in (1, 2, 3)},
    "batch_norm_eval": lambda call: call.specs[0].shape[1] == 1,
    "index": _has_indices_apart,
}
_BATCHES_OUT_OF_ORDER = _all_calls("""
    addmm airy_ai baddbmm binary_cross_entropy cosine_embedding_loss cross_entropy igamma isclose layer_norm linear
    log_ndtr matmul nll_loss outer polygamma polynomial zeta
""")


def is_gradient_known(forward: TracedOp, in_order: bool, under_vmap: bool, is_recorded: bool) -> bool:
    """`in_order` is about the operands and the gradients of the results."""
    _, is_batched, is_gradient = origin(forward)
    if "_tangent" in forward.name or (not in_order and (is_batched or is_gradient or under_vmap)):
        return False
    tables = (
        (_GRADIENTS, True),
        (_GRADIENTS_OUT_OF_ORDER, not in_order),
        (_RECORDED_GRADIENTS_OUT_OF_ORDER, is_recorded and not in_order),
        (_SECOND_GRADIENTS, is_gradient),
        (_GRADIENTS_UNDER_VMAP, under_vmap),
        (_GRADIENTS_OF_BATCHES, is_batched),
    )
    return not any(applies and _has(table, forward) for table, applies in tables)


def may_be_expanded(forward: TracedOp) -> bool:
    """Whether a gradient with unknown strides and no twin may be a broadcast, as that of a sum is."""
    name, is_batched, is_gradient = origin(forward)
    is_derived = is_batched or is_gradient or "_tangent" in forward.name
    return is_derived or name in ("einsum", "tensordot") or any(0 in x.shape for x in forward.operands)


def is_batch_known(traced_op: TracedOp, in_order: bool, rule_holds: bool) -> bool:
    """`rule_holds` says whether the rule for its strides holds for a whole batch. Gradients answer for themselves."""
    _, is_batched, is_gradient = origin(traced_op)
    if is_gradient or is_batched:  # the latter comes from an inner `vmap`, which has answered
        return True
    if _has(_BATCHES, traced_op):
        return False
    has_rule = traced_op.layout is not None and traced_op.layout.rule is not row_major_result
    return in_order or not (_has(_BATCHES_OUT_OF_ORDER, traced_op) or (has_rule and not rule_holds))
