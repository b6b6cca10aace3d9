"""Operations whose derivatives the program writes itself."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from lazygrad.autograd.calls import FunctionCall
from lazygrad.autograd.context import FunctionCtx, as_tuple
from lazygrad.autograd.grad_mode import no_grad
from lazygrad.core.base import mode
from lazygrad.tensors.tensor import Tensor
from lazygrad.transforms.steps import has_history

__all__ = ["Function", "FunctionCtx", "once_differentiable"]


class Function:
    """Subclass it with static methods `forward(ctx, ...)` and `backward(ctx, ...)`, and call `apply`.

    With a `setup_context(ctx, inputs, output)` of its own, `forward` takes no `ctx`. Forward mode needs `jvp`, and
    `func.vmap` needs `setup_context` and either `vmap` or `generate_vmap_rule = True`.
    """

    generate_vmap_rule = False

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("an autograd.Function must define forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        raise NotImplementedError("this autograd.Function takes its ctx in forward")

    @classmethod
    def backward(cls, ctx: Any, *grad_outputs: Any) -> Any:
        if cls.vjp is Function.vjp:
            raise NotImplementedError("an autograd.Function must define backward to be differentiated")
        return cls.vjp(ctx, *grad_outputs)

    @staticmethod
    def vjp(ctx: Any, *grad_outputs: Any) -> Any:
        """Another name under which to define `backward`."""
        raise NotImplementedError("an autograd.Function must define backward to be differentiated")

    @staticmethod
    def jvp(ctx: Any, *grad_inputs: Any) -> Any:
        """From a tangent for each argument, one for each output."""
        raise NotImplementedError("an autograd.Function must define jvp to be differentiated in forward mode")

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> Any:
        """From arguments that have a batch along `in_dims`, the output and its `out_dims`."""
        raise RuntimeError("an autograd.Function under vmap must define vmap, or set generate_vmap_rule = True")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"call {type(self).__name__}.apply(...), not an instance")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        separate = cls.setup_context is not Function.setup_context
        if separate or kwargs:
            args = _positional(cls.forward, args, kwargs, separate)
        if mode.levels and cls.generate_vmap_rule and cls.vmap is not Function.vmap:
            raise RuntimeError(f"{cls.__name__} defines vmap and sets generate_vmap_rule = True. Choose one.")
        return FunctionCall(cls, separate)(args)


def _positional(forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Any, separate: bool) -> tuple[Any, ...]:
    """The arguments in order, since gradients are returned by position. `setup_context` gets defaults too."""
    context = () if separate else (None,)
    bound = inspect.signature(forward).bind(*context, *args, **kwargs)
    if separate or bound.kwargs:
        bound.apply_defaults()
    if bound.kwargs:
        raise TypeError(f"apply: forward cannot have keyword-only arguments, such as {min(bound.kwargs)!r}")
    return bound.args[len(context) :]


class _Refusal(Function):
    """Its first argument, with a history that leads to the others and raises."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, *sources: Any) -> Tensor:
        return gradient

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise RuntimeError("trying to differentiate twice a function that was marked with @once_differentiable")

    @staticmethod
    def jvp(ctx: Any, *grad_inputs: Any) -> Any:
        return grad_inputs[0]


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """For a `backward` that records no history. Differentiating it is an error, unless it has got only constants."""

    def guard(gradient: Any, given: tuple[Any, ...]) -> Any:
        if not (mode.grad and isinstance(gradient, Tensor)):
            return gradient
        return _Refusal.apply(gradient, *given) if mode.levels else _Refusal.apply(gradient.detach().requires_grad_())

    @functools.wraps(backward)
    def guarded(ctx: Any, *given: Any) -> Any:
        with no_grad():
            gradients = backward(ctx, *given)
        if not any(isinstance(x, Tensor) and has_history(x, mode.levels) for x in given):
            return gradients  # which PyTorch takes to be constants
        return tuple(guard(gradient, given) for gradient in as_tuple(gradients))

    return guarded
