"""Helpers for the tensors that live from one training step to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from lazygrad.core.aliasing.writes import assign
from lazygrad.core.base import TensorBase, mode, set_field, wrap
from lazygrad.core.composite import ChangingFloat
from lazygrad.engine import recorder
from lazygrad.graph.dtypes import DType
from lazygrad.tensors.tensor import Tensor
from lazygrad.trees import KeyPath, children, map_leaves, reachable


def allocate(shape: Sequence[int], fill: complex, dtype: DType, device: str) -> Tensor:
    """A filled tensor with a buffer of its own, so that the first step has the same plan as the later ones."""
    array = np.full(shape, fill, dtype.numpy) if fill else np.zeros(shape, dtype.numpy)
    return wrap(recorder.upload(array, dtype, device))


def overwrite(targets: Iterable[Tensor], sources: Iterable[Tensor | float]) -> None:
    """Write each source into its target, unseen by autograd."""
    enabled, mode.grad = mode.grad, False
    try:
        for target, source in zip(targets, sources, strict=True):
            assign(target, source)
    finally:
        mode.grad = enabled


def by_device(tensors: Iterable[Tensor]) -> dict[str, list[Tensor]]:
    groups: dict[str, list[Tensor]] = {}
    for x in tensors:
        groups.setdefault(x._spec.device, []).append(x)
    return groups


def changing(number: Any) -> Any:
    """Mark a number as a kernel argument, so that a scheduler's change to it compiles nothing."""
    return number if isinstance(number, TensorBase) else ChangingFloat(number)


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for x in parameters:
        if set_to_none:
            set_field(x, "_grad", None)
        elif x._grad is not None and x._grad._entries is not None:
            x._grad.zero_()
        elif x._grad is not None:
            x._grad._result_of, x._grad._wants_gradient = None, False
            overwrite([x._grad], [0])


def tensors_in(tree: Any) -> list[Tensor]:
    """Each tensor in nested tuples, lists, mappings and dataclasses, once."""
    found = reachable(tree, lambda x: () if isinstance(x, Tensor) else (children(x) or {}).values())
    return [x for x in found if isinstance(x, Tensor)]


def replace_tensors(func: Callable[[KeyPath, Tensor], Any], tree: Any) -> Any:
    """A copy of nested dicts, lists and tuples with `func(path, x)` in place of each tensor. Other objects stay."""
    return map_leaves(
        lambda at, x: func(at, x) if isinstance(x, Tensor) else x,
        tree,
        lambda x: not isinstance(x, dict | list | tuple),
    )
