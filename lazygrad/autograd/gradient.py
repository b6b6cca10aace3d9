"""Gradients as results, where `backward` adds them to `grad`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazygrad.core.gradients.backward import differentiate
from lazygrad.ops.backward import Gradients, Tensors, checked_inputs, listed, seeds_of
from lazygrad.ops.creation import zeros_like
from lazygrad.tensors.tensor import Tensor
from lazygrad.transforms.batch import Batch


def grad(
    outputs: Tensors,
    inputs: Tensors | dict[str, Tensor],
    grad_outputs: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> Any:
    """The gradient of the outputs for each input. An input that is not used has None, or zeros if materialized."""
    if not only_inputs:
        raise NotImplementedError("grad: only_inputs=False is not supported")
    if materialize_grads and allow_unused is False:
        raise ValueError("grad: materialize_grads=True needs allow_unused to be True or None")
    targets, retain = checked_inputs(inputs), create_graph if retain_graph is None else retain_graph

    def pull(gradients: Gradients) -> list[Tensor | None]:
        return differentiate(seeds_of(outputs, gradients), targets, retain, create_graph)

    found = _for_each_item(pull, grad_outputs) if is_grads_batched else pull(grad_outputs)
    for position, x in enumerate(targets):
        if found[position] is None and materialize_grads:
            found[position] = zeros_like(x, requires_grad=create_graph)
        elif found[position] is None and not allow_unused:
            raise RuntimeError(
                f"grad: input {position} has not been used in the graph. Set allow_unused=True for None."
            )
    return dict(zip(inputs, found, strict=True)) if isinstance(inputs, dict) else tuple(found)


def _for_each_item(differentiated: Callable[[Any], list[Any]], batches: Gradients) -> list[Any]:
    """One pass for a batch of gradients, which lies along the first dimension of each."""
    given = [] if batches is None else listed(batches)
    sizes = {x.shape[:1] for x in given if x is not None}
    if len(sizes) != 1 or () in sizes:
        raise RuntimeError("grad: with is_grads_batched=True, grad_outputs must have one size in their first dimension")
    level = Batch(sizes.pop()[0])
    seeds = [None if x is None else level.raised(x) for x in given]
    with level.opened():
        found = differentiated(seeds)
    return [None if x is None else level.all_items(x) for x in found]


class _AnyTensor(type):
    def __instancecheck__(cls, x: object) -> bool:
        return isinstance(x, Tensor)


class Variable(metaclass=_AnyTensor):
    """The name that older programs wrap around a tensor. It gives a leaf with the same storage."""

    def __new__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Any:
        return data.detach().requires_grad_(requires_grad)
