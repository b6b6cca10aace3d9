"""Activation checkpointing: the backward pass recomputes what a function would have saved for it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar
from weakref import ref

from lazygrad.core.base import mode, note_history
from lazygrad.core.gradients.history import Node
from lazygrad.core.gradients.hooks import add_own_hook
from lazygrad.core.gradients.packing import hooked, probe_hooks
from lazygrad.nn import Sequential
from lazygrad.ops.creation import zeros
from lazygrad.tensors.state import tensors_in
from lazygrad.tensors.tensor import Tensor
from lazygrad.utils.python_state.second_run import Call
from lazygrad.utils.python_state.state import PythonState

__all__ = ["checkpoint", "checkpoint_sequential"]

R = TypeVar("R")
_NO_GRADIENTS = (
    "checkpoint: None of the inputs have requires_grad=True, so as in PyTorch nothing in the function gets a gradient. "
    "Pass use_reentrant=False to train its parameters."
)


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

    The calls that it records are repeated, with their random numbers and dtypes. Its Python runs only once,
    unless state that it reads changes before the backward pass.
    Unless `use_reentrant` is False, there are gradients only if one of `args` itself requires one, and only for a
    result that is a tensor, or an item of a tuple.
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
    is_reentrant = (use_reentrant or use_reentrant is None) and not mode.levels
    if is_reentrant and not any(isinstance(x, Tensor) and x._is_tracked for x in args):
        warnings.warn(_NO_GRADIENTS, stacklevel=2)
        mode.grad = False
        try:
            return function(*args)
        finally:
            mode.grad = True
    result, checkpointing = PythonState(is_reentrant).run(Call(function, args, kwargs))
    if hooked:
        inputs = [x for x in tensors_in([args, kwargs]) if x._entries is None]
        probe_hooks(inputs, [x._edge() for x in tensors_in(result)])
    return _with_reentrant_history(result, tensors_in(args), checkpointing.tracked) if is_reentrant else result


class _Together(Node):
    """An identity node over several results. Once any of them has a gradient, the others get zeros."""

    def name(self) -> str:
        return "checkpoint_grad"

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        return [
            zeros(spec.shape, dtype=spec.dtype, device=spec.device) if gradient is None else gradient
            for gradient, spec in zip(gradients, self.specs, strict=True)
        ]


def _together(outputs: tuple[Any, ...]) -> tuple[Any, ...]:
    tracked = {n: x for n, x in enumerate(outputs) if isinstance(x, Tensor) and x._edge() is not None}
    node, results = _Together([x._edge() for x in tracked.values()], [x._spec for x in tracked.values()]), [*outputs]
    for position, (n, x) in enumerate(tracked.items()):
        results[n] = x.detach()
        results[n]._result_of, results[n]._wants_gradient = (node, position), True
        note_history(results[n])
    return tuple(results)


def _with_reentrant_history(result: Any, inputs: Sequence[Tensor], tracked: list[ref[Tensor]]) -> Any:
    """Take the history from all but the outputs, as in PyTorch's reentrant checkpoint, which is one `Function`.

    A tensor inside a container has none, nor has one that the function stores outside, such as an auxiliary loss.
    """
    outputs = [x for x in (result if isinstance(result, tuple) else (result,)) if isinstance(x, Tensor)]
    kept, nested = {id(y) for x in (*outputs, *inputs) for y in (x, x._history_base)}, set(map(id, tensors_in(result)))
    hidden = []
    for reference in tracked:
        if (x := reference()) is not None and type(x._result_of) is tuple and id(x) not in kept:
            hidden += [] if id(x) in nested else [(reference, x._result_of)]
            x._result_of, x._wants_gradient, x._history_base = None, False, None
    if hidden:
        add_own_hook([x._edge() for x in outputs], functools.partial(_restore_history, hidden))
    return _together(result) if isinstance(result, tuple) and len(result) > 1 else result


def _restore_history(hidden: list[tuple[ref[Tensor], Any]], gradient: Tensor) -> None:
    """Give the hidden tensors their history back in the backward pass, where PyTorch would recompute them with one."""
    while hidden:
        reference, edge = hidden.pop()
        if (x := reference()) is not None and not x._wants_gradient:
            x._result_of, x._wants_gradient = edge, True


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
    layers = list(functions.children() if isinstance(functions, Sequential) else functions)
    if isinstance(functions, Sequential) and len(layers) < len(functions):
        warnings.warn("checkpoint_sequential: as in PyTorch, a repeated module runs once. Pass a list.", stacklevel=2)
    if not 1 <= segments <= len(layers):
        raise ValueError(f"checkpoint_sequential: {len(layers)} functions cannot be divided into {segments} segments")
    length = len(layers) // segments
    last = length * (segments - 1)  # the backward pass starts there, so its activations are needed at once
    for start in range(0, last, length):
        input = checkpoint(
            functools.partial(_in_turn, layers[start : start + length]), input, use_reentrant=use_reentrant
        )
    return _in_turn(layers[last:], input)


def _in_turn(layers: Sequence[Callable[[Any], Any]], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x
