"""Activation checkpointing: the backward pass recomputes what a function would have saved for it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from lazygrad.tensors.base import mode
from lazygrad.tensors.checkpointing import Checkpointing
from lazygrad.tensors.tensor import Tensor

__all__ = ["checkpoint", "checkpoint_sequential"]

R = TypeVar("R")


def checkpoint(
    function: Callable[..., R],
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Callable[[], Any] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> R:
    """Call `function(*args, **kwargs)`, and keep its inputs for the backward pass but not its activations.

    The calls that it records are repeated, with their random numbers and dtypes. Its Python runs only once.
    """
    for name, is_given in (("context_fn", context_fn is not None), ("debug", debug), ("early_stop", not early_stop)):
        if is_given:
            raise NotImplementedError(f"checkpoint: {name} is not supported, since the function runs only once")
    if determinism_check not in ("default", "none"):
        raise ValueError(f'checkpoint: determinism_check must be "default" or "none", not {determinism_check!r}')
    if kwargs and (use_reentrant or use_reentrant is None):
        raise ValueError(f"checkpoint: keyword arguments ({', '.join(kwargs)}) need use_reentrant=False")
    if not mode.grad:
        return function(*args, **kwargs)
    inputs = _tensors_in([args, kwargs])
    with Checkpointing() as checkpointing:
        result = function(*args, **kwargs)
        checkpointing.drop_saved(inputs, _tensors_in(result))
    return result


def checkpoint_sequential(
    functions: Iterable[Callable[[Any], Any]],
    segments: int,
    input: Any,
    use_reentrant: bool | None = None,
    *,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """Apply the functions in turn, in `segments` runs. Each run but the last is checkpointed."""
    if kwargs:
        raise ValueError(f"checkpoint_sequential: unexpected keyword arguments: {', '.join(kwargs)}")
    layers = list(functions)
    if not 1 <= segments <= len(layers):
        raise ValueError(f"checkpoint_sequential: {len(layers)} functions cannot be divided into {segments} segments")
    length = len(layers) // segments
    last = length * (segments - 1)  # the backward pass starts there, so its activations are needed at once
    for start in range(0, last, length):
        input = checkpoint(functools.partial(_in_turn, layers[start : start + length]), input)
    return _in_turn(layers[last:], input)


def _in_turn(layers: Sequence[Callable[[Any], Any]], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def _tensors_in(tree: Any) -> list[Tensor]:
    seen: dict[int, Any] = {}  # a container may hold itself
    stack = [tree]
    while stack:
        x = stack.pop()
        if id(x) not in seen:
            seen[id(x)] = x
            stack += _parts(x)
    return [x for x in seen.values() if isinstance(x, Tensor)]


def _parts(x: Any) -> Iterable[Any]:
    if isinstance(x, Tensor):
        return ()
    if isinstance(x, tuple | list):
        return x
    if isinstance(x, Mapping):
        return x.values()
    return [getattr(x, field.name, None) for field in dataclasses.fields(x)] if dataclasses.is_dataclass(x) else ()
