"""Moves the values of many parameters into one vector, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from lazygrad.core.aliasing.views import share
from lazygrad.ops import shapes
from lazygrad.random import fork_rng
from lazygrad.tensors.tensor import Tensor


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return shapes.cat([p.reshape(-1) for p in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """The parameters become views of the vector."""
    start = 0
    for p in parameters:
        share(p, vec.detach()[start : start + p.numel()].view(p.shape))
        start += p.numel()


def skip_init(module_cls: Callable[..., Any], *args: Any, device: Any = None, **kwargs: Any) -> Any:
    """Builds the module as usual: initial values that are overwritten before a read are never computed."""
    with fork_rng():
        return module_cls(*args, device=device, **kwargs)
