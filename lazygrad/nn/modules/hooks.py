"""Hooks that run around the forward and backward passes of one module, or of all."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from lazygrad.core.aliasing.views import tied_view
from lazygrad.core.base import mode
from lazygrad.core.gradients.history import Node
from lazygrad.core.gradients.hooks import RemovableHandle, add_hook, showing_nodes
from lazygrad.core.tracer import Watched
from lazygrad.engine.record.spec import Spec
from lazygrad.nn.modules.listeners import announce_forward, announced
from lazygrad.nn.modules.members import registration_hooks
from lazygrad.nn.modules.tables import new_tables
from lazygrad.ops.creation import zeros
from lazygrad.tensors.state import tensors_in
from lazygrad.tensors.tensor import Tensor

Gradients = tuple[Tensor | None, ...]
Filter = Callable[[Gradients], Gradients]
Hook = Callable[..., Any]


class Hooked(Watched):
    """The part of `Module` that keeps hooks, in PyTorch's tables."""

    _is_guarded_whole = False
    _is_full_backward_hook: bool | None

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def _lazygrad_has_hooks(self) -> bool:
        return bool(self._forward_pre_hooks or self._forward_hooks or self._backward_pre_hooks or self._backward_hooks)

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """`hook(module, args)` may return other arguments."""
        return _add(self, "_forward_pre_hooks", hook, prepend, with_kwargs=with_kwargs)

    def register_forward_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False, always_call: bool = False
    ) -> RemovableHandle:
        """`hook(module, args, output)` may return another output."""
        return _add(self, "_forward_hooks", hook, prepend, with_kwargs=with_kwargs, always_called=always_call)

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_output)` may return another `grad_output`."""
        return _add(self, "_backward_pre_hooks", hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """`hook(module, grad_input, grad_output)` may return another `grad_input`."""
        return _add_backward(self, hook, prepend, is_full=True)

    def register_backward_hook(self, hook: Hook) -> RemovableHandle:
        """The older kind of backward hook. It can read `grad_output`, but neither read nor replace `grad_input`."""
        return _add_backward(self, hook, False, is_full=False)


def _add(module: Hooked, table: str, hook: Hook, prepend: bool, **options: bool) -> RemovableHandle:
    handle = add_hook(getattr(module, table), hook, prepend)
    for option, is_on in options.items():
        keys = getattr(module, f"{table}_{option}")
        keys.pop(handle.id, None)  # a module from a file may have an old entry
        keys.update({handle.id: True} if is_on else {})
    return handle


def _add_backward(module: Hooked, hook: Hook, prepend: bool, is_full: bool) -> RemovableHandle:
    if module._is_full_backward_hook is (not is_full):
        raise RuntimeError("hooks from register_backward_hook and from register_full_backward_hook cannot be mixed")
    module._is_full_backward_hook = is_full
    return _add(module, "_backward_hooks", hook, prepend)


every_module = Hooked()  # its hooks run for all modules, before their own
vars(every_module).update(new_tables())


def register_module_forward_pre_hook(hook: Hook) -> RemovableHandle:
    return every_module.register_forward_pre_hook(hook)


def register_module_forward_hook(
    hook: Hook, *, with_kwargs: bool = False, always_call: bool = False
) -> RemovableHandle:
    return every_module.register_forward_hook(hook, with_kwargs=with_kwargs, always_call=always_call)


def register_module_full_backward_pre_hook(hook: Hook) -> RemovableHandle:
    return every_module.register_full_backward_pre_hook(hook)


def register_module_full_backward_hook(hook: Hook) -> RemovableHandle:
    return every_module.register_full_backward_hook(hook)


def register_module_backward_hook(hook: Hook) -> RemovableHandle:
    return every_module.register_backward_hook(hook)


def register_module_parameter_registration_hook(hook: Hook) -> RemovableHandle:
    """`hook(module, name, parameter)` may return another parameter."""
    return add_hook(registration_hooks["_parameters"], hook)


def register_module_buffer_registration_hook(hook: Hook) -> RemovableHandle:
    return add_hook(registration_hooks["_buffers"], hook)


def register_module_module_registration_hook(hook: Hook) -> RemovableHandle:
    return add_hook(registration_hooks["_modules"], hook)


def _listed(module: Hooked, table: str) -> list[tuple[Hooked, Any, Hook]]:
    """The hooks of one kind that apply to the module, each with its holder and its key."""
    return [(holder, key, hook) for holder in (every_module, module) for key, hook in getattr(holder, table).items()]


def call_with_hooks(module: Hooked, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    waiting, output = None, None  # the forward hooks are listed after the call, which may add or remove some
    try:
        args, kwargs = _before_forward(module, args, kwargs)
        backward = _listed(module, "_backward_hooks") if mode.grad else []
        full = [hook for holder, _, hook in backward if holder._is_full_backward_hook is not False]
        before = [hook for *_, hook in _listed(module, "_backward_pre_hooks")] if mode.grad else []
        watch = _BackwardWatch(module, before, full) if before or full else None
        args = watch.inputs(args) if watch else args
        announce_forward(module, args, kwargs)
        output = module.forward(*args, **kwargs)
        waiting = _listed(module, "_forward_hooks")
        while waiting:
            output = _after_forward(module, *waiting.pop(0), args, kwargs, output)
    except BaseException:  # Ctrl-C too, or a sharded model would keep its gathered weights for good
        for holder, key, hook in _listed(module, "_forward_hooks") if waiting is None else waiting:
            if key in holder._forward_hooks_always_called:
                try:
                    _after_forward(module, holder, key, hook, args, kwargs, output)
                except Exception as error:  # the program must get the first error, and the other hooks must run
                    warnings.warn(f"a forward hook with always_call raised {error!r} after an error", stacklevel=3)
        raise
    output = watch.outputs(output) if watch else output
    for holder, _, hook in backward:
        if holder._is_full_backward_hook is False:
            _add_older_hook(module, hook, output)
    return output


def _before_forward(module: Hooked, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    for holder, key, hook in _listed(module, "_forward_pre_hooks"):
        with_kwargs = key in holder._forward_pre_hooks_with_kwargs
        result = announced(hook)(module, args, *[kwargs] * with_kwargs)
        if result is None:
            continue
        if not with_kwargs:
            args = result if isinstance(result, tuple) else (result,)
        elif isinstance(result, tuple) and len(result) == 2:
            args, kwargs = result
        else:
            raise RuntimeError("a forward pre-hook with kwargs must return None or (args, kwargs)")
    return args, kwargs


def _after_forward(module: Hooked, holder: Hooked, key: Any, hook: Hook, args: Any, kwargs: Any, output: Any) -> Any:
    with_kwargs = key in holder._forward_hooks_with_kwargs
    result = announced(hook)(module, args, *[kwargs] * with_kwargs, output)
    return output if result is None else result


class _UnknownGradients:
    """The `grad_input` of an older hook. PyTorch's is that of whichever of its operations the module runs last."""

    def refuse(self, *_: Any) -> NoReturn:
        raise NotImplementedError(
            "a hook from register_backward_hook cannot use or replace grad_input: use register_full_backward_hook"
        )

    __getitem__ = __iter__ = __len__ = refuse


def _add_older_hook(module: Hooked, hook: Hook, output: Any) -> None:
    def run(gradient: Tensor) -> None:
        if hook(module, unknown := _UnknownGradients(), (gradient,)) not in (None, unknown):
            unknown.refuse()

    for x in tensors_in(output)[:1]:
        if x._node is not None:
            x.register_hook(run)


class _Tap(Node):
    """An autograd node that passes the gradients of some arguments or results through a function.

    If it `shows_zeros`, they stand for a missing gradient, as they do in PyTorch for a module's arguments.
    """

    runs_without_gradients = True

    def __init__(self, items: Sequence[Any], places: list[int], function: Filter, shows_zeros: bool) -> None:
        super().__init__([items[i]._edge() for i in places], [items[i]._spec for i in places])
        self.count, self.places, self.function, self.shows_zeros = len(items), places, function, shows_zeros
        # Having a hook makes `backward` store leaves' gradients first. Position -1 keeps it from calling the hook.
        self.hooks = {-1: {0: function}}
        showing_nodes[self] = True

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        shown = map(_or_zeros, gradients, self.specs) if self.shows_zeros else gradients
        given = dict(zip(self.places, shown, strict=True))
        result = self.function(tuple(given.get(i) for i in range(self.count)))
        return [result[i] for i in self.places]


def _or_zeros(gradient: Tensor | None, spec: Spec) -> Tensor:
    return zeros(spec.shape, dtype=spec.dtype, device=spec.device) if gradient is None else gradient


def _tapped(items: tuple[Any, ...], function: Filter, shows_zeros: bool = False) -> tuple[Any, ...] | None:
    """Views of the items whose gradients pass through `function`, or None if no item requires a gradient."""
    places = [i for i, x in enumerate(items) if isinstance(x, Tensor) and x._edge() is not None]
    if not places:
        return None
    node, result = _Tap(items, places, function, shows_zeros), list(items)
    for position, i in enumerate(places):
        result[i] = tied_view(items[i], (node, position))
    return tuple(result)


class _BackwardWatch:
    """Runs the backward hooks of one call of a module."""

    def __init__(self, module: Hooked, pre_hooks: list[Hook], hooks: list[Hook]) -> None:
        self.module, self.pre_hooks, self.hooks = module, pre_hooks, hooks
        self.grad_output: Gradients | None = None
        self.no_input_gradients: Gradients | None = None  # set if the backward pass will not reach the inputs

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tapped = _tapped(args, self._at_inputs, shows_zeros=True)
        if tapped is None:
            self.no_input_gradients = (None,) * len(args)
        return tapped or args

    def outputs(self, output: Any) -> Any:
        tapped = _tapped(output if isinstance(output, tuple) else (output,), self._at_outputs)
        if tapped is None:
            return output
        return getattr(output, "_make", tuple)(tapped) if isinstance(output, tuple) else tapped[0]

    def _at_outputs(self, gradients: Gradients) -> Gradients:
        self.grad_output = gradients = self._run(self.pre_hooks, gradients)
        if self.no_input_gradients is not None:
            self._at_inputs(self.no_input_gradients)
        return gradients

    def _at_inputs(self, gradients: Gradients) -> Gradients:
        grad_output, self.grad_output = self.grad_output, None
        return gradients if grad_output is None else self._run(self.hooks, gradients, grad_output)

    def _run(self, hooks: list[Hook], gradients: Gradients, *more: Gradients) -> Gradients:
        for hook in hooks:
            result = hook(self.module, gradients, *more)
            if result is not None and len(result) != len(gradients):
                raise RuntimeError(f"a backward hook returned {len(result)} gradients in place of {len(gradients)}")
            gradients = gradients if result is None else tuple(result)
        return gradients
