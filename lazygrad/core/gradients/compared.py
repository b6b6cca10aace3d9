"""The operands that a derivative only compares, as those of `maximum` and `sort` do.

In PyTorch a derivative has no history to them, so a second backward pass gives them None and not zeros.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from lazygrad.engine.record.traced_op import TracedOp, derived
from lazygrad.graph.graph import reachable
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value

# The exceptions: each derivative of these gives zeros.
_GIVING_ZEROS = """
    abs copysign fractional_max_pool grid_sample hardshrink hardsigmoid hardtanh l1_loss leaky_relu normalize relu relu6
    rnn rnn_relu smooth_l1_loss softshrink threshold vector_norm
"""


def behind_floats(results: Iterable[Value]) -> set[Value]:
    """The values that reach the results other than through a comparison or an index."""
    found = set(results)
    for node in reversed(reachable(found)):
        if node in found and node.dtype.is_inexact:
            found.update(node.inputs[0].inputs if node.op is Op.RESULT else node.inputs)
    return found


@derived
def compared(derivative: TracedOp) -> frozenset[int]:
    """The places of the floating operands to which a gradient or a tangent has no history."""
    if re.sub("batched_|_grad|_tangent", "", derivative.name) in _GIVING_ZEROS.split():
        return frozenset()
    graph = derivative.graph
    only_read = set(graph.nodes) - behind_floats(graph.outputs)
    return frozenset(i for i, x in enumerate(graph.inputs[: derivative.arity]) if x in only_read and x.dtype.is_inexact)
