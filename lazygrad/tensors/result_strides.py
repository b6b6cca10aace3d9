"""The strides that PyTorch gives the result of each operation, from those of its operands.

An operation that is not in the table follows the elementwise rule if it is made of elementwise primitives alone.
Any other gives row-major results.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from lazygrad.engine.signature import Signature
from lazygrad.graph.ops import ELEMENTWISE, Op
from lazygrad.tensors import geometry
from lazygrad.tensors.geometry import CHANNELS_LAST, Geometry, Strides

NUMBER = Geometry((), ())


class Result(NamedTuple):
    """What a rule knows of one result of a call."""

    shape: tuple[int, ...]
    operands: tuple[Geometry | None, ...]  # `NUMBER` for a Python number
    static: Mapping[str, Any]

    @property
    def tensors(self) -> list[Geometry]:
        return [x for x in self.operands if x is not None and x is not NUMBER]

    @property
    def input(self) -> Geometry:
        return self.tensors[0]


Rule: TypeAlias = Callable[[Result], Strides | None]  # None is row-major


def _elementwise(y: Result) -> Strides:
    return geometry.elementwise(y.shape, y.tensors)


def _arithmetic(y: Result) -> Strides:
    """PyTorch turns the numbers of these operations into tensors, which shows in the axes of one element."""
    return geometry.elementwise(y.shape, [x for x in y.operands if x is not None])


def _like_input(y: Result) -> Strides | None:
    return y.input.preserved if y.input.shape == y.shape else None


def _channels_last_if(condition: bool, y: Result) -> Strides | None:
    return (
        geometry.packed(y.shape, CHANNELS_LAST[len(y.shape)]) if condition and len(y.shape) in CHANNELS_LAST else None
    )


def _format_of_input(y: Result) -> Strides | None:
    return _channels_last_if(y.input.looks_channels_last, y)


def _convolution(y: Result) -> Strides | None:
    return _channels_last_if(any(x.looks_channels_last for x in y.tensors[:2]), y)


def _cat(y: Result) -> Strides | None:
    return _channels_last_if(all(x.looks_channels_last for x in y.tensors), y)


def _each(names: str, rule: Rule | None) -> dict[str, Rule | None]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Rule | None] = {
    **_each("add sub mul div floor_divide remainder fmod eq ne lt le gt ge copysign xlogy xlog1py where", _arithmetic),
    **_each("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift", _arithmetic),
    **_each("to cast clone", _like_input),
    **_each("conv2d conv3d conv_transpose2d conv_transpose3d", _convolution),
    **_each("avg_pool2d max_pool2d adaptive_avg_pool2d adaptive_max_pool2d interpolate", _format_of_input),
    **_each("batch_norm batch_norm_eval group_norm", _format_of_input),
    "cat": _cat,
    **_each("accumulate contiguous copy overwrite", None),
}

# The rules that can give other strides than row-major to the result of row-major operands.
REORDERING: frozenset[str] = frozenset()

_ELEMENTWISE = ELEMENTWISE | {Op.INPUT, Op.CONST, Op.BROADCAST}


def rule_for(signature: Signature) -> Rule | None:
    if signature.name in RULES:
        return RULES[signature.name]
    return _elementwise if signature.arity and all(x.op in _ELEMENTWISE for x in signature.nodes) else None
