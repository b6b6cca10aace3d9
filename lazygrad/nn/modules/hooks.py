"""Hooks that run around a module's forward and backward passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lazygrad.core.aliasing.views import tied_view
from lazygrad.core.base import mode
from lazygrad.core.gradients.history import Node
from lazygrad.core.gradients.hooks import RemovableHandle, add_hook
from lazygrad.nn.modules.members import Members
from lazygrad.tensors.tensor import Tensor

Gradients = tuple[Tensor | None, ...]


class _Hook(NamedTuple):
    function: Callable[..., Any]
    with_kwargs: bool = False
    always_call: bool = False


class Hooked(Members):
    """The part of `Module` that keeps hooks. A module that never had one pays a single test for them."""

    _has_hooks = False

    def __init__(self) -> None:
        super().__init__()
        self._forward_pre_hooks: dict[Any, _Hook] = {}
        self._forward_hooks: dict[Any, _Hook] = {}
        self._backward_pre_hooks: dict[Any, _Hook] = {}
        self._backward_hooks: dict[Any, _Hook] = {}

    def _add_hook(self, table: dict[Any, _Hook], hook: _Hook, prepend: bool) -> RemovableHandle:
        self._has_hooks = True
        later = list(table) if prepend else []
        handle = add_hook(table, hook)  # type: ignore[arg-type]
        for key in later:
            table[key] = table.pop(key)
        return handle

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` may return other arguments."""
        return self._add_hook(self._forward_pre_hooks, _Hook(hook, with_kwargs), prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """`hook(module, args, output)` may return another output."""
        return self._add_hook(self._forward_hooks, _Hook(hook, with_kwargs, always_call), prepend)

    def register_full_backward_pre_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_output)` may return another `grad_output`."""
        return self._add_hook(self._backward_pre_hooks, _Hook(hook), prepend)

    def register_full_backward_hook(self, hook: Callable[..., Any], prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return another `grad_input`."""
        return self._add_hook(self._backward_hooks, _Hook(hook), prepend)

    def register_backward_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        raise NotImplementedError("register_backward_hook is not supported: use register_full_backward_hook")

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        waiting, output = None, None  # the forward hooks are listed after the call, which may add or remove some
        try:
            args, kwargs = self._before_forward(args, kwargs)
            watch = _BackwardWatch(self) if mode.grad and (self._backward_hooks or self._backward_pre_hooks) else None
            args = watch.inputs(args) if watch else args
            output = self.forward(*args, **kwargs)
            waiting = list(self._forward_hooks.values())
            while waiting:
                output = self._after_forward(waiting.pop(0), args, kwargs, output)
        except BaseException:  # Ctrl-C too, or a sharded model would keep its gathered weights for good
            for hook in list(self._forward_hooks.values()) if waiting is None else waiting:
                if hook.always_call:
                    self._after_forward(hook, args, kwargs, output)
            raise
        return watch.outputs(output) if watch else output

    def _before_forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        for hook in list(self._forward_pre_hooks.values()):
            result = hook.function(self, args, kwargs) if hook.with_kwargs else hook.function(self, args)
            if result is None:
                continue
            if not hook.with_kwargs:
                args = result if isinstance(result, tuple) else (result,)
            elif isinstance(result, tuple) and len(result) == 2:
                args, kwargs = result
            else:
                raise RuntimeError("a forward pre-hook with kwargs must return None or (args, kwargs)")
        return args, kwargs

    def _after_forward(self, hook: _Hook, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        result = hook.function(self, args, kwargs, output) if hook.with_kwargs else hook.function(self, args, output)
        return output if result is None else result


class _Tap(Node):
    """An autograd node that passes the gradients of some arguments or results through a function."""

    def __init__(self, items: Sequence[Any], places: list[int], function: Callable[[Gradients], Gradients]) -> None:
        super().__init__([items[i]._edge() for i in places], [items[i]._spec for i in places])
        self.count, self.places, self.function = len(items), places, function
        # Having a hook makes `backward` store leaves' gradients first. Position -1 keeps it from calling the hook.
        self.hooks = {-1: {0: function}}

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        given = dict(zip(self.places, gradients, strict=True))
        result = self.function(tuple(given.get(i) for i in range(self.count)))
        return [result[i] for i in self.places]


def _tapped(items: tuple[Any, ...], function: Callable[[Gradients], Gradients]) -> tuple[Any, ...] | None:
    """Views of the items whose gradients pass through `function`, or None if no item requires a gradient."""
    places = [i for i, x in enumerate(items) if isinstance(x, Tensor) and x._edge() is not None]
    if not places:
        return None
    node, result = _Tap(items, places, function), list(items)
    for position, i in enumerate(places):
        result[i] = tied_view(items[i], (node, position))
    return tuple(result)


class _BackwardWatch:
    """Runs the backward hooks of one call of a module."""

    def __init__(self, module: Hooked) -> None:
        self.module = module
        self.grad_output: Gradients | None = None
        self.no_input_gradients: Gradients | None = None  # set if the backward pass will not reach the inputs

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tapped = _tapped(args, self._at_inputs)
        if tapped is None:
            self.no_input_gradients = (None,) * len(args)
        return tapped or args

    def outputs(self, output: Any) -> Any:
        tapped = _tapped(output if isinstance(output, tuple) else (output,), self._at_outputs)
        if tapped is None:
            return output
        return getattr(output, "_make", tuple)(tapped) if isinstance(output, tuple) else tapped[0]

    def _at_outputs(self, gradients: Gradients) -> Gradients:
        self.grad_output = gradients = self._run(self.module._backward_pre_hooks, gradients)
        if self.no_input_gradients is not None:
            self._at_inputs(self.no_input_gradients)
        return gradients

    def _at_inputs(self, gradients: Gradients) -> Gradients:
        grad_output, self.grad_output = self.grad_output, None
        return gradients if grad_output is None else self._run(self.module._backward_hooks, gradients, grad_output)

    def _run(self, hooks: dict[Any, _Hook], gradients: Gradients, *more: Gradients) -> Gradients:
        for hook in list(hooks.values()):
            result = hook.function(self.module, gradients, *more)
            if result is not None and len(result) != len(gradients):
                raise RuntimeError(f"a backward hook returned {len(result)} gradients in place of {len(gradients)}")
            gradients = gradients if result is None else tuple(result)
        return gradients
