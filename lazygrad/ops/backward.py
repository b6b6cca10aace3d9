"""`backward`, and the checks of its outputs, gradients and inputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from lazygrad.core.base import Tensor, TensorBase, mode
from lazygrad.core.composite import Composite
from lazygrad.core.conversion import convert
from lazygrad.core.deferred_checks import inheriting
from lazygrad.core.gradients.backward import Seeds, backpropagate
from lazygrad.graph import build
from lazygrad.ops.creation import ones_like

Tensors: TypeAlias = "Tensor | Iterable[Tensor]"
Gradients: TypeAlias = "Tensor | Sequence[Tensor | None] | None"

_one = Composite(lambda *, dtype: build.full((), 1, dtype), "constant")  # `ones_like` takes three times as long


def listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, TensorBase) else list(tensors)


def takes_gradient(x: Tensor) -> bool:
    """Whether a gradient can reach `x`. None reaches a view taken under `no_grad`, even if it requires grad."""
    return (edge := x._edge()) is not None and (edge is not x or x._cut_from is None)


def _seed(position: int, x: Tensor, gradient: Tensor | None) -> Tensor:
    if not takes_gradient(x):
        raise RuntimeError(f"element {position} of tensors does not require grad and does not have a grad_fn")
    if gradient is None:
        if x._spec.nbytes != x._spec.dtype.itemsize:
            raise RuntimeError(f"grad can be implicitly created only for scalar outputs, not for {tuple(x.shape)}")
        if x._spec.dtype.is_complex:
            raise RuntimeError(f"grad can be implicitly created only for real scalar outputs but got {x.dtype}")
        return ones_like(x) if x._spec.shape or mode.levels else _one(dtype=x._spec.dtype, device=x._spec.device)
    if not isinstance(gradient, TensorBase):
        raise TypeError(f"a gradient must be a tensor or None, not {type(gradient).__name__}")
    if gradient._spec is x._spec:
        return gradient
    if gradient.shape != x.shape:
        raise RuntimeError(f"Mismatch in shape: output {position} is {x.shape}, and its gradient is {gradient.shape}")
    return convert(gradient, x._spec.device, x.dtype)


def seeds_of(outputs: Tensors, gradients: Gradients) -> Seeds:
    """Pair each output with its checked gradient. That of a scalar defaults to 1."""
    results = listed(outputs)
    given = [None] * len(results) if gradients is None else listed(gradients)
    if len(given) != len(results):
        raise RuntimeError(f"got {len(results)} tensors and {len(given)} gradients")
    return [(x, inheriting(_seed(i, x, given[i]), x)) for i, x in enumerate(results)]


def checked_inputs(inputs: Tensors | dict[str, Tensor]) -> list[Tensor]:
    tensors = listed(inputs.values() if isinstance(inputs, dict) else inputs)
    if not tensors:
        raise RuntimeError("`inputs` cannot be empty")
    for x in tensors:
        if x._edge() is None:
            raise RuntimeError("One of the differentiated Tensors does not require grad")
    return tensors


def backward(
    tensors: Tensors,
    grad_tensors: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | dict[str, Tensor] | None = None,
) -> None:
    """Add the gradient of the tensors to the `grad` of each leaf, or of each of `inputs`."""
    targets = None if inputs is None else list({id(x): x for x in checked_inputs(inputs)}.values())
    retain = create_graph if retain_graph is None else retain_graph
    seeds = seeds_of(tensors, grad_tensors)
    for x in targets or ():
        if x._node is not None:
            x.retain_grad()
    backpropagate(seeds, targets, retain, create_graph)
