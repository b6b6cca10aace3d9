"""Compares attention that is written out with PyTorch's, and tells whether it became the primitive."""

from oracle import compare, noise

import lazygrad
from lazygrad.engine.record.macro import expand, is_macro
from lazygrad.graph.ops import Op

QKV = (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)


def pending_nodes(*tensors):
    """The primitives in the calls that computing the tensors would run."""
    stack, seen = [x._value() for x in tensors], set()
    while stack:
        value = stack.pop()
        if value not in seen:
            seen.add(value)
            for macro in filter(is_macro, value.inputs):  # a backward pass that was recorded whole
                expand(macro)
            stack += value.inputs
    return [node for value in seen if value.is_call for node in value.action.body.nodes]


def is_fused(*tensors):
    """Whether the tensors come from the primitive, or from its gradient, and from no softmax of its own."""
    nodes = pending_nodes(*tensors)
    has_softmax = any(x.op is Op.REDUCE and x.attrs[0] is Op.MAX for x in nodes)
    return any(x.op is Op.SCORES for x in nodes) and not has_softmax


def inputs(T, device, shapes=QKV, dtype="float32"):
    return [noise(T, device, *shape, dtype=dtype, grad=True, seed=i) for i, shape in enumerate(shapes)]


def check(attend, shapes=QKV, fused=True, device="cpu", dtype="float32", tolerance=None):
    """The result of `attend(T, *inputs)`, and the gradient of each input."""

    def program(T, device):
        operands = inputs(T, device, shapes, dtype)
        out = attend(T, *operands)
        out.backward(noise(T, device, *out.shape, dtype=out.dtype, seed=9))
        results = [out, *(x.grad for x in operands)]
        if T is lazygrad:
            tensors = [x for x in results if x is not None]
            assert is_fused(*tensors) == fused
            lazygrad.realize(*tensors)
        return results

    compare(program, device, tolerance, tolerance)


def future(T, queries=5, keys=7):
    return T.arange(queries)[:, None] < T.arange(keys)
